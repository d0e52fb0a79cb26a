"""Models whose attention scores are too large for bf16, or magnify even fp32's rounding."""

import pytest
import torch
import transformers

from lmstream.engine.model.probe import TOLERANCE, LogitProbe
from tests.kit import STEADY, column
from tools import tiny

SHORT = [*STEADY, "train.batch_size=2", "train.steps=2", "eval.blocks=2", "sample.every=off"]
AUTO = [*SHORT, "train.precision=auto"]


@pytest.fixture(autouse=True)
def _native_bf16(patches):
    patches.set("lmstream.engine.device.device._best_precision", always_bf16)


def always_bf16(_):
    return "bf16"


@pytest.fixture(scope="module")
def coarse(tmp_path_factory):
    return tiny.write_coarse_model(tmp_path_factory.mktemp("models") / "coarse")


@pytest.mark.usefixtures("no_export")
@pytest.mark.parametrize("recipe", [[], ["lora.rank=4"], ["lora.rank=4", "lora.base=nf4"]])
def test_it_trains_as_it_does_in_fp32_and_says_why(bench, coarse, recipe):
    outcome = bench.cli("train", *bench.settings(f"model.name={coarse}", *recipe, *AUTO))
    assert "fp32 on cpu" in outcome.out and "bf16 would be too coarse" in outcome.out, outcome.err
    exact = bench.train(f"model.name={coarse}", *recipe, *SHORT, "run=exact", "train.steps=3")
    resumed = bench.cli("resume", bench.run, "train.steps=3")
    assert (resumed.code, "fp32 on cpu" in resumed.out) == (0, True), resumed.err
    assert column(bench.run, "loss") == column(exact, "loss")


def test_eval_and_check_avoid_bf16_too_unless_it_is_asked_for(bench, coarse):
    def loss(precision):
        settings = [f"data.eval={bench.corpus}", "data.block_size=32", f"train.precision={precision}"]
        return bench.cli("eval", coarse, *settings, "--json").json["loss"]

    assert loss("auto") == loss("fp32") != loss("bf16")
    assert "fp32 on cpu" in bench.cli("check", *bench.settings(f"model.name={coarse}", *AUTO)).out


def test_other_models_keep_bf16_as_do_those_that_were_trained_in_it(bench, model):
    for each in (model, tiny.write_coarse_model(bench.folder / "published", torch.bfloat16)):
        out = bench.cli("check", *bench.settings(f"model.name={each}", *AUTO)).out
        assert "bf16 on cpu" in out and "too coarse" not in out


def test_an_export_may_differ_by_what_fp32s_rounding_explains_and_no_more(tmp_path, spec):
    folder = tiny.write_coarse_model(tmp_path, offset=20_000)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    expected = LogitProbe.of(model, spec.tokenizer)
    for layer in model.transformer.h:  # an offset of all keys changes no softmax
        layer.attn.c_attn.bias.data[32:64] += 777
    assert expected.distance(LogitProbe.on(model, expected.tokens)) > TOLERANCE
    assert expected.mismatch(model) is None
    model.transformer.h[0].mlp.c_proj.weight.data *= 1.1
    assert expected.mismatch(model) > 0.05
