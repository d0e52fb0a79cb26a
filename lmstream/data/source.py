"""The blocks of one source, in the order that the seed gives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lmstream.data.builder import ShardBuilder
from lmstream.data.counts import Counts
from lmstream.data.order import Indices, block_order, windows_of
from lmstream.data.report import check_bad_share
from lmstream.data.shard import Shard

HeldOut = Callable[[int, Shard], Sequence[int]]  # the rows of a piece that are not for training

# Early enough to be ready in time, late enough to leave a start or a resume the whole machine.
_LOOK_AHEAD_FROM = 0.125


class SourcePosition(NamedTuple):
    epoch: int = 0
    window: int = 0
    offset: int = 0
    taken: int = 0  # blocks, over all epochs


class SourceBlocks(NamedTuple):
    blocks: list[tuple[Shard, int]]
    end: SourcePosition
    epoch: float  # the epoch fraction at that end


@dataclass(frozen=True)
class _Window:
    place: tuple[int, int]
    shards: Sequence[Shard]
    blocks: Indices  # (shard, row), in training order
    bytes_before: int  # of the epoch's earlier windows
    size: int


def nothing_held_out(piece: int, shard: Shard) -> Sequence[int]:
    return ()


class SourceStream:
    def __init__(
        self,
        builder: ShardBuilder,
        seed: int,
        held_out: HeldOut,
        max_bad_fraction: float,
        on_window: Callable[[Sequence[Shard]], None] = lambda shards: None,
    ) -> None:
        """`on_window` hears of each window that is entered, after `held_out` has seen its pieces."""
        self.counts = Counts()  # of the windows entered so far in the first epoch
        self.new_problems: list[str] = []  # for whoever logs them to take
        self._counted = {"windows": 0, "bytes": 0, "held_out": 0}
        self._builder = builder
        self._seed = seed
        self._held_out = held_out
        self._on_window = on_window
        self._max_bad_fraction = max_bad_fraction
        self._dealt: dict[int, list[list[int]]] = {}
        self._window: _Window | None = None

    def take(self, start: SourcePosition, most: int) -> SourceBlocks:
        """Fewer than `most` only at the end of an epoch."""
        blocks: list[tuple[Shard, int]] = []
        epoch, index, offset, taken = start
        while index < len(self._windows(epoch)):
            window = self._enter(epoch, index)
            rows = window.blocks[offset : offset + most - len(blocks)]
            blocks += [(window.shards[shard], row) for shard, row in rows.tolist()]
            offset += len(rows)
            # Go on until a block is left over: only that shows that these are not the epoch's last.
            if offset < len(window.blocks):
                share = offset / len(window.blocks)
                if share >= _LOOK_AHEAD_FROM:
                    self.prefetch(SourcePosition(epoch, index + 1))
                fraction = (window.bytes_before + share * window.size) / self._builder.plan.size
                return SourceBlocks(
                    blocks, SourcePosition(epoch, index, offset, taken + len(blocks)), epoch + fraction
                )
            index, offset = index + 1, 0
        if most and not blocks:
            raise self._builder.nothing_to_train_on()
        return SourceBlocks(blocks, SourcePosition(epoch + 1, taken=taken + len(blocks)), epoch + 1.0)

    def prefetch(self, place: SourcePosition) -> None:
        windows = self._windows(place.epoch)
        self._builder.request(
            windows[place.window] if place.window < len(windows) else self._windows(place.epoch + 1)[0]
        )

    def blocks_per_epoch(self, place: SourcePosition) -> int:
        """Estimated from the windows counted so far, and exact once the first epoch has seen them all."""
        self.take(place, 0)
        blocks = self.counts.blocks * self._builder.plan.size / self._counted["bytes"]
        return max(1, round(blocks) - self._counted["held_out"])

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self.counts.as_dict(), "counted": self._counted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts, self._counted = Counts(**state["counts"]), state["counted"]

    def _windows(self, epoch: int) -> list[list[int]]:
        if epoch not in self._dealt:
            self._dealt = {near: dealt for near, dealt in self._dealt.items() if abs(near - epoch) == 1}
            self._dealt[epoch] = windows_of(self._builder.plan, self._seed, epoch)
        return self._dealt[epoch]

    def _enter(self, epoch: int, index: int) -> _Window:
        if self._window is None or self._window.place != (epoch, index):
            plan, windows = self._builder.plan, self._windows(epoch)
            shards, size = self._builder.get(windows[index]), plan.size_of(windows[index])
            blocks = trainable_blocks(windows[index], shards, self._held_out)
            self._on_window(shards)
            # A rollback may pass over windows, and in a tiny corpus over the whole first epoch.
            if (epoch == 0 and index >= self._counted["windows"]) or not self._counted["bytes"]:
                self._count(index, shards, size, len(blocks))
            check_bad_share(self._builder.corpus, self.counts, self._max_bad_fraction)
            before = plan.size_of([piece for window in windows[:index] for piece in window])
            order = block_order(len(blocks), self._seed, epoch, index)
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
    """(shard, row) for each block that is not held out, in corpus order."""
    parts = []
    for place, (piece, shard) in enumerate(zip(pieces, shards, strict=True)):
        kept = np.delete(np.arange(len(shard)), list(held_out(piece, shard)))
        parts.append(np.column_stack([np.full(len(kept), place), kept]))
    return np.concatenate(parts)
