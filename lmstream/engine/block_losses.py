"""Keeps the loss of each block of a step, to be read in the step's one wait for the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Peak(NamedTuple):
    """The stretch of a block's tokens whose loss stands out most from the rest."""

    start: int
    stop: int
    loss: float


class BlockLoss(NamedTuple):
    """The loss of one block, and of each of its targets if the task predicts tokens."""

    row: int  # in the batch
    total: float
    columns: NDArray[Any] | None = None
    losses: NDArray[Any] | None = None

    def peak(self, usual: float | None) -> Peak | None:
        """The `usual` loss of a token lets the peak take in all of a block that is hard throughout."""
        if self.columns is None or self.losses is None or not math.isfinite(self.total):
            return None
        losses = self.losses.astype(float)
        first, after = _highest_stretch(losses, losses.mean())
        if 0 < (size := after - first) < len(losses):
            inside = losses[first:after].sum()
            outside = min((losses.sum() - inside) / (len(losses) - size), usual or math.inf)
            first, after = _highest_stretch(losses, _level_between(outside, inside / size))
        if first == after:
            return None
        return Peak(int(self.columns[first]), int(self.columns[after - 1]) + 1, losses[first:after].mean())


def _level_between(low: float, high: float) -> float:
    """The loss that is as likely under either mean, as tokens' losses are about exponentially distributed."""
    return math.log(high / low) / (1 / low - 1 / high) if 0 < low < high else high / 2


def _highest_stretch(losses: NDArray[Any], level: float) -> tuple[int, int]:
    """The range in which the losses sum up to the most above `level`."""
    sums = np.concatenate([[0], np.cumsum(losses - level)])
    after = int((sums - np.minimum.accumulate(sums)).argmax())
    return int(sums[: after + 1].argmin()), after


class _MicroBatch(NamedTuple):
    rows: range
    losses: Tensor
    targets: tuple[NDArray[Any], NDArray[Any]] | None  # the row and column of each; None if losses are by row


@dataclass
class BlockLosses:
    """Collects the losses of one process's micro-batches. They stay on the device until they are `read`."""

    _micro_batches: list[_MicroBatch] = field(default_factory=list)

    def add_targets(self, rows: range, losses: Tensor, targets: tuple[NDArray[Any], NDArray[Any]]) -> None:
        """`targets` has the row within `rows`, in rising order, and the column of each loss."""
        self._micro_batches.append(_MicroBatch(rows, losses, targets))

    def add_blocks(self, rows: range, losses: Tensor) -> None:
        self._micro_batches.append(_MicroBatch(rows, losses, None))

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [each.losses for each in self._micro_batches]

    def read(self, values: NDArray[Any]) -> list[BlockLoss]:
        """Takes the host's copy of `tensors`, joined end to end."""
        found: list[BlockLoss] = []
        for rows, losses, targets in self._micro_batches:
            own, values = values[: len(losses)], values[len(losses) :]
            if targets is None:
                found += map(BlockLoss, rows, own.tolist())
                continue
            edges = np.searchsorted(targets[0], np.arange(len(rows) + 1)).tolist()
            for row, part in zip(rows, map(slice, edges, edges[1:]), strict=True):
                found.append(BlockLoss(row, float(own[part].sum(dtype=float)), targets[1][part], own[part]))
        return found
