"""`check --gpu`, and the table below the error of a run that does not fit."""

import json
import shlex
from pathlib import Path

import pytest

from lmstream import load_config
from lmstream.device.gpus import CARDS, find_card
from lmstream.planning.forecast import Forecaster
from lmstream.planning.recipes import forecast_as_given
from lmstream.planning.skeleton import Skeletons
from lmstream.planning.target import Target

CONFIGS = Path(__file__).parents[2] / "configs"


def shape(family, width, inner, layers, heads, key_heads, vocabulary, **others):
    return {
        "model_type": family,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        **others,
    }


LLAMA_3_8B = shape("llama", 4096, 14336, 32, 32, 8, 128256)
QWEN_3_8B = shape("qwen3", 4096, 12288, 36, 32, 8, 151936, head_dim=128)
TINY_LLAMA = shape("llama", 2048, 5632, 22, 32, 4, 32000)
QWEN_72B = shape("qwen2", 8192, 29568, 80, 64, 8, 152064)
ONE_LAYER = shape("llama", 1024, 4096, 1, 8, 8, 1000)  # plans fastest


@pytest.fixture
def lone_config(tmp_path):
    def write(settings):
        (folder := tmp_path / "lone").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(settings))
        return f"model.name={folder}"

    return write


def forecast(gpu, *overrides, gpus=1, path=None):
    config = load_config(path, ["data.train=.", *overrides])
    return forecast_as_given(Forecaster(Skeletons.of(config), Target(find_card(gpu), gpus), None), config)


def test_llama_3_8b_is_planned_from_a_lone_config(bench, lone_config):
    settings = [lone_config(LLAMA_3_8B), "data.block_size=2048", "train.tokens=1000000"]
    outcome = bench.cli("check", *settings, "--gpu", "20GB", "--json")
    plan, parameters = outcome.json, 8_030_261_248
    assert (plan["fits"], plan["device_bytes"], plan["parameters"]) == (False, 20e9, parameters)
    assert plan["memory_bytes"] > plan["state_bytes"] == 16 * parameters
    fits = {each["name"]: each["fits"] for each in plan["recipes"]}
    assert fits == {"full": False, "8-bit": False, "bf16": False, "LoRA": True, "4-bit": True}
    assert all(each["seconds"] == 1e6 / each["tokens_per_second"] for each in plan["recipes"])
    assert "lora.rank=16 lora.base=auto train.activation_checkpointing=true" in outcome.err
    assert "calculated" in outcome.err
    assert not (bench.folder / "runs").exists()


def test_llama_3_8b_fits_10_gb_in_4_bits(lone_config):
    small = forecast("10GB", lone_config(LLAMA_3_8B), "data.block_size=2048", "lora.rank=16", "lora.base=nf4")
    assert small.fits and small.activation_checkpointing and not small.untraced


