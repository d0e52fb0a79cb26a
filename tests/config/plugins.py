"""A task, an optimizer and a metrics logger, each written as CONTRIBUTING.md says."""

import json

import torch

from lmstream.optimizers.spec import OptimizerSpec
from lmstream.tasks.causal import CausalTask


class Backwards(CausalTask):
    def augment(self, blocks, seed_of=None):
        return {"tokens": blocks["tokens"][:, ::-1].copy()}


class Sgd(OptimizerSpec):
    state_layout = "sgd"

    def build(self, groups, settings):
        return torch.optim.SGD(groups, momentum=0.9)

    def state_bytes(self, sizes):
        return 4 * sizes.total

    def initial_state(self, weight):
        return {"momentum_buffer": torch.zeros_like(weight)}


class Lines:
    def __init__(self, run, from_step, log_writer):
        self.path, self.log_writer = run.path / "lines.jsonl", log_writer

    def add(self, record):
        self.log_writer.append(self.path, f"{json.dumps([record['kind'], record['step']])}\n".encode())

    def sync(self):
        self.log_writer.sync(self.path)
