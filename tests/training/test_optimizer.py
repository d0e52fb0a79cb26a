import importlib.util

import pytest
import torch
import transformers
from safetensors.torch import load_file

import lmstream
from lmstream.base.imports import import_bitsandbytes
from lmstream.engine.memory import MemoryEstimate
from lmstream.engine.optimizers import adamw8bit
from lmstream.engine.optimizers.adamw8bit import AdamW8bit
from tests.kit import STEADY, column, same_weights
from tools import tiny

EIGHT_BITS = ["train.optimizer=adamw8bit", "eval.every=off", "sample.every=off", *STEADY]


def optimizer_state(run, step):
    paths = (run / f"checkpoints/step-{step:08d}").glob("optimizer-*")
    return {name: each for path in paths for name, each in load_file(path).items()}


def optimizer_bytes(run, step):
    return sum(each.nbytes for each in optimizer_state(run, step).values() if each.ndim)


def test_8_bit_adamw_keeps_the_embeddings_moments_in_32_bits_and_the_estimate_follows(bench):
    base = tiny.write_model(bench.folder / "base", "llama", hidden_size=128, vocab_size=4000)
    run = bench.train(f"model.name={base}", *EIGHT_BITS, "train.steps=1")
    state = optimizer_state(run, 1)
    names = ["model.embed_tokens", "lm_head", "model.layers.0.mlp.up_proj"]
    assert [state[f"{each}.weight.state2"].dtype for each in names] == [torch.float32, *[torch.uint8] * 2]
    estimate = MemoryEstimate.of_model(
        transformers.AutoModelForCausalLM.from_pretrained(base), "adamw8bit", "fp32"
    )
    assert estimate.optimizer_bytes == pytest.approx(optimizer_bytes(run, 1), rel=0.01)


def test_embeddings_moments_that_were_stored_in_8_bits_resume_exactly(bench, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(AdamW8bit, "groups", AdamW8bit.split_by_decay)
        whole = bench.train(*EIGHT_BITS, "train.steps=4", "run=whole")
        run = bench.train(*EIGHT_BITS, "train.steps=2")
    assert optimizer_state(run, 2)["transformer.wte.weight.state1"].dtype == torch.uint8
    assert same_weights(bench.train(*EIGHT_BITS, "train.steps=4") / "model", whole / "model")


@pytest.mark.parametrize("weights", ["fp32", pytest.param("bf16", marks=pytest.mark.long)])
def test_a_tensor_too_large_for_the_8_bit_kernels_is_updated_in_slices(bench, monkeypatch, weights):
    recipe = [*EIGHT_BITS, f"train.weights={weights}", "train.steps=3"]
    whole = bench.train(*recipe, "run=whole")
    functional = import_bitsandbytes("the test").functional
    largest = {}

    def noting(name, kernel):
        def noted(algorithm, gradient, *others, **options):
            largest[name] = max(largest.get(name, 0), gradient.numel())
            return kernel(algorithm, gradient, *others, **options)

        return noted

    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        monkeypatch.setattr(functional, name, noting(name, getattr(functional, name)))
    assert adamw8bit._SLICE < 2**31
    monkeypatch.setattr(adamw8bit, "_SLICE", 1536)
    assert same_weights(bench.train(*recipe) / "model", whole / "model")
    assert list(largest.values()) == [1536, 1536]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_adafactor_learns_in_a_fraction_of_the_memory_and_resumes_bit_for_bit(bench, precision):
    recipe = [
        "train.optimizer=adafactor",
        f"train.precision={precision}",
        "unfreeze.at=4",
        "train.lr=1e-2",
        *STEADY,
    ]
    whole = bench.train(*recipe, "train.steps=8", "run=runs/whole")
    for steps in (3, 8):
        run = bench.train(*recipe, f"train.steps={steps}")
    assert same_weights(run / "model", whole / "model")
    assert column(run, "loss", "eval")[-1] < column(run, "loss", "eval")[0] - 0.5
    model = transformers.AutoModelForCausalLM.from_pretrained(bench.model)
    assert optimizer_bytes(run, 8) == MemoryEstimate.of_model(model, "adafactor", precision).optimizer_bytes
    lmstream.resume(run, ["train.optimizer=adamw", "train.steps=9"])
    assert optimizer_bytes(run, 9) == 8 * model.num_parameters() > 10 * optimizer_bytes(run, 8)


@pytest.mark.skipif(importlib.util.find_spec("apex"), reason="apex is installed")
def test_without_apex_the_message_says_where_to_get_it(bench):
    bench.cli("train", *bench.settings("train.optimizer=apex")).refused("github.com/NVIDIA/apex", "adamw")


def test_check_sizes_the_last_stage_and_names_what_would_fit(bench, monkeypatch):
    base = tiny.write_model(bench.folder / "base", num_hidden_layers=12)
    weights = transformers.AutoModelForCausalLM.from_pretrained(base).num_parameters()
    monkeypatch.setattr("lmstream.engine.device.device.main_memory", lambda: 13 * weights)
    recipe = bench.settings(f"model.name={base}", "unfreeze.at=1000", "train.steps=1")
    refusal = bench.cli("check", *recipe)
    refusal.refused("last stage of unfreezing", "as given", "The best recipe that fits is")
    assert "would need" not in refusal.err  # the plan is the only advice
    assert bench.cli("check", *recipe, "train.optimizer=adafactor").code == 0
    assert bench.cli("check", *recipe, "unfreeze.layers=[1]").code == 0
    assert "`lmstream check` lists the recipes" in bench.cli("train", *recipe).err


def test_gpt2_large_needs_adafactor_on_11_gb():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20))
    adamw, adafactor = (MemoryEstimate.of_model(model, kind, "fp16") for kind in ("adamw", "adafactor"))
    assert [round(each.state_bytes / 1e9, 1) for each in (adamw, adafactor)] == [13.9, 7.7]
