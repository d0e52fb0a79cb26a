"""A task, an optimizer, a hook and a metrics logger, each written as CONTRIBUTING.md says."""

import json

import torch

from lmstream.engine.optimizers.spec import OptimizerSpec
from lmstream.engine.tasks.causal import CausalEncoder, CausalPresenter
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.task import Task, TaskKind
from lmstream.training.loop.hook import Hook, add_figures


class Backwards(NextTokenObjective):
    def augment(self, blocks, seed_of=None):
        return {"tokens": blocks["tokens"][:, ::-1].copy()}


def build_backwards(spec, block_size, data):
    encoder = CausalEncoder(spec, block_size, data.short_texts)
    objective = Backwards(spec, block_size, isolated=False)
    return Task(encoder, objective, CausalPresenter(encoder, objective))


BACKWARDS = TaskKind(build_backwards, Backwards)


class Sgd(OptimizerSpec):
    state_layout = "sgd"

    def build(self, groups, settings):
        return torch.optim.SGD(groups, momentum=0.9)

    def state_bytes(self, sizes):
        return 4 * sizes.total

    def initial_state(self, weight):
        return {"momentum_buffer": torch.zeros_like(weight)}


class LossSum(Hook):
    """Adds up the losses of the whole run, and reports that sum, and the rate that was asked for."""

    total = 0.0

    def after_step(self):
        self.total += self.state.last.loss or 0.0  # it is None if it was not finite

    def on_record(self, record):
        if record["kind"] == "train":
            add_figures(record, {"loss_sum": self.total, "peak_lr": self.state.config.train.lr})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Lines:
    def __init__(self, run, from_step, log_writer):
        self.path, self.log_writer = run.path / "lines.jsonl", log_writer

    def add(self, record):
        self.log_writer.append(self.path, f"{json.dumps([record['kind'], record['step']])}\n".encode())

    def sync(self):
        self.log_writer.sync(self.path)
