"""Streams the blocks of one source, in the order that the seed decides."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lmstream.base.errors import InputError
from lmstream.base.migrations import with_redacted_messages
from lmstream.data.builder import ShardBuilder
from lmstream.data.counts import Counts
from lmstream.data.files.storage import FileLostError
from lmstream.data.following.known_files import Changes
from lmstream.data.history import Boundary, SourceHistory
from lmstream.data.order import EpochOrder, Indices, block_order
from lmstream.data.report import check_bad_share, describe_counts, problems_of
from lmstream.data.shard import Shard
from lmstream.data.texts.records import Text

HeldOut = Callable[[int, Shard], Sequence[int]]  # returns the rows of a piece to keep out of training

# The next window is prefetched from this share of the current one: in time, but after a start or resume.
_PREFETCH_FROM = 0.125
_WINDOWS_REMEMBERED = 4
_REPLAN = "correct that, and go on with `lmstream resume --replan`, which also accepts another data.encoding"


class NoTextLeftError(InputError):
    """The files that a source has not lost give no block."""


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


@dataclass(frozen=True)
class _LeftOut(Collection[str]):
    """The files that a window goes without. It copies neither part, as very many may be gone."""

    gone: Collection[str]
    absent: Collection[str]

    def __contains__(self, name: object) -> bool:
        return name in self.absent or name in self.gone

    def __iter__(self) -> Iterator[str]:
        return chain(self.gone, self.absent)

    def __len__(self) -> int:
        return len(self.gone) + len(self.absent)


@dataclass(eq=False)
class SourceStream:
    """Returns one source's blocks from any position, keeping one window of shards in memory."""

    builder: ShardBuilder
    seed: int
    held_out: HeldOut
    max_bad_fraction: float
    on_window: Callable[[Sequence[Shard]], None] = lambda shards: None  # called after `held_out` has seen it
    follows: bool = False  # an epoch then stays open at its end, until the next block is taken
    history: SourceHistory = field(default_factory=SourceHistory)

    def __post_init__(self) -> None:
        self.builder.plan = self.history.plan or self.builder.plan
        self.counts = Counts()  # of the pieces entered so far, each in the first epoch that has it
        self.new_problems: list[str] = []  # messages about bad texts; the loader takes and clears them
        self._counted = {"windows": 0, "bytes": 0, "held_out": 0}
        self._by_epoch: dict[int, EpochOrder] = {}
        self._window: _Window | None = None
        self._left_out = (0, set[str]())  # the builder's losses and absent files
        self._offsets: dict[SourcePosition, int] = {}  # where to go on, from a place in other blocks
        self._shard_keys: dict[tuple[int, int], dict[int, str]] = {}  # of the latest windows, by piece

    def take(self, start: SourcePosition, most: int) -> SourceBlocks:
        """Returns `most` blocks from `start` on, or fewer at the end of an epoch or where the run waited."""
        taken = self._take_in_epoch(start, most)
        if most and not taken.blocks and (start.window or start.offset):
            taken = self._take_in_epoch(SourcePosition(start.epoch + 1, taken=start.taken), most)
        if most and not taken.blocks:
            raise self._no_blocks_error()
        return taken

    def is_used_up(self, position: SourcePosition) -> bool:
        """Whether the epoch has no block after `position`, and no later epoch has gained files."""
        return (
            self.history.last_arrival[0] <= position.epoch
            and not self._take_in_epoch(position, 1, peek=True).blocks
        )

    def is_at_hand(self, start: SourcePosition, end: SourcePosition, ahead: SourcePosition) -> bool:
        """Whether each shard from `start` to `end` is cached, or is in the window that is needed `ahead`.

        A piece with a file that was ever lost does not count, as it may have had other blocks then.
        """
        pieces: list[int] = []
        for epoch in range(start.epoch, end.epoch + 1):
            first = start.window if epoch == start.epoch else 0
            after = end.window + 1 if epoch == end.epoch else None
            pieces += self._order(epoch).pieces_in(first, after)
        names = {span.file.name for piece in pieces for span in self.builder.plan.piece(piece)}
        gone, absences = self.history.known.gone, self.history.absences
        if any(name in gone for name in names) or any(each.name in names for each in absences):
            return False
        needed = self._pieces_at(ahead)
        return all(piece in needed or self.builder.is_cached(piece) for piece in pieces)

    def shards_at(self, position: SourcePosition) -> Sequence[Shard]:
        """The shards of the window at `position`. There are none where a following run waits."""
        return self._load_window(position.epoch, position.window).shards if self._pieces_at(position) else []

    def some_texts_at(self, position: SourcePosition) -> list[Text]:
        """The texts of one piece of the window at `position`, if it has one that can be read by itself."""
        far = [pieces[1:] for pieces in self.builder.plan.sequential_files()]
        near = (piece for piece in self._pieces_at(position) if not any(piece in each for each in far))
        try:
            return next(map(self.builder.texts, near), [])
        except FileLostError:  # the run journals that when it next needs the file
            return []

    def next_boundary(self, position: SourcePosition) -> Boundary:
        """The first place where files can join without changing a batch before `position`."""
        is_at_end = position.window >= len(self._order(position.epoch))
        boundary = Boundary(position.epoch, position.window + (not is_at_end), is_at_end)
        # A resumed run may be behind the journal.
        return (
            boundary
            if boundary[:2] >= self.history.last_arrival
            else Boundary(*self.history.last_arrival, False)
        )

    def apply(self, changes: Changes, at: Boundary, position: SourcePosition | None = None) -> None:
        """Takes in new and lost files. Give the present `position` if blocks have been taken already."""
        self.history.apply(changes, at, self.builder.plan)
        if changes.added:
            if self.history.plan and self.history.plan is not self.builder.plan:
                self.builder.plan = self.history.plan
                self._by_epoch = {}
            self._by_epoch = {epoch: order for epoch, order in self._by_epoch.items() if epoch <= at.epoch}
            if at.epoch in self._by_epoch:
                self._by_epoch[at.epoch].join(*next(self.history.arrivals(at.epoch, at.window)))
        if position:  # a window that is not begun may be another one now
            first = (position.epoch, position.window + bool(position.offset))
            self._shard_keys = {key: keys for key, keys in self._shard_keys.items() if key < first}
            self._window = self._window if self._window and self._window.key < first else None

    def share_of_window(self, position: SourcePosition, epoch: float) -> float | None:
        """How much of its window a `position` had behind it, when its epoch fraction was `epoch`.

        That holds whatever blocks the window has now. It is None if files may have joined since.
        """
        order, pieces = self._order(position.epoch), self._pieces_at(position)
        if not position.offset or self.history.last_arrival > position[:2]:
            return None
        before = self.builder.plan.size_of(order.pieces_in(0, position.window))
        return ((epoch - position.epoch) * order.size - before) / self.builder.plan.size_of(pieces)

    def offset_at(self, position: SourcePosition, share: float) -> int:
        return max(0, round(share * len(self._load_window(position.epoch, position.window).blocks)))

    def redirect(self, position: SourcePosition, offset: int) -> None:
        """Makes the batch at `position` begin at another offset of its window."""
        self._offsets[position] = offset

    def forget_shards(self) -> None:
        """Has the windows that were begun built again, where they would be taken from the cache by key."""
        self._shard_keys = {}

    def count_again(self, position: SourcePosition) -> None:
        """Has the counts begin anew with the first pass whose windows all lie at or after `position`."""
        self._counted["again_from"] = position.epoch + bool(position.window)
        self._window = None

    def blocks_per_epoch(self, position: SourcePosition) -> int:
        """Estimates an epoch's blocks from the windows counted so far. Exact once all are counted."""
        self.take(position, 0)
        blocks = self.counts.blocks * self.builder.plan.size / self._counted["bytes"]
        return max(1, round(blocks) - self._counted["held_out"])

    def state_dict(self) -> dict[str, Any]:
        keys = [[*window, list(keys.items())] for window, keys in self._shard_keys.items()]
        return {"counts": asdict(self.counts), "counted": self._counted} | ({"shards": keys} if keys else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counts(**with_redacted_messages(state["counts"]))
        self._counted = state["counted"]
        self._shard_keys = {(epoch, window): dict(keys) for epoch, window, keys in state.get("shards", ())}

    def _no_blocks_error(self) -> InputError:
        """Says why a whole pass gave no block. The run's counts may date from other reading rules."""
        corpus, counts = self.builder.corpus, Counts()
        for shard in self._window.shards if self._window else ():
            counts.add(shard.counts)
        if self.builder.gone:
            return NoTextLeftError(f"no text is left in {corpus}", "add files, or put lost ones back")
        if counts.blocks:
            cause = f"every block of {corpus} is held out"
            return InputError(cause, "add text, or set data.eval in a new run")
        causes = [*problems_of(counts), *counts.binaries[:1]] or [describe_counts(counts)]
        return InputError(f"{corpus} no longer gives any block", *causes, _REPLAN)

    def _pieces_at(self, position: SourcePosition) -> list[int]:
        return self._order(position.epoch).window(position.window)

    def _take_in_epoch(self, start: SourcePosition, most: int, peek: bool = False) -> SourceBlocks:
        blocks: list[tuple[Shard, int]] = []
        epoch, index, offset, taken = start
        offset = self._offsets.get(start, offset)
        order = self._order(epoch)
        while index < len(order):
            window = self._load_window(epoch, index)
            rows = window.blocks[offset : offset + most - len(blocks)]
            blocks += [(window.shards[shard], row) for shard, row in rows.tolist()]
            offset += len(rows)
            # Go on until a window has a block to spare: only that shows that the epoch has not ended.
            if offset < len(window.blocks) or (peek and blocks):
                share = offset / len(window.blocks)
                if share >= _PREFETCH_FROM:
                    self._prefetch(epoch, index + 1)
                fraction = (window.bytes_before + share * window.size) / order.size
                return SourceBlocks(
                    blocks, SourcePosition(epoch, index, offset, taken + len(blocks)), epoch + fraction
                )
            index, offset = index + 1, 0
            if blocks and self.history.has_waited_at(epoch, index):
                fraction = (window.bytes_before + window.size) / order.size
                return SourceBlocks(
                    blocks, SourcePosition(epoch, index, 0, taken + len(blocks)), epoch + fraction
                )
        end = (epoch, index) if self.follows else (epoch + 1, 0)
        return SourceBlocks(blocks, SourcePosition(*end, 0, taken + len(blocks)), epoch + 1.0)

    def _prefetch(self, epoch: int, index: int) -> None:
        if index < len(order := self._order(epoch)):
            self.builder.request(order.window(index))
        elif not self.follows:
            self.builder.request(self._order(epoch + 1).window(0))

    def _order(self, epoch: int) -> EpochOrder:
        if epoch not in self._by_epoch:
            self._by_epoch = {near: each for near, each in self._by_epoch.items() if abs(near - epoch) == 1}
            plan = self.builder.plan
            order = EpochOrder(plan, self.seed, epoch, self.history.pieces_before(epoch, plan))
            self._by_epoch[epoch] = order
            for window, pieces in self.history.arrivals(epoch):
                order.join(window, pieces)
        return self._by_epoch[epoch]

    def _load_window(self, epoch: int, index: int) -> _Window:
        if self._window is None or self._window.key != (epoch, index):
            plan, pieces = self.builder.plan, self._order(epoch).window(index)
            shards, size = self._shards_of((epoch, index), pieces), plan.size_of(pieces)
            blocks = trainable_blocks(pieces, shards, self.held_out)
            self.on_window(shards)
            self._count(epoch, index, shards, blocks)
            check_bad_share(self.builder.corpus, self.counts, self.max_bad_fraction)
            before = self._order(epoch).size - plan.size_of(self._order(epoch).pieces_in(index))
            order = block_order(len(blocks), self.seed, epoch, index)
            self._window = _Window((epoch, index), shards, blocks[order], before, size)
        return self._window

    def _shards_of(self, window: tuple[int, int], pieces: list[int]) -> list[Shard]:
        """A window that was begun must keep its blocks even if its files are lost, so the cache is tried."""
        # A file that has come back stays out of the windows that were begun without it.
        absent = {name for name, since, until in self.history.absences if since <= window < until}
        if (self.history.losses, absent) != self._left_out:
            self._left_out = (self.history.losses, absent)
            self.builder.leave_out(_LeftOut(self.history.known.gone, absent))
        if not self.follows:
            return self.builder.get(pieces)
        keys = self._shard_keys.pop(window, {}) if self.history.losses else {}
        cached = ((piece, self.builder.cached(keys[piece])) for piece in pieces if piece in keys)
        shards = {piece: shard for piece, shard in cached if shard is not None}
        missing = [piece for piece in pieces if piece not in shards]
        shards |= zip(missing, self.builder.get(missing), strict=True)
        self._shard_keys[window] = keys | {piece: self.builder.key(piece) for piece in missing}
        self._shard_keys = dict(list(self._shard_keys.items())[-_WINDOWS_REMEMBERED:])
        return [shards[piece] for piece in pieces]

    def _count(self, epoch: int, index: int, shards: Sequence[Shard], trainable: Indices) -> None:
        if "again_from" in self._counted and epoch >= self._counted["again_from"]:
            self.counts = Counts()
            self._counted = {"windows": 0, "bytes": 0, "held_out": 0, "first_epoch": epoch}
        counted, order = self._counted, self._order(epoch)
        # A rollback may skip windows, and in a tiny corpus the whole first epoch.
        is_later_pass = epoch > counted.get("first_epoch", 0) and counted["bytes"]
        first_piece = order.first_new_piece if is_later_pass else 0
        pieces = order.window(index)
        new = [row for row, piece in enumerate(pieces) if piece >= first_piece]
        if not new or (epoch, index) < (counted.get("epoch", 0), counted["windows"]):
            return
        counted |= {"windows": index + 1} | ({"epoch": epoch} if epoch else {})
        counted["bytes"] += self.builder.plan.size_of([pieces[row] for row in new])
        counted["held_out"] += sum(len(shards[row]) for row in new) - int(np.isin(trainable[:, 0], new).sum())
        for row in new:
            self.counts.add(shards[row].counts)
            self.new_problems += shards[row].counts.problems


def trainable_blocks(pieces: Sequence[int], shards: Sequence[Shard], held_out: HeldOut) -> Indices:
    """Returns (shard, row) for each block that is not held out, in corpus order."""
    parts = []
    for index, (piece, shard) in enumerate(zip(pieces, shards, strict=True)):
        kept = np.delete(np.arange(len(shard)), list(held_out(piece, shard)))
        parts.append(np.column_stack([np.full(len(kept), index), kept]))
    return np.concatenate(parts)
