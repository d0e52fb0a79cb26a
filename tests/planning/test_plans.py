"""`check --gpu`, and the table below the error of a run that does not fit."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import transformers

from lmstream import load_config
from lmstream.engine.device.gpus import CARDS, find_card
from lmstream.engine.model.attention.attention_span import attended_share
from lmstream.engine.planning.forecast import Forecaster
from lmstream.engine.planning.recipes import forecast_as_given
from lmstream.engine.planning.skeleton import Skeletons
from lmstream.engine.planning.target import Target
from tools.tiny_published import PUBLISHED, quantize_to_fp8, write_published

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
QWEN_3_30B_A3B = shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, head_dim=128, moe_intermediate_size=768)
QWEN_3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8}
GEMMA_3_4B = shape("gemma3_text", 2560, 10240, 34, 8, 4, 262208, head_dim=256, sliding_window=1024)
GEMMA_3_4B |= {"max_position_embeddings": 131072, "tie_word_embeddings": True}
LEAN = ["lora.rank=16", "train.activation_checkpointing=true"]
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
    full = dict.fromkeys(["full", "8-bit", "bf16", "full offloaded", "bf16 offloaded"], False)
    assert fits == full | {"LoRA": True, "4-bit": True}
    assert all(each["seconds"] == 1e6 / each["tokens_per_second"] for each in plan["recipes"])
    assert "lora.rank=16 lora.base=auto train.activation_checkpointing=true" in outcome.err
    assert "calculated" in outcome.err
    assert not (bench.folder / "runs").exists()


def test_llama_3_8b_fits_10_gb_in_4_bits(lone_config):
    small = forecast("10GB", lone_config(LLAMA_3_8B), "data.block_size=2048", "lora.rank=16", "lora.base=nf4")
    assert small.fits and small.activation_checkpointing and not small.untraced


def test_llama_3_8b_fits_81920_tokens_on_24_gb_in_4_bits(lone_config):
    long = forecast("24GB", lone_config(LLAMA_3_8B), "model.context=81920", "lora.rank=16", "lora.base=nf4")
    assert (long.fits, long.offload, long.tile, long.untraced) == (True, ["activations"], 10240, None)
    one_input = 81920 * 4096 * 2
    assert long.host_bytes == 31 * one_input
    # Attention holds its input, queries, output and their gradients, and two layers' inputs are there.
    assert long.memory_bytes > long.state_bytes + 8 * one_input


def test_llama_3_8b_trains_all_its_weights_on_24_gb_at_2048_tokens(bench, lone_config):
    settings = [lone_config(LLAMA_3_8B), "data.block_size=2048", "train.tokens=100000000"]
    outcome = bench.cli("check", *settings, "--gpu", "24GB", "--price", "0.5", "--json")
    recipes, parameters = {each["name"]: each for each in outcome.json["recipes"]}, 8_030_261_248
    best = recipes[outcome.json["best"]]
    assert (best["name"], best["offload"], best["untraced"]) == ("full offloaded", ["optimizer"], None)
    assert best["host_bytes"] == pytest.approx(16 * parameters, rel=0.001)
    head_gradient = 4 * 128256 * 4096
    assert 2 * parameters + head_gradient < best["memory_bytes"] < 24e9 - outcome.json["margin_bytes"]
    assert best["cost"] == pytest.approx(1e8 / best["tokens_per_second"] / 3600 * 0.5)
    assert "It takes 128.5 GB of main memory.\nWith less main memory, the best is LoRA" in outcome.err
    pasted = shlex.split(outcome.err.partition("to a new run:\n")[2].splitlines()[0])
    assert forecast("24GB", *settings, *pasted).memory_bytes == best["memory_bytes"]


@pytest.mark.long
def test_a_long_block_gets_a_recipe_for_a_machine_with_little_main_memory(bench, lone_config):
    layers = shape("llama", 2048, 8192, 16, 16, 16, 1000)
    outcome = bench.cli("check", lone_config(layers), "model.context=32768", "--gpu", "7GB")
    assert "The best recipe that fits is full offloaded" in outcome.out
    other = outcome.out.partition("With less main memory, the best is LoRA:\n")[2].splitlines()[0]
    assert shlex.split(other)[-1] == 'train.offload=["activations"]'


def test_a_recipe_does_not_fit_a_machine_that_lacks_its_main_memory(lone_config):
    config = load_config(None, ["data.train=.", lone_config(ONE_LAYER), "train.offload=[optimizer]"])
    planned = [
        Forecaster(Skeletons.of(config), Target(find_card("A100"), main_memory=each), None).forecast(config)
        for each in (4 * 10**9, 8 * 10**9)
    ]
    assert [each.fits for each in planned] == [False, True]


def test_a_price_is_for_each_gpu_and_hour(bench, lone_config):
    settings = [lone_config(ONE_LAYER), "data.block_size=64", "train.tokens=10000000000"]
    plan = bench.cli("check", *settings, "--gpu", "T4", "--gpus", "4", "--price", "2", "--json").json
    assert (plan["price"], plan["cost"]) == (2, pytest.approx(plan["seconds"] / 3600 * 8))
    measured = bench.cli("check", *bench.settings("train.steps=7200"), "--price", "3", "--json")
    assert measured.json["cost"] == pytest.approx(measured.json["step_seconds"] * 6)
    assert "at 3 for each GPU-hour" in measured.err
    for wrong in ("-1", "nan", "inf"):
        bench.cli("check", *settings, "--gpu", "T4", f"--price={wrong}").refused("--price")


def test_qwen3_30b_a3b_fits_24_gb_with_its_experts_adapted_and_in_4_bits(bench, lone_config):
    plan = bench.cli(
        "check", lone_config(QWEN_3_30B_A3B), "data.block_size=2048", "--gpu", "24GB", "--json"
    ).json
    best = plan["recipes"][-1]
    assert (plan["best"], best["name"], best["untraced"]) == ("4-bit", "4-bit", None)
    experts, attention, tables = 48 * 128 * 3 * 2048 * 768, 48 * 2 * 2048 * (4096 + 512), 2 * 151936 * 2048
    adapters = 48 * (128 * 2 * (2048 + 1536 + 768 + 2048) + 16 * (4 * 2048 + 2 * 4096 + 2 * 512))
    state = 0.516 * (experts + attention) + 2 * tables + 16 * adapters
    assert best["state_bytes"] == pytest.approx(state, rel=0.005)
    unpacked, layer_inputs = 2 * 128 * 2048 * 1536, 2 * 48 * 2048 * 2048
    assert best["memory_bytes"] > best["state_bytes"] + unpacked + layer_inputs


def test_sliding_windows_are_counted_as_they_are(lone_config):
    sliding = forecast("L4", lone_config(GEMMA_3_4B), "data.block_size=32768", *LEAN)
    on_t4 = forecast("T4", lone_config(GEMMA_3_4B), "data.block_size=32768", *LEAN)
    full = GEMMA_3_4B | {"layer_types": ["full_attention"] * 34}
    full = forecast("L4", lone_config(full), "data.block_size=32768", *LEAN)
    assert sliding.tokens_per_second > 2 * full.tokens_per_second
    assert not (sliding.untraced or on_t4.untraced)
    assert on_t4.memory_bytes < sliding.memory_bytes + 32768**2  # no tensor is tokens by tokens


@pytest.mark.parametrize(
    ("settings", "visible"),
    [
        ({"sliding_window": 64}, lambda query, key: query - key < 64),
        ({"layer_types": ["chunked_attention"], "attention_chunk_size": 64}, lambda q, k: q // 64 == k // 64),
        ({"layer_types": ["linear_attention"]}, lambda query, key: query < 0),
        ({"sliding_window": 4096}, lambda query, key: query >= 0),
    ],
    ids=["sliding", "chunked", "recurrent", "wide"],
)
def test_the_share_of_pairs_is_that_of_the_mask(settings, visible):
    query, key = torch.tril_indices(512, 512)
    share = attended_share(transformers.PreTrainedConfig(**settings), 1, 512)
    assert share == pytest.approx(visible(query, key).float().mean().item(), abs=0.005)


def test_packed_texts_need_a_mask_only_without_flash_attention(lone_config):
    settings = [lone_config(shape("llama", 64, 64, 4, 2, 2, 1000)), "data.block_size=4096", "task=chat"]
    flash, masked = (forecast(gpu, *settings, "lora.rank=4").memory_bytes for gpu in ("A100", "T4"))
    assert masked - flash > 3 * 2 * 4096**2 > flash  # each layer saves a mask in half precision


@pytest.mark.parametrize(
    "family",
    [
        each if each in ("qwen3_5", "gpt_oss") else pytest.param(each, marks=pytest.mark.long)
        for each in PUBLISHED
    ],
)
def test_a_published_model_is_planned_from_its_config_with_its_towers_only_on_disk(
    tmp_path, lone_config, family
):
    folder = write_published(tmp_path / family, family)
    if family == "qwen3_moe":
        quantize_to_fp8(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        weights = dict(getattr(transformers, PUBLISHED[family])(config).named_parameters())
    towers = ("visual", "vision", "audio", "multi_modal")
    text = sum(each.numel() for name, each in weights.items() if not any(word in name for word in towers))
    carried = sum(each.numel() for each in weights.values()) - text
    settings = [lone_config(json.loads((folder / "config.json").read_text())), "data.block_size=64"]
    planned = forecast("24GB", *settings)
    assert (planned.state_bytes, planned.untraced) == (16 * text, None)
    assert planned.checkpoint_bytes == pytest.approx(12 * text + 2 * carried, rel=0.002)
    assert not forecast("24GB", *settings, *LEAN, "lora.base=nf4", "task=chat").untraced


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


@pytest.mark.long
def test_a_kind_of_layer_that_begins_late_is_traced_as_if_all_were(lone_config, monkeypatch):
    sizes = {"head_dim": 32, "global_head_dim": 32, "num_kv_shared_layers": 6, "use_double_wide_mlp": True}
    settings = [lone_config(shape("gemma4_text", 64, 256, 18, 2, 1, 1000, **sizes)), "data.block_size=512"]
    few = forecast("24GB", *settings, "lora.rank=4")
    monkeypatch.setattr("lmstream.engine.planning.activations._stand_ins", lambda *_: {})
    monkeypatch.setattr("lmstream.engine.planning.fake_device._MOST_OPERATIONS", 10**6)
    every = forecast("24GB", *settings, "lora.rank=4")
    assert not (few.untraced or every.untraced)
    assert few.memory_bytes - few.state_bytes == pytest.approx(
        every.memory_bytes - every.state_bytes, rel=0.02
    )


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
    assert [each["name"] for each in plan["recipes"] if not each["fits"]] == ["bf16", "bf16 offloaded"]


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
    bench.cli("check", model, "train.offload=optimizer", "--gpu", "T4", "--gpus", "2").refused("for one GPU")
    bench.cli("check", "--gpu", "T4").refused("model.name")
    bench.cli("check", model, "data.block_size=9000", "--gpu", "T4").refused("at most 8192")
    bench.cli("check", model, "task=masked", "--gpu", "T4").refused("task=masked")
    quantized = lone_config(ONE_LAYER | {"quantization_config": {"quant_method": "gptq"}})
    bench.cli("check", quantized, "--gpu", "T4").refused("already quantized, with gptq")


def test_a_run_that_does_not_fit_shows_the_table_without_times(bench, monkeypatch):
    def full(*_):
        raise MemoryError

    monkeypatch.setattr("lmstream.engine.model.placement.Placement.place_all", full)
    refusal = bench.cli("train", *bench.settings("train.steps=1"))
    refusal.refused("out of memory on cpu while loading", "as given", "4-bit", "calculated")
    assert "tokens/s" not in refusal.err

    monkeypatch.setattr("lmstream.engine.planning.report.make_plan", full)
    refusal = bench.cli("check", *bench.settings())
    refusal.refused("out of memory on cpu while loading")
    assert "as given" not in refusal.err


def test_plain_check_shows_the_table_if_the_run_would_fail(bench, monkeypatch):
    monkeypatch.setattr("lmstream.engine.device.device.main_memory", lambda: 100_000)
    bench.cli("check", *bench.settings()).refused("this run would fail", "as given", "No recipe fits")
