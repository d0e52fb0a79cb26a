"""Streams the blocks of one source, in the order that the seed decides."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from lmstream.data.builder import ShardBuilder
from lmstream.data.counts import Counts
from lmstream.data.order import Indices, block_order, windows_of
from lmstream.data.report import check_bad_share
from lmstream.data.shard import Shard
from lmstream.errors import InputError

HeldOut = Callable[[int, Shard], Sequence[int]]  # returns the rows of a piece to keep out of training

# The next window is prefetched from this share of the current one: in time, but after a start or resume.
_PREFETCH_FROM = 0.125


class SourcePosition(NamedTuple):
    """A position in one source: `offset` blocks into a window of an epoch. It is stored as a list."""

    epoch: int = 0
    window: int = 0
    offset: int = 0
    taken: int = 0  # blocks taken so far, over all epochs


class SourceBlocks(NamedTuple):
    """Blocks taken from a source, as (shard, row), and the position after them."""

    blocks: list[tuple[Shard, int]]
    end: SourcePosition
    epoch: float  # the epoch fraction at `end`


@dataclass(frozen=True)
class _Window:
    key: tuple[int, int]  # (epoch, index)
    shards: Sequence[Shard]
    blocks: Indices  # (shard, row), in training order
    bytes_before: int  # of the epoch's earlier windows
    size: int


@dataclass(eq=False)
class SourceStream:
    """Returns one source's blocks from any position, keeping one window of shards in memory."""

    builder: ShardBuilder
    seed: int
    held_out: HeldOut
    max_bad_fraction: float
    on_window: Callable[[Sequence[Shard]], None] = lambda shards: None  # called after `held_out` has seen it

    def __post_init__(self) -> None:
        self.counts = Counts()  # of the windows entered so far in the first epoch
        self.new_problems: list[str] = []  # messages about bad texts; the loader takes and clears them
        self._counted = {"windows": 0, "bytes": 0, "held_out": 0}
        self._by_epoch: dict[int, list[list[int]]] = {}
        self._window: _Window | None = None

    def take(self, start: SourcePosition, most: int) -> SourceBlocks:
        """Returns `most` blocks from `start` on, or fewer at the end of an epoch."""
        blocks: list[tuple[Shard, int]] = []
        epoch, index, offset, taken = start
        while index < len(self._windows(epoch)):
            window = self._load_window(epoch, index)
            rows = window.blocks[offset : offset + most - len(blocks)]
            blocks += [(window.shards[shard], row) for shard, row in rows.tolist()]
            offset += len(rows)
            # Go on until a window has a block to spare: only that shows that the epoch has not ended.
            if offset < len(window.blocks):
                share = offset / len(window.blocks)
                if share >= _PREFETCH_FROM:
                    self._prefetch(epoch, index + 1)
                fraction = (window.bytes_before + share * window.size) / self.builder.plan.size
                end = SourcePosition(epoch, index, offset, taken + len(blocks))
                return SourceBlocks(blocks, end, epoch + fraction)
            index, offset = index + 1, 0
        if most and not blocks:
            cause = f"every block of {self.builder.corpus} is held out"
            raise InputError(cause, "add text, or set data.eval in a new run")
        return SourceBlocks(blocks, SourcePosition(epoch + 1, taken=taken + len(blocks)), epoch + 1.0)

    def _prefetch(self, epoch: int, index: int) -> None:
        windows = self._windows(epoch)
        self.builder.request(windows[index] if index < len(windows) else self._windows(epoch + 1)[0])

    def blocks_per_epoch(self, position: SourcePosition) -> int:
        """Estimates an epoch's blocks from the windows counted so far. Exact once all are counted."""
        self.take(position, 0)
        blocks = self.counts.blocks * self.builder.plan.size / self._counted["bytes"]
        return max(1, round(blocks) - self._counted["held_out"])

    def state_dict(self) -> dict[str, Any]:
        return {"counts": asdict(self.counts), "counted": self._counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts, self._counted = Counts(**state["counts"]), state["counted"]

    def _windows(self, epoch: int) -> list[list[int]]:
        if epoch not in self._by_epoch:
            self._by_epoch = {near: each for near, each in self._by_epoch.items() if abs(near - epoch) == 1}
            self._by_epoch[epoch] = windows_of(self.builder.plan, self.seed, epoch)
        return self._by_epoch[epoch]

    def _load_window(self, epoch: int, index: int) -> _Window:
        if self._window is None or self._window.key != (epoch, index):
            plan, windows = self.builder.plan, self._windows(epoch)
            shards, size = self.builder.get(windows[index]), plan.size_of(windows[index])
            blocks = trainable_blocks(windows[index], shards, self.held_out)
            self.on_window(shards)
            # A rollback may skip windows, and in a tiny corpus the whole first epoch.
            if (epoch == 0 and index >= self._counted["windows"]) or not self._counted["bytes"]:
                self._count(index, shards, size, len(blocks))
            check_bad_share(self.builder.corpus, self.counts, self.max_bad_fraction)
            before = plan.size_of([piece for window in windows[:index] for piece in window])
            order = block_order(len(blocks), self.seed, epoch, index)
            self._window = _Window((epoch, index), shards, blocks[order], before, size)
        return self._window

    def _count(self, index: int, shards: Sequence[Shard], size: int, trainable: int) -> None:
        self._counted["windows"] = index + 1
        self._counted["bytes"] += size
        self._counted["held_out"] += sum(map(len, shards)) - trainable
        for shard in shards:
            self.counts.add(shard.counts)
            self.new_problems += shard.counts.problems


def trainable_blocks(pieces: Sequence[int], shards: Sequence[Shard], held_out: HeldOut) -> Indices:
    """Returns (shard, row) for each block that is not held out, in corpus order."""
    parts = []
    for index, (piece, shard) in enumerate(zip(pieces, shards, strict=True)):
        kept = np.delete(np.arange(len(shard)), list(held_out(piece, shard)))
        parts.append(np.column_stack([np.full(len(kept), index), kept]))
    return np.concatenate(parts)
