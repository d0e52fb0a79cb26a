"""Scores blocks: loss with its interval, perplexity and bits per byte."""

import math
import time
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from lmstream.evaluation.heldout import stretch_length
from lmstream.evaluation.interval import MeanLoss
from lmstream.run.records import Evaluation
from lmstream.stream.shard import Arrays, rows
from lmstream.tasks.engine import Engine
from lmstream.watch import Watch

_LARGEST_EXPONENT = 700


def score(
    engine: Engine, parts: Iterable[Arrays], number: int, micro_batch: int, step: int, watch: Watch
) -> Evaluation:
    """Scores the `number` parts one after another, holding no more than one micro-batch's results."""
    started = time.monotonic()
    engine.set_training(False)
    mean, blocks, text_bytes = MeanLoss(), 0, 0

    def show(done: int, size: int, passes: float) -> None:
        watch("evaluating", (done + min(1, passes * micro_batch / max(1, size))) / number)

    for done, part in enumerate(parts):
        size = len(part["tokens"])
        nats = np.zeros(size)
        with torch.no_grad(), engine.layers.telling(partial(show, done, size)):
            for start in range(0, size, micro_batch):
                some = rows(part, start, start + micro_batch)
                nats[start : start + micro_batch] = engine.losses(some).tolist()
                text_bytes += engine.task.target_bytes(some)
        targets, length = engine.task.targets(part), stretch_length(size)
        for start in range(0, size, length):
            mean.add(float(nats[start : start + length].sum()), int(targets[start : start + length].sum()))
        blocks += size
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
