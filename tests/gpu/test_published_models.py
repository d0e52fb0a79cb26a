"""The main job on a GPU, for today's families in the form that they are published in."""

import math
import signal
from itertools import product

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.kit import ENDLESS, STEADY, checkpoint_steps, column, last_step, same_weights
from tests.published import assert_is_its_base_with_new_values
from tools.tiny_published import PUBLISHED, write_published

RECIPES = {"whole": [], "lora": ["lora.rank=4"]}
# Each recipe meets each task. The other cases are too slow for CI.
IN_CI = [
    ("qwen3_5", "causal", "whole"),
    ("qwen3_5_moe", "chat", "lora"),
    ("gemma4", "chat", "whole"),
    ("gpt_oss", "causal", "lora"),
    ("llama4", "causal", "lora"),
]
CASES = [
    pytest.param(*case, marks=() if case in IN_CI else pytest.mark.long)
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
    run, whole = bench.run, bench.folder / "whole"
    process = gpu.fork("train", *settings, ENDLESS)
    bench.wait_for(lambda: checkpoint_steps(run) and last_step(run) > 2, process)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    steps = last_step(run) + 1
    assert gpu.fork("resume", run, f"train.steps={steps}").wait() == 0, bench.output()
    assert gpu.fork("train", *settings, f"train.steps={steps}", f"run={whole}").wait() == 0, bench.output()
    assert "no text sample" not in bench.output()
    assert column(run, "step") == list(range(1, steps + 1))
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