@pytest.mark.parametrize(
    ("name", "model", "gpu", "gpus"),
    [
        ("8b-24gb", QWEN_3_8B, "24GB", 1),
        ("8b-12gb", QWEN_3_8B, "12GB", 1),
        ("1b-full-12gb", TINY_LLAMA, "12GB", 1),
        ("70b-8x80gb", QWEN_72B, "80GB", 8),
        (
            "gpt2-large-11gb",
            {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
            "1080 Ti",
            1,
        ),
    ],
)
def test_each_example_fits_its_card(lone_config, name, model, gpu, gpus):
    planned = forecast(gpu, lone_config(model), gpus=gpus, path=CONFIGS / f"{name}.yaml")
    assert planned.fits and not planned.untraced


def test_several_gpus_shard_only_what_does_not_fit_and_the_pasted_settings_fit(bench, lone_config):
    settings = [lone_config(shape("llama", 1024, 4096, 12, 8, 8, 1000)), "data.block_size=16"]
    outcome = bench.cli("check", *settings, "lora.rank=4", "--gpu", "2GB", "--gpus", "8", "--json")
    recipes = {each["name"]: each for each in outcome.json["recipes"]}
    assert [(name, each["parallel"], each["fits"]) for name, each in recipes.items()] == [
        ("full", "fsdp", True),
        ("8-bit", "ddp", False),
        ("bf16", "ddp", True),
        ("bf16 sharded", "fsdp", True),
        ("LoRA", "ddp", True),
        ("4-bit", "ddp", True),
    ]
    assert recipes["4-bit"]["settings"]["lora.rank"] == 4
    pasted = shlex.split(outcome.err.partition("to a new run:\n")[2].splitlines()[0])
    again = forecast("2GB", *settings, "lora.rank=4", *pasted, gpus=8)
    assert again.memory_bytes == recipes["full"]["memory_bytes"]


def test_an_old_card_plans_in_fp16_and_the_corpus_gives_the_length(bench, lone_config):
    corpus = bench.write("long.txt", "word" * 1000)
    settings = [lone_config(ONE_LAYER), f"data.train={corpus}", "train.epochs=2"]
    plan = bench.cli("check", *settings, "--gpu", "t4", "--json").json
    assert (plan["precision"], plan["tokens"], plan["best"]) == ("fp16", 2000, "full")
    assert [each["name"] for each in plan["recipes"] if not each["fits"]] == ["bf16"]


@pytest.mark.parametrize(
    ("task", "family"), [("masked", "bert"), ("qa", "bert"), ("classify", "llama"), ("chat", "mixtral")]
)
def test_every_task_and_a_mixture_of_experts_are_traced(lone_config, task, family):
    planned = forecast("24GB", lone_config(ONE_LAYER | {"model_type": family}), f"task={task}")
    assert planned.fits and not planned.untraced


def test_a_model_that_needs_values_gets_a_formula_and_the_output_says_so(bench, lone_config):
    bart = lone_config({"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1})
    outcome = bench.cli("check", bart, "task=classify", "--gpu", "24GB")
    assert outcome.code == 0 and "rough formula" in outcome.out


def test_a_gpu_is_a_size_or_a_name_in_any_spelling():
    sizes = [find_card(each).memory for each in ("24GB", "24 gb", "24GiB")]
    assert sizes == [24e9, 24e9, 24 * 2**30]
    assert {find_card(each).name for each in ("rtx4090", "NVIDIA GeForce RTX 4090", "4090")} == {"RTX 4090"}
    assert find_card("a100 80gb").name == find_card("NVIDIA A100-SXM4-80GB").name == "A100-80GB"
    assert all(find_card(card.name) == card and card.tflops for card in CARDS)


def test_mistakes_are_refused_with_a_remedy(bench, lone_config):
    model = lone_config(ONE_LAYER)
    for unknown in ("RTX 9999", "24", "0GB", ""):
        bench.cli("check", model, "--gpu", unknown).refused("24GB", "RTX 4090", "A100-80GB")
    bench.cli("check", model, "--gpus", "2").refused("--gpus needs --gpu")
    bench.cli("check", "--gpu", "T4").refused("model.name")
    bench.cli("check", model, "data.block_size=9000", "--gpu", "T4").refused("at most 8192")
    bench.cli("check", model, "task=masked", "--gpu", "T4").refused("task=masked")
    quantized = lone_config(ONE_LAYER | {"quantization_config": {"quant_method": "gptq"}})
    bench.cli("check", quantized, "--gpu", "T4").refused("already quantized, with gptq")


def test_a_run_that_does_not_fit_shows_the_table_without_times(bench, monkeypatch):
    def full(*_):
        raise MemoryError

    monkeypatch.setattr("lmstream.model.placement.Placement.place_all", full)
    refusal = bench.cli("train", *bench.settings("train.steps=1"))
    refusal.refused("out of memory on cpu while loading", "as given", "4-bit", "calculated")
    assert "tokens/s" not in refusal.err

    monkeypatch.setattr("lmstream.planning.report.make_plan", full)
    refusal = bench.cli("check", *bench.settings())
    refusal.refused("out of memory on cpu while loading")
    assert "as given" not in refusal.err


def test_plain_check_shows_the_table_if_the_run_would_fail(bench, monkeypatch):
    monkeypatch.setattr("lmstream.device.device.main_memory", lambda: 100_000)
    bench.cli("check", *bench.settings()).refused("this run would fail", "as given", "No recipe fits")
