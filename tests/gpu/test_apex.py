"""`train.optimizer=apex`, with a stand-in for NVIDIA's package."""

import sys

import pytest

from tests.gpu.harness import command_line
from tests.gpu.inside import ONLY_STEPS
from tests.kit import STEADY, column

WITHOUT_THE_EXTENSION = """
class FusedAdam:
    def __init__(self, params, **options):
        raise RuntimeError("apex.optimizers.FusedAdam requires cuda extensions")
"""
# As in apex, steps are counted by group.
WORKING = """
import torch

class FusedAdam(torch.optim.Optimizer):
    def __init__(self, params, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["step"] = step = group.get("step", 0) + 1
            one, two = group["betas"]
            for weight in group["params"]:
                mean = self.state[weight]["exp_avg"].lerp_(weight.grad, 1 - one) / (1 - one**step)
                square = self.state[weight]["exp_avg_sq"].lerp_(weight.grad**2, 1 - two) / (1 - two**step)
                decay = group["weight_decay"] * weight
                weight -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + decay)
"""
RECIPE = [*ONLY_STEPS, *STEADY, "model.dropout=0", "train.tf32=false", "train.batch_size=2"]


def install_stand_in(bench, source):
    bench.write("packages/apex/__init__.py", "")
    bench.write("packages/apex/optimizers.py", source)


def with_the_stand_in(*arguments):
    sys.path.insert(0, "packages")
    command_line(*arguments)


def test_apex_without_its_cuda_extension_is_refused_with_the_remedy(gpu, bench):
    install_stand_in(bench, WITHOUT_THE_EXTENSION)
    assert gpu.start(with_the_stand_in, "train", *gpu.settings("train.optimizer=apex")).wait() == 2
    said = bench.output()
    assert "APEX_CUDA_EXT=1" in said and "train.optimizer=adamw" in said and "Traceback" not in said


def test_apex_resumes_and_learns_as_adamw_does(gpu, bench, no_export):
    install_stand_in(bench, WORKING)
    for steps in (2, 5):
        settings = gpu.settings(*RECIPE, "train.optimizer=apex", f"train.steps={steps}")
        assert gpu.start(with_the_stand_in, "train", *settings).wait() == 0, bench.output()
    adamw = bench.train(*RECIPE, "train.steps=5", "run=adamw")
    assert column(bench.run, "loss") == pytest.approx(column(adamw, "loss"), rel=2e-5)
