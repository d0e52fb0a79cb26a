"""A step with fused experts waits for the GPU no more than any other, and its layers share compilations."""

import math

import pytest

from tests.gpu.inside import ONLY_STEPS
from tests.gpu.test_compiling import compilations_and_waits
from tests.kit import column
from tools import tiny_tasks

SHAPE = {"num_key_value_heads": 1, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def experts(bench, recipe):
    def settings(layers, *more):
        shape = SHAPE | {"moe_intermediate_size": 16, "num_hidden_layers": layers}
        base = tiny_tasks.write_chat_model(bench.folder / f"base-{layers}", "qwen3_moe", **shape)
        return recipe("gpt2", "causal", f"model.name={base}", "train.precision=bf16", *ONLY_STEPS, *more)

    return settings


@pytest.mark.parametrize("method", [[], ["lora.rank=4"]], ids=["whole", "lora"])
def test_the_experts_add_no_wait_to_a_step(gpu, bench, experts, method):
    _, waits = gpu.call(compilations_and_waits, experts(2, "train.steps=9", *method), 3)
    assert 1 <= waits[-1] - waits[-2] <= 2
    assert all(map(math.isfinite, column(bench.run, "loss")))


@pytest.mark.long
def test_more_layers_of_adapted_experts_need_no_more_compilations(gpu, experts):
    recipe = ["train.steps=9", "lora.rank=4", "train.compile=true"]
    few, many = (
        gpu.call(compilations_and_waits, experts(layers, *recipe, f"run=runs/{layers}"), 3)[0]
        for layers in (2, 4)
    )
    assert few[0] > 0 and {*few, *many} == {few[0]}
