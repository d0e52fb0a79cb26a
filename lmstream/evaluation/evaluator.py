"""Scores blocks: loss with its interval, perplexity and bits per byte."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.data.shard import Arrays, by_length
from lmstream.engine.engine import Engine
from lmstream.errors import InputError
from lmstream.evaluation.eval_set import stretch_length
from lmstream.evaluation.interval import MeanLoss
from lmstream.progress import ProgressCallback
from lmstream.run.records import EvalRecord
from lmstream.tasks.task import Metric, Task

_LARGEST_EXPONENT = 700


def add_stretches(mean: MeanLoss, nats: NDArray[np.float64], targets: NDArray[np.int64]) -> None:
    length = stretch_length(len(nats))
    for start in range(0, len(nats), length):
        mean.add(float(nats[start : start + length].sum()), int(targets[start : start + length].sum()))


@dataclass
class _Tally:
    metric: Metric
    loss: MeanLoss = field(default_factory=MeanLoss)
    blocks: int = 0
    text_bytes: int = 0

    def add(self, task: Task, blocks: Arrays, outputs: Arrays) -> None:
        if not len(outputs["loss"]):
            return
        add_stretches(self.loss, outputs["loss"], task.count_targets(blocks))
        self.metric.update(blocks, outputs)
        self.blocks += len(outputs["loss"])
        self.text_bytes += task.target_bytes(blocks)

    def figures(self) -> dict[str, Any]:
        mean, (low, high) = self.loss.mean, self.loss.interval
        perplexity = math.inf if mean > _LARGEST_EXPONENT else math.exp(mean)
        return {
            "loss": mean,
            "loss_low": low,
            "loss_high": high,
            "perplexity": perplexity if self.text_bytes else math.nan,
            "bits_per_byte": self.loss.nats / math.log(2) / self.text_bytes if self.text_bytes else math.nan,
            "blocks": self.blocks,
            **self.metric.compute(),
        }


@dataclass
class Evaluator:
    engine: Engine
    micro_batch: int
    on_progress: ProgressCallback
    on_shrink: Callable[[int], None]  # hears the smaller micro-batch after memory has run out

    def evaluate(self, sets: Mapping[str, tuple[Iterable[Arrays], int]], step: int) -> EvalRecord:
        """Scores each set, given as its parts and their number, and all of them together."""
        started, task = time.monotonic(), self.engine.task
        whole, tallies = (
            _Tally(task.metric()),
            {name: _Tally(task.metric()) for name in sets if len(sets) > 1},
        )
        done, number = 0, sum(number for _, number in sets.values())
        for name, (parts, _) in sets.items():
            for part in map(task.augment, parts):
                outputs = self.outputs(part, partial(self._show, done, number))
                for tally in filter(None, (whole, tallies.get(name))):
                    tally.add(task, part, outputs)
                done += 1
        each = {name: tally.figures() for name, tally in tallies.items()}
        return EvalRecord(step, whole.figures(), time.monotonic() - started, time.time(), each)

    def outputs(self, blocks: Arrays, show: Callable[[float], None]) -> Arrays:
        if "lengths" not in blocks:
            return self._fitting(blocks, show)
        # Blocks of like length share a micro-batch, so that little of it is padding.
        ordered, rows = by_length(blocks)
        return {name: each[rows] for name, each in self._fitting(ordered, show).items()}

    def _fitting(self, blocks: Arrays, show: Callable[[float], None]) -> Arrays:
        engine = self.engine
        while (outputs := engine.if_it_fits(lambda: engine.infer(blocks, self.micro_batch, show))) is None:
            self.micro_batch = min(self.micro_batch, len(blocks["tokens"])) // 2
            if not self.micro_batch:
                engine.check_gpu_not_shared()
                raise InputError(
                    f"out of memory on {engine.device.torch_device}, even to score one block",
                    f"use a data.block_size below {engine.task.block_size:,}, or more memory",
                )
            self.on_shrink(self.micro_batch)
        return outputs

    def _show(self, done: int, number: int, along: float) -> None:
        self.on_progress("evaluating", (done + along) / number)
