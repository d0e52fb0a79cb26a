"""The recipes that save memory: a frozen base in half precision or 4 bits, 8-bit AdamW, and bf16 weights."""

import gc
import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from lmstream.base.imports import import_peft
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.fp32_math import fp32_math
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.model.vocabulary import _untrained_rows
from lmstream.engine.optimizers.rounding import round_into, rounding_noise
from lmstream.engine.tasks.causal import causal_task
from lmstream.run.journal import Journal
from lmstream.training.evaluation import standalone
from lmstream.training.loop import trainer
from tests.kit import STEADY, column, journal, same_weights
from tools import tiny

LORA = ["lora.rank=8", "train.lr=1e-2"]
RECIPES = {
    "lora-bf16": [*LORA, "lora.base=bf16"],
    "lora-fp16": [*LORA, "train.precision=fp16"],
    "lora-nf4": [*LORA, "lora.base=nf4"],
    "lora-nf4-bf16": [*LORA, "lora.base=nf4", "train.precision=bf16", "train.activation_checkpointing=true"],
    "muon": ["train.optimizer=muon"],
    "8bit": ["train.optimizer=adamw8bit"],
    "bf16": ["train.weights=bf16"],
    "bf16-8bit": ["train.weights=bf16", "train.optimizer=adamw8bit", "train.micro_batch=2"],
    "bf16-adafactor": ["train.weights=bf16", "train.optimizer=adafactor"],
}
SHORT = [*STEADY, "train.batch_size=4", "eval.blocks=2", "eval.every=2"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_model(
        tmp_path_factory.mktemp("models") / "llama", "llama", torch.bfloat16, hidden_size=64
    )


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_learns_and_resumes_bit_for_bit(bench, llama, recipe):
    settings = [*SHORT, f"model.name={llama}", *RECIPES[recipe]]
    whole = bench.train(*settings, "train.steps=6", "run=whole")
    bench.train(*settings, "train.steps=3")
    run = bench.train(*settings, "train.steps=6")
    assert column(run, "loss") == column(whole, "loss")
    assert same_weights(run / "model", whole / "model")
    losses = column(run, "loss", "eval")
    assert losses[-1] < losses[0] - 0.02
    assert size_of(run / "base") <= size_of(llama)
    assert bench.cli("eval", run, "--json").json["loss"] == pytest.approx(losses[-1], abs=2e-3)


@pytest.mark.parametrize(("base", "stored"), [("nf4", torch.bfloat16), ("nf4", None), ("bf16", None)])
def test_an_export_merges_the_adapters_into_the_original_weights(bench, llama, base, stored):
    name = llama if stored else bench.model  # GPT-2, whose matrices are transposed
    outcome = bench.cli(
        "train", *bench.settings(*SHORT, *LORA, f"model.name={name}", f"lora.base={base}", "train.steps=2")
    )
    assert outcome.code == 0, outcome.err
    assert "merged into the original weights" in outcome.out
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    merged = (
        import_peft()
        .PeftModel.from_pretrained(original, bench.run / "checkpoints/step-00000002")
        .merge_and_unload()
    )
    for key, found in load_file(bench.run / "model/model.safetensors").items():
        exact = merged.state_dict()[key]
        nearest = exact.to(stored)
        other_side = torch.nextafter(nearest, (nearest + (exact - nearest).sign()).to(stored))
        assert ((found == nearest) | (found == other_side)).all(), key
    assert bench.cli("sample", bench.run, "--tokens", 2).code == 0


@pytest.mark.parametrize(("recipe", "most"), [("lora-bf16", 2.3), ("lora-nf4-bf16", 0.9), ("bf16-8bit", 6.5)])
def test_the_bytes_held_for_each_parameter(bench, monkeypatch, recipe, most):
    shape = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 1}
    wide, step, held = (
        tiny.write_model(bench.folder / "wide", "llama", torch.bfloat16, **shape),
        trainer.optimizer_step,
        [],
    )

    def tensor_bytes():
        gc.collect()
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
        tensors += [each.grad for each in tensors if each.is_leaf and each.grad is not None]
        return sum(
            {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()
        )

    def measure(*given):
        held.append(tensor_bytes() - before)
        return step(*given)

    before = tensor_bytes()
    monkeypatch.setattr(trainer, "optimizer_step", measure)
    quiet = ["eval.blocks=0", "sample.every=off", "train.batch_size=1", "train.steps=1"]
    bench.train(*RECIPES[recipe], *quiet, f"model.name={wide}")
    assert most * 0.7 < held[0] / (size_of(wide) / 2) <= most


def test_stochastic_rounding_keeps_the_mean_of_updates_that_bf16_would_drop():
    weight, device = torch.ones(300, 500, dtype=torch.bfloat16), Device.choose("cpu", "bf16")
    assert torch.equal((weight.float() - 1e-4).bfloat16(), weight)
    for step in range(50):
        round_into(weight, weight.float() - 1e-4, rounding_noise(step, device))
    assert 1 - weight.double().mean() == pytest.approx(50e-4, rel=0.02)
    assert 1 - weight[0].double().mean() == pytest.approx(50e-4, rel=0.2)


def test_bf16_weights_learn_at_a_rate_that_plain_rounding_would_lose(bench, llama):
    def gain(*settings):
        losses = column(
            bench.train(*SHORT, f"model.name={llama}", "train.lr=2e-5", "train.steps=10", *settings),
            "loss",
            "eval",
        )
        return losses[0] - losses[-1]

    assert gain("train.weights=bf16", "run=lean") == pytest.approx(gain("train.precision=bf16"), rel=0.15)


@pytest.mark.parametrize("family", ["gemma", "gpt2"])
def test_a_model_stored_in_bf16_computes_what_it_does_when_loaded_in_fp32(tmp_path, family):
    folder = tiny.write_model(
        tmp_path / family,
        family,
        torch.bfloat16,
        **({"head_dim": 8, "num_key_value_heads": 1} if family == "gemma" else {}),
    )
    task, tokens = causal_task(load_model_spec(str(folder)), 16, "reject"), torch.arange(5, 21)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    model = task.objective.load()
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    with fp32_math(model):
        torch.testing.assert_close(model(tokens).logits, expected, atol=1e-5, rtol=0)
    engine = Engine.of(model, task, Device.choose("cpu", "fp32"), fast=False)
    assert torch.equal(engine.model(tokens).logits, expected)


@pytest.mark.long
def test_a_new_vocabulary_trains_in_fp32_beside_a_base_in_4_bits(bench, llama, bert):
    settings = [*SHORT, *RECIPES["lora-nf4-bf16"], f"model.name={llama}", f"model.tokenizer={bert}"]
    settings.append("train.lr=1e-3")
    whole = bench.train(*settings, "train.steps=2", "run=whole")
    bench.train(*settings, "train.steps=1")
    assert same_weights(bench.train(*settings, "train.steps=2") / "model", whole / "model")
    trained = load_file(whole / "checkpoints/step-00000002/adapter_model.safetensors")
    assert {each.dtype for each in trained.values()} == {torch.float32}
    assert any("embed_tokens" in name for name in trained)
    assert {each.dtype for each in load_file(whole / "base/model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.long
def test_the_base_follows_the_precision_and_may_change_on_resume(bench, llama):
    run = bench.train(*SHORT, *LORA, f"model.name={llama}", "train.precision=bf16", "train.steps=1")
    assert journal(run)[0]["settings"]["lora.base"] == "bf16"
    for steps, change, held in [(2, "train.precision=fp32", "fp32"), (3, "lora.base=nf4", "nf4")]:
        assert f"frozen in {held}" in bench.cli("resume", f"train.steps={steps}", change).out
    outcome = bench.cli("resume", "train.steps=4", "lora.base=bf16")
    assert (outcome.code, "train.precision=fp32 has no effect" in outcome.err) == (0, True)


@pytest.mark.parametrize("setting", ["lora.base=nf4", "train.optimizer=adamw8bit"])
def test_without_bitsandbytes_the_install_command_is_given(bench, monkeypatch, setting):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    bench.cli("train", *bench.settings("lora.rank=2", setting)).refused(setting, "lmstream[quantized]")
    assert not bench.run.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["lora.base=bf16"], "lora.rank"),
        (["lora.rank=2", "train.weights=bf16"], "lora.base=bf16"),
        (["lora.rank=2", "lora.base=nf4", "train.parallel=fsdp"], "cannot shard"),
        (["train.optimizer=adamw8bit", "train.parallel=fsdp"], "train.optimizer=adamw"),
        (["train.min_lr=1"], "train.min_lr"),
        (["train.betas=[0.9]"], "two numbers"),
        (["train.betas=[0.9,1]"], "two numbers"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_training(bench, settings, words):
    bench.cli("train", *bench.settings(*settings)).refused(words)


def test_a_base_that_is_already_quantized_is_refused_by_name(bench):
    base = tiny.write_model(bench.folder / "base")
    config = json.loads((base / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "gptq"}
    }
    (base / "config.json").write_text(json.dumps(config))
    bench.cli("train", *bench.settings(f"model.name={base}", "lora.rank=2")).refused("gptq", "lora.base=nf4")


def test_a_broken_bitsandbytes_is_named_with_its_error(bench, monkeypatch):
    bench.write("broken/bitsandbytes.py", "raise AttributeError('built for another torch')")
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    monkeypatch.syspath_prepend(bench.folder / "broken")
    bench.cli("train", *bench.settings("train.optimizer=adamw8bit")).refused("built for another torch")


def test_fp32_embeddings_feed_layer_norms_in_half_precision(bench, bert):
    run = bench.train(*SHORT, "lora.rank=2", "lora.base=bf16", f"model.tokenizer={bert}", "train.steps=1")
    assert column(run, "skipped") == [False]


def test_untrained_tokens_are_found_in_a_half_precision_table():
    table = torch.randn(9000, 512, generator=torch.Generator().manual_seed(0)).bfloat16()
    table[:40] = table[-40:]
    assert _untrained_rows(table, list(range(60))) == list(range(40))


def test_the_precision_is_picked_again_when_the_base_no_longer_sets_it(bench):
    run = bench.train(*SHORT, "lora.rank=2", "lora.base=fp16", "train.precision=auto", "train.steps=1")
    assert "nothing was trained" in bench.cli("resume", "lora.base=nf4").err
    assert Journal(RunDirectory.at(run)).config.lora.base == "fp16"
    assert bench.cli("resume", "train.steps=2", "lora.base=auto").code == 0
    assert Journal(RunDirectory.at(run)).config.train.precision == Device.choose("cpu", "auto").precision


@pytest.mark.parametrize(("bytes_each", "held"), [(3, "bf16"), (1, "nf4")])
def test_a_merged_model_that_does_not_fit_is_held_in_less_with_a_warning(
    bench, llama, monkeypatch, bytes_each, held
):
    run = bench.train(*SHORT, *RECIPES["lora-nf4"], f"model.name={llama}", "train.steps=1")
    monkeypatch.setattr(standalone, "usable_memory", lambda _: bytes_each * size_of(llama) // 2)
    outcome = bench.cli("sample", run / "model", "--tokens", 2)
    assert (outcome.code, f"held in {held}" in outcome.err) == (0, True), outcome.err


def test_checkpointed_layers_compile(bench, llama, monkeypatch):
    settings = [f"model.name={llama}", "train.activation_checkpointing=true", "train.steps=2"]
    settings += ["eval.blocks=0", "sample.every=off"]
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    counters.clear()
    compiled, plain = bench.train(*settings, "train.compile=true"), bench.train(*settings, "run=plain")
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    for name in ("loss", "grad_norm"):
        assert column(compiled, name) == pytest.approx(column(plain, name), rel=1e-4)


def test_the_schedule_falls_to_its_floor(bench):
    schedule = ["train.schedule=linear", "train.warmup_steps=0", "train.min_lr=2e-4", "train.steps=4"]
    assert column(bench.train(*schedule), "lr") == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4])


def test_importing_bitsandbytes_asks_the_hub_for_nothing(tmp_path):
    (tmp_path / "kernels.py").write_text("def get_kernel(*_, **__):\n    raise SystemExit('asked')\n")
    script = (
        "from lmstream.base.imports import *; import_bitsandbytes('');"
        " import kernels; print(kernels.__file__)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.strip()) == (0, "", str(tmp_path / "kernels.py"))
