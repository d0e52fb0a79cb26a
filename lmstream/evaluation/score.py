"""Scores blocks: loss with its interval, perplexity and bits per byte."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lmstream.cluster.device import is_out_of_memory
from lmstream.errors import InputError
from lmstream.evaluation.heldout import stretch_length
from lmstream.evaluation.interval import MeanLoss
from lmstream.run.records import Evaluation
from lmstream.stream.shard import Arrays, rows
from lmstream.tasks.engine import Engine
from lmstream.watch import Watch

_LARGEST_EXPONENT = 700


def block_losses(
    engine: Engine, blocks: Arrays, micro_batch: int, show: Callable[[float], None]
) -> NDArray[np.float64]:
    """The summed loss of each block, holding no more than one micro-batch's tensors."""
    size = len(blocks["tokens"])
    nats = np.zeros(size)
    engine.set_training(False)
    with (
        torch.no_grad(),
        engine.layers.telling(lambda passes: show(min(1, passes * micro_batch / max(1, size)))),
    ):
        for start in range(0, size, micro_batch):
            nats[start : start + micro_batch] = engine.losses(
                rows(blocks, start, start + micro_batch)
            ).tolist()
    return nats


def add_stretches(mean: MeanLoss, nats: NDArray[np.float64], targets: NDArray[np.int64]) -> None:
    length = stretch_length(len(nats))
    for start in range(0, len(nats), length):
        mean.add(float(nats[start : start + length].sum()), int(targets[start : start + length].sum()))


@dataclass
class _Tally:
    loss: MeanLoss = field(default_factory=MeanLoss)
    blocks: int = 0
    text_bytes: int = 0

    def add(self, nats: NDArray[np.float64], targets: NDArray[np.int64], text_bytes: int) -> None:
        add_stretches(self.loss, nats, targets)
        self.blocks += len(nats)
        self.text_bytes += text_bytes

    def figures(self) -> dict[str, Any]:
        mean, margin = self.loss.mean, self.loss.margin
        return {
            "loss": mean,
            "loss_low": mean - margin,
            "loss_high": mean + margin,
            "perplexity": math.inf if mean > _LARGEST_EXPONENT else math.exp(mean),
            "bits_per_byte": self.loss.nats / math.log(2) / self.text_bytes if self.text_bytes else math.nan,
            "blocks": self.blocks,
        }


@dataclass
class Scorer:
    engine: Engine
    micro_batch: int
    watch: Watch
    on_shrink: Callable[[int], None]  # hears the smaller micro-batch after memory has run out

    def score(self, sets: Mapping[str, tuple[Iterable[Arrays], int]], step: int) -> Evaluation:
        """Scores each set, given as its parts and their number, and all of them together."""
        started, whole, tallies = time.monotonic(), _Tally(), {name: _Tally() for name in sets}
        done, number = 0, sum(number for _, number in sets.values())
        for name, (parts, _) in sets.items():
            for part in parts:
                nats, task = self._losses(part, partial(self._show, done, number)), self.engine.task
                targets, text_bytes = task.targets(part), task.target_bytes(part)
                for tally in (whole, tallies[name]):
                    tally.add(nats, targets, text_bytes)
                done += 1
        each = {name: tally.figures() for name, tally in tallies.items()} if len(sets) > 1 else {}
        return Evaluation(
            step, **whole.figures(), seconds=time.monotonic() - started, time=time.time(), sets=each
        )

    def _losses(self, part: Arrays, show: Callable[[float], None]) -> NDArray[np.float64]:
        while True:
            try:
                return block_losses(self.engine, part, self.micro_batch, show)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self.engine.device.release()
            self.micro_batch = min(self.micro_batch, len(part["tokens"])) // 2
            if not self.micro_batch:
                raise InputError(
                    f"out of memory on {self.engine.device.where}, even to score one block",
                    f"use a data.block_size below {self.engine.task.block_size:,}, or more memory",
                )
            self.on_shrink(self.micro_batch)

    def _show(self, done: int, number: int, along: float) -> None:
        self.watch("evaluating", (done + along) / number)
