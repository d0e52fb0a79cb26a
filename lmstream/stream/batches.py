"""Batches, each a function of its position."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmstream.stream.builder import ShardBuilder
from lmstream.stream.counts import Counts
from lmstream.stream.order import Indices, block_order, windows_of
from lmstream.stream.shard import Arrays, Shard, gather

HeldOut = Mapping[int, Sequence[int]]  # the rows of each piece that are not for training

# Early enough to be ready in time, late enough to leave a start or a resume the whole machine.
_LOOK_AHEAD_FROM = 0.125


class Position(NamedTuple):
    epoch: int = 0
    window: int = 0
    offset: int = 0


@dataclass(frozen=True)
class Batch:
    blocks: Sequence[tuple[Shard, int]]
    start: Position
    end: Position
    epoch: float  # the epoch fraction once this batch is learned

    @cached_property
    def arrays(self) -> Arrays:
        return gather(self.blocks)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.arrays["tokens"].astype("<u4").tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class _Window:
    place: tuple[int, int]
    shards: Sequence[Shard]
    blocks: Indices  # (shard, row), in training order
    bytes_before: int  # of the epoch's earlier windows
    size: int


class BatchStream:
    def __init__(self, builder: ShardBuilder, seed: int, held_out: HeldOut) -> None:
        self.counts = Counts()  # of the windows entered so far in the first epoch
        self._counted_windows = self._counted_bytes = 0
        self._builder = builder
        self._seed = seed
        self._held_out = held_out
        self._dealt: dict[int, list[list[int]]] = {}
        self._window: _Window | None = None

    def batch_at(self, start: Position, size: int) -> Batch:
        blocks: list[tuple[Shard, int]] = []
        epoch, index, offset = start
        while index < len(self._windows(epoch)):
            window = self._enter(epoch, index)
            taken = window.blocks[offset : offset + size - len(blocks)]
            blocks += [(window.shards[shard], row) for shard, row in taken.tolist()]
            offset += len(taken)
            # Go on until a block is left over: only that shows that this batch is not the epoch's last.
            if offset < len(window.blocks):
                share = offset / len(window.blocks)
                if share >= _LOOK_AHEAD_FROM:
                    self.prefetch(Position(epoch, index + 1))
                fraction = (window.bytes_before + share * window.size) / self._builder.plan.size
                return Batch(blocks, start, Position(epoch, index, offset), epoch + fraction)
            index, offset = index + 1, 0
        assert blocks, "a position always has a block after it in its epoch"
        return Batch(blocks, start, Position(epoch + 1), epoch + 1.0)

    def prefetch(self, position: Position) -> None:
        epoch, index, _ = position
        windows = self._windows(epoch)
        self._builder.request(windows[index] if index < len(windows) else self._windows(epoch + 1)[0])

    def blocks_an_epoch(self, position: Position) -> int:
        """Estimated from the windows counted so far, and exact once the first epoch has seen them all."""
        self.batch_at(position, 1)
        blocks = self.counts.blocks * self._builder.plan.size / self._counted_bytes
        return max(1, round(blocks) - sum(map(len, self._held_out.values())))

    def state_dict(self) -> dict[str, Any]:
        return {
            "counts": self.counts.as_dict(),
            "counted_windows": self._counted_windows,
            "counted_bytes": self._counted_bytes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counts(**state["counts"])
        self._counted_windows, self._counted_bytes = state["counted_windows"], state["counted_bytes"]

    def _windows(self, epoch: int) -> list[list[int]]:
        if epoch not in self._dealt:
            self._dealt = {near: dealt for near, dealt in self._dealt.items() if abs(near - epoch) == 1}
            self._dealt[epoch] = windows_of(self._builder.plan, self._seed, epoch)
        return self._dealt[epoch]

    def _bytes_before(self, epoch: int, index: int) -> int:
        return self._builder.plan.size_of(
            [piece for window in self._windows(epoch)[:index] for piece in window]
        )

    def _enter(self, epoch: int, index: int) -> _Window:
        if self._window is None or self._window.place != (epoch, index):
            pieces = self._windows(epoch)[index]
            shards = self._builder.get(pieces)
            blocks = trainable_blocks(pieces, shards, self._held_out)
            order = block_order(len(blocks), self._seed, epoch, index)
            size = self._builder.plan.size_of(pieces)
            self._window = _Window(
                (epoch, index), shards, blocks[order], self._bytes_before(epoch, index), size
            )
            # A rollback may pass over windows, and in a tiny corpus over the whole first epoch.
            if (epoch == 0 and index >= self._counted_windows) or not self._counted_bytes:
                self._counted_windows, self._counted_bytes = index + 1, self._counted_bytes + size
                for shard in shards:
                    self.counts.add(shard.counts)
        return self._window


def trainable_blocks(pieces: Sequence[int], shards: Sequence[Shard], held_out: HeldOut) -> Indices:
    """(shard, row) for each block that is not held out, in corpus order."""
    parts = []
    for place, (piece, shard) in enumerate(zip(pieces, shards, strict=True)):
        kept = np.delete(np.arange(len(shard)), list(held_out.get(piece, [])))
        parts.append(np.column_stack([np.full(len(kept), place), kept]))
    return np.concatenate(parts)
