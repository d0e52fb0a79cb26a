"""Scores a model on blocks: the loss with its confidence interval, perplexity and bits per byte."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.data.shard import Arrays, sort_by_length
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.objective import Metric, Objective
from lmstream.run.records import EvalRecord
from lmstream.training.evaluation.eval_set import stretch_length
from lmstream.training.evaluation.mean_loss import MeanLoss

_LARGEST_EXPONENT = 700


def perplexity_of(loss: float) -> float:
    return math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)


def add_stretches(mean: MeanLoss, nats: NDArray[np.float64], targets: NDArray[np.int64]) -> None:
    """Adds per-block losses and target counts to `mean`, as one observation for each stretch."""
    length = stretch_length(len(nats))
    for start in range(0, len(nats), length):
        mean.add(float(nats[start : start + length].sum()), int(targets[start : start + length].sum()))


@dataclass
class _Totals:
    """Running totals for one evaluation set."""

    metric: Metric
    loss: MeanLoss = field(default_factory=MeanLoss)
    blocks: int = 0
    text_bytes: int = 0

    def add(self, objective: Objective, blocks: Arrays, outputs: Arrays) -> None:
        if not len(outputs["loss"]):
            return
        add_stretches(self.loss, outputs["loss"], objective.count_targets(blocks))
        self.metric.update(blocks, outputs)
        self.blocks += len(outputs["loss"])
        self.text_bytes += objective.target_bytes(blocks)

    def metrics(self) -> dict[str, Any]:
        mean, (low, high) = self.loss.mean, self.loss.interval
        return {
            "loss": mean,
            "loss_low": low,
            "loss_high": high,
            "perplexity": perplexity_of(mean) if self.text_bytes else math.nan,
            "bits_per_byte": self.loss.nats / math.log(2) / self.text_bytes if self.text_bytes else math.nan,
            "blocks": self.blocks,
            **self.metric.compute(),
        }


@dataclass
class Evaluator:
    """Scores the engine's model, halving the micro-batch whenever memory runs out."""

    engine: Engine
    micro_batch: int
    on_progress: ProgressCallback
    on_shrink: Callable[[int], None]  # called with the smaller micro-batch after memory has run out

    def evaluate(self, sets: Mapping[str, tuple[Iterable[Arrays], int]], step: int) -> EvalRecord:
        """Scores each set, given as (parts, number of parts), and all of the sets together."""
        started, objective = time.monotonic(), self.engine.objective
        overall = _Totals(objective.metric())
        by_set = {name: _Totals(objective.metric()) for name in sets if len(sets) > 1}
        done, number = 0, sum(number for _, number in sets.values())
        for name, (parts, _) in sets.items():
            for part in map(objective.augment, parts):
                outputs = self.outputs(part, partial(self._report_progress, done, number))
                for totals in filter(None, (overall, by_set.get(name))):
                    totals.add(objective, part, outputs)
                done += 1
        each = {name: totals.metrics() for name, totals in by_set.items()}
        return EvalRecord(step, overall.metrics(), time.monotonic() - started, time.time(), each)

    def outputs(self, blocks: Arrays, show: Callable[[float], None]) -> Arrays:
        """Runs the model on `blocks`, and returns its outputs in the same order."""
        if "lengths" not in blocks:
            return self._infer_with_retry(blocks, show)
        # Sort by length, so that little of each micro-batch is padding.
        ordered, rows = sort_by_length(blocks)
        return {name: each[rows] for name, each in self._infer_with_retry(ordered, show).items()}

    def _infer_with_retry(self, blocks: Arrays, show: Callable[[float], None]) -> Arrays:
        engine = self.engine
        while (
            outputs := engine.run_unless_oom(lambda: engine.infer(blocks, self.micro_batch, show))
        ) is None:
            self.micro_batch = min(self.micro_batch, len(blocks["tokens"])) // 2
            if not self.micro_batch:
                engine.check_gpu_not_shared()
                raise InputError(
                    f"out of memory on {engine.device.torch_device}, even to score one block",
                    f"use a data.block_size below {engine.task.block_size:,}, or more memory",
                )
            self.on_shrink(self.micro_batch)
        return outputs

    def _report_progress(self, done: int, number: int, fraction: float) -> None:
        self.on_progress("evaluating", (done + fraction) / number)
