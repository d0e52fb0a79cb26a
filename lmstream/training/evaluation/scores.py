"""A model's loss on each of many texts, and the paired difference between two models on the same texts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lmstream.data.shard import Arrays, rows
from lmstream.engine.tasks.isolation import OneTextPerRow
from lmstream.engine.tasks.passages import passage_blocks, passage_task
from lmstream.training.evaluation.eval_set import stretch_length
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mean_loss import MeanLoss

_GROUPS = 32  # fewer than the pieces that a large corpus is sampled from


@dataclass(frozen=True)
class Scores:
    """One model's results, with an element for each independent observation."""

    nats: NDArray[np.float64]
    targets: NDArray[np.int64]
    text_bytes: NDArray[np.int64]  # zeros for a task that predicts no text

    @classmethod
    def on_passages(cls, evaluator: Evaluator, passages: Sequence[str], activity: str) -> Self:
        """Scores every byte of each passage, with any model that generates text."""
        own = evaluator.engine.task
        blocks, owners = passage_blocks(passage_task(own.spec, own.block_size), passages)
        return cls.on_rows(evaluator, blocks, owners, [len(each.encode()) for each in passages], activity)

    @classmethod
    def on_rows(
        cls, evaluator: Evaluator, blocks: Arrays, owners: NDArray[np.int64], sizes: list[int], activity: str
    ) -> Self:
        """Scores padded rows that mark their targets. Each belongs to one of the texts that have `sizes`."""
        engine, width = evaluator.engine, blocks["tokens"].shape[1]
        block_size, isolated = engine.task.block_size, isinstance(engine.loss_fn, OneTextPerRow)
        task = passage_task(engine.task.spec, block_size, isolated)
        # The rows are often much shorter than a block, so more of them fit in a pass.
        micro_batch = max(1, evaluator.micro_batch * block_size // width)
        own = Evaluator(replace(engine, task=task), micro_batch, evaluator.on_progress, lambda _: None)
        nats = own.outputs(blocks, partial(evaluator.on_progress, activity))["loss"]
        return cls(
            np.bincount(owners, nats, len(sizes)).astype(np.float64),
            np.bincount(owners, task.objective.count_targets(blocks), len(sizes)).astype(np.int64),
            np.array(sizes),
        )

    @classmethod
    def on_blocks(cls, evaluator: Evaluator, blocks: Arrays, activity: str) -> Self:
        """Scores an evaluation set as its task does. Each stretch of blocks is one observation."""
        objective = evaluator.engine.objective
        blocks = objective.augment(blocks)
        nats = evaluator.outputs(blocks, partial(evaluator.on_progress, activity))["loss"]
        starts = range(0, len(nats), stretch_length(len(nats)))
        return cls(
            np.add.reduceat(nats, starts),
            np.add.reduceat(objective.count_targets(blocks), starts),
            np.array([objective.target_bytes(rows(blocks, start, start + starts.step)) for start in starts]),
        )

    @classmethod
    def join(cls, parts: Collection["Scores"]) -> Self:
        return cls(
            np.concatenate([each.nats for each in parts]),
            np.concatenate([each.targets for each in parts]),
            np.concatenate([each.text_bytes for each in parts]),
        )

    def in_groups(self) -> "Scores":
        """Joins neighbouring passages, which often come from one document and are not independent."""
        starts = range(0, len(self.nats), max(1, len(self.nats) // _GROUPS))
        return Scores(*(np.add.reduceat(each, starts) for each in (self.nats, self.targets, self.text_bytes)))

    def figures(self) -> dict[str, Any]:
        nats, size = float(self.nats.sum()), int(self.text_bytes.sum())
        return {
            "loss": nats / max(1, int(self.targets.sum())),
            "bits_per_byte": nats / math.log(2) / size if size else None,
        }

    def difference_from(self, first: "Scores") -> dict[str, float]:
        """In bits per byte, or else in loss, with a 95% interval.

        Pairing takes out how hard each text is, which is most of the noise in either model's own score.
        """
        in_bits, mean = bool(self.text_bytes.any()), MeanLoss()
        gaps = (self.nats - first.nats) / (math.log(2) if in_bits else 1)
        for gap, size in zip(
            gaps.tolist(), (self.text_bytes if in_bits else self.targets).tolist(), strict=True
        ):
            mean.add(gap, size)
        return {
            "difference": mean.mean,
            "difference_low": mean.mean - mean.margin,
            "difference_high": mean.mean + mean.margin,
        }


def describe_interval(low: float, high: float) -> str:
    return "too little text for an interval" if math.isnan(low) else f"{low:+.4f} to {high:+.4f}"
