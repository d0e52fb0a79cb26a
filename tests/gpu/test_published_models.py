"""The main job on a GPU, for today's families in the form that they are published in."""

import math
from itertools import product

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.gpu.killing import resumed_and_whole
from tests.kit import STEADY, column, same_weights
from tests.published import assert_is_its_base_with_new_values
from tools.tiny_published import PUBLISHED, write_published

RECIPES = {"whole": [], "lora": ["lora.rank=4"]}
# Each recipe meets each task. The other cases are long.
ALWAYS = [
    ("qwen3_5", "causal", "whole"),
    ("qwen3_5_moe", "chat", "lora"),
    ("gemma4", "chat", "whole"),
    ("gpt_oss", "causal", "lora"),
    ("llama4", "causal", "lora"),
]
CASES = [
    pytest.param(*case, marks=() if case in ALWAYS else pytest.mark.long)
    for case in product(PUBLISHED, ["causal", "chat"], RECIPES)
]


@pytest.mark.parametrize(("family", "task", "method"), CASES)
def test_a_published_model_is_killed_resumes_and_goes_out_as_it_came_in(
    gpu, bench, recipe, family, task, method
):
    base = write_published(bench.folder / "base", family)
    settings = recipe("gpt2", task, f"model.name={base}", "train.precision=bf16", *STEADY, *RECIPES[method])
    settings += ["train.deterministic=true", "train.lr=1e-2", "train.batch_size=2", "train.micro_batch=2"]
    settings += ["eval.blocks=2", "eval.every=1000", "checkpoint.every=2", "sample.tokens=2"]
    run, whole = resumed_and_whole(gpu, bench, settings, killed_after=2, more_steps=1)
    assert "no text sample" not in bench.output()
    for name in ("batch", "loss"):
        assert column(run, name) == column(whole, name)
    assert all(map(math.isfinite, column(run, "loss")))
    assert same_weights(run / "model", whole / "model")
    assert_is_its_base_with_new_values(run / "model", base)

    if method == "lora":
        assert gpu.fork("export", run, "--format", "adapter", "--to", "adapter").wait() == 0, bench.output()
        assert_gives_the_runs_logits(bench.folder / "adapter", base, family, run)


def assert_gives_the_runs_logits(adapter, base, family, run):
    options = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if family == "gpt_oss" else {}
    )
    model = (
        getattr(transformers, PUBLISHED[family]).from_pretrained(base, dtype=torch.float32, **options).float()
    )
    probe = load_file(max((run / "checkpoints").glob("step-*")) / "probe.safetensors")
    with torch.no_grad():
        untrained = model(input_ids=probe["tokens"]).logits[:, -1]
        adapted = peft.PeftModel.from_pretrained(model, adapter)(input_ids=probe["tokens"]).logits[:, -1]
    assert (adapted - probe["logits"]).norm() < 0.01 * (untrained - probe["logits"]).norm()
