"""Scores blocks: loss with its interval, perplexity and bits per byte."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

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
class Scorer:
    engine: Engine
    micro_batch: int
    watch: Watch
    on_shrink: Callable[[int], None]  # hears the smaller micro-batch after memory has run out

    def score(self, parts: Iterable[Arrays], number: int, step: int) -> Evaluation:
        """Scores the `number` parts one after another."""
        started = time.monotonic()
        mean, blocks, text_bytes = MeanLoss(), 0, 0
        for done, part in enumerate(parts):
            nats = self._losses(part, partial(self._show, done, number))
            add_stretches(mean, nats, self.engine.task.targets(part))
            text_bytes += self.engine.task.target_bytes(part)
            blocks += len(nats)
        return Evaluation(
            step=step,
            loss=mean.mean,
            loss_low=mean.mean - mean.margin,
            loss_high=mean.mean + mean.margin,
            perplexity=math.inf if mean.mean > _LARGEST_EXPONENT else math.exp(mean.mean),
            bits_per_byte=mean.nats / math.log(2) / text_bytes if text_bytes else math.nan,
            blocks=blocks,
            seconds=time.monotonic() - started,
            time=time.time(),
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
