"""Streams the blocks of one source, in the order that the seed decides."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.migrations import with_redacted_messages
from lmstream.data.builder import ShardBuilder, is_excluded_file
from lmstream.data.counts import Counts
from lmstream.data.files.storage import FileLostError
from lmstream.data.following.known_files import Changes
from lmstream.data.history import Boundary, SourceHistory
from lmstream.data.order import EpochOrder, Indices, block_order
from lmstream.data.report import check_bad_share, describe_counts, no_blocks_error, problems_of
from lmstream.data.reselection import (
    Cursor,
    Mask,
    Reselection,
    SelectionHistory,
    Skips,
    key_of,
    removed_rows,
    window_digest,
)
from lmstream.data.shard import Shard
from lmstream.data.texts.records import Reason, RecordSelector, Text

HeldOut = Callable[[int, Shard], Sequence[int]]  # returns the rows of a piece to keep out of training

# The next window is prefetched from this share of the current one: in time, but after a start or resume.
_PREFETCH_FROM = 0.125
_WINDOWS_REMEMBERED = 4
_WINDOWS_TRIED = 4  # a new selection must find a block in this many full windows
_NOT_CACHED = "is gone, and so is its cached shard: one window may repeat or miss some text"
_NARROW = "narrow its patterns; a whole source of a mix leaves by `lmstream resume --replan data.train=[…]`"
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


class Trial(NamedTuple):
    """What another selection would do to the rest of an epoch."""

    skips: Skips | None
    skipped: int  # of the blocks that the window has left
    left: int
    has_more: bool  # some block of the epoch is still to come


@dataclass(frozen=True)
class _Window:
    key: tuple[int, int]  # (epoch, index)
    shards: Sequence[Shard]
    blocks: Indices  # (shard, row), in training order
    bytes_before: int  # of the epoch's earlier windows
    size: int
    kept: Indices  # the offsets of the blocks that are not skipped

    def kept_from(self, offset: int) -> Indices:
        return self.kept[np.searchsorted(self.kept, offset) :]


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
    missing: Collection[str] = ()  # planned files that have been excluded, and then deleted or rewritten
    warn: Callable[[str, str], None] = lambda topic, text: None

    def __post_init__(self) -> None:
        self.builder.plan = self.history.plan or self.builder.plan
        self.counts = Counts()  # of the pieces entered so far, each in the first epoch that has it
        self.new_problems: list[str] = []  # messages about bad texts; the loader takes and clears them
        self._counted = {"windows": 0, "bytes": 0, "held_out": 0}
        self._by_epoch: dict[int, EpochOrder] = {}
        self._window: _Window | None = None
        self._left_out = (0, set[str]())  # the builder's losses and absent files
        self._offsets: dict[SourcePosition, int] = {}  # where to go on, from a place in other blocks
        # Of the latest windows, by piece. After a change of selection, a third number says which they had.
        self._shard_keys: dict[tuple[int, ...], dict[int, str]] = {}
        self.selections = SelectionHistory(self.builder.options.selection)
        self._let_in: list[tuple[Cursor, int]] = []  # where files were let back in, and their bytes

    def take(self, start: SourcePosition, most: int) -> SourceBlocks:
        """Returns `most` blocks from `start` on, or fewer at the end of an epoch or where the run waited."""
        taken = self._take_in_epoch(start, most)
        is_under_way = start.window or start.offset or self.selections.within(start[:2])
        if most and not taken.blocks and is_under_way:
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
        if any(name in gone or name in self.missing for name in names):
            return False
        if any(each.name in names for each in absences):
            return False
        if (selection := self.selections.of_window(start[:2])) is not self.selections.of_window(ahead[:2]):
            return False
        self.builder.select(selection)
        needed = self._pieces_at(ahead)
        return all(piece in needed or self.builder.is_cached(piece) for piece in pieces)

    def shards_at(self, position: SourcePosition) -> Sequence[Shard]:
        """The shards of the window at `position`. There are none where a following run waits."""
        return self._load_window(position.epoch, position.window).shards if self._pieces_at(position) else []

    def some_texts_at(self, position: SourcePosition) -> list[Text]:
        """The texts of one piece of the window at `position`, if it has one that can be read by itself."""
        far = [pieces[1:] for pieces in self.builder.plan.sequential_files()]
        near = (piece for piece in self._pieces_at(position) if not any(piece in each for each in far))
        self._read_for(position[:2], self.selections.of_window(position[:2]))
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

    def try_selection(
        self, position: SourcePosition, selection: RecordSelector | None, gains_files: bool = False
    ) -> Trial:
        """Changes nothing. Raises InputError if the selection leaves no text, or too much that is bad."""
        selection, at = self.selections.shared(selection), self._cursor(position)
        if selection is not self.selections.before(at) and not gains_files:
            self._check_selection(position, selection)
        # A window is begun once a batch has looked into it, which the last batch of an epoch does not.
        if not self._pieces_at(position) or (position.epoch and not (position.window or position.offset)):
            return Trial(None, 0, 0, has_more=True)
        window = self._load_window(position.epoch, position.window)
        removed = self._removed(window, selection)
        left = removed[at[2] :]
        later = range(position.window + 1, len(self._order(position.epoch)))
        shards = chain.from_iterable(self._shards_under(selection, position.epoch, each) for each in later)
        has_more = not left.all() or any(map(len, shards))
        skips = Skips.of(window_digest(window.shards, window.blocks), removed)
        return Trial(skips, int(left.sum()), len(left), has_more)

    def reselect(
        self, position: SourcePosition, selection: RecordSelector | None, skips: Skips | None, let_in: int = 0
    ) -> None:
        """Takes in a change that `try_selection` has judged. It has `let_in` files of so many bytes."""
        change = Reselection(self._cursor(position), selection, skips)
        self.selections.add(change)
        self._let_in += [(change.at, let_in)] * bool(let_in)
        window, self._window = self._window, None
        if window and window.key == change.at[:2] and skips:
            self._window = self._with_skips(window)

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
        self._shard_keys = {tuple(window): dict(keys) for *window, keys in state.get("shards", ())}

    def _no_blocks_error(self) -> InputError:
        """Says why a whole pass gave no block. The run's counts may date from other reading rules."""
        corpus, counts = self.builder.corpus, Counts()
        for shard in self._window.shards if self._window else ():
            counts.add(shard.counts)
        if self.builder.gone or self.selections.changes:
            return NoTextLeftError(
                f"no text is left in {corpus}", "add files, or put lost or removed ones back"
            )
        if counts.blocks:
            cause = f"every block of {corpus} is held out"
            return InputError(cause, "add text, or set data.eval in a new run")
        causes = [*problems_of(counts), *counts.binaries[:1]] or [describe_counts(counts)]
        return InputError(f"{corpus} no longer gives any block", *causes, _REPLAN)

    def _pieces_at(self, position: SourcePosition) -> list[int]:
        return self._order(position.epoch).window(position.window)

    def _take_in_epoch(self, start: SourcePosition, most: int, peek: bool = False) -> SourceBlocks:
        blocks: list[tuple[Shard, int]] = []
        epoch, index, offset = self._cursor(start)
        order, taken = self._order(epoch), start.taken
        if not (most or index or offset) and any(
            each.at == (epoch, 0, 0) and not each.skips for each in self.selections.changes
        ):
            return SourceBlocks([], start, float(epoch))  # as it did before that change was known
        while index < len(order):
            window = self._load_window(epoch, index)
            offsets = window.kept_from(offset)[: most - len(blocks)]
            blocks += [(window.shards[shard], row) for shard, row in window.blocks[offsets].tolist()]
            offset = int(offsets[-1]) + 1 if len(offsets) else offset
            offset = self._next_offset(window, offset, is_full=len(blocks) == most)
            # Go on until a window has a block to spare: only that shows that the epoch has not ended.
            if offset < len(window.blocks) or (peek and blocks):
                share, size = offset / len(window.blocks), self._epoch_size((epoch, index, offset))
                if share >= _PREFETCH_FROM:
                    self._prefetch(epoch, index + 1)
                fraction = (window.bytes_before + share * window.size) / size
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

    def _cursor(self, position: SourcePosition) -> Cursor:
        return position.epoch, position.window, self._offsets.get(position, position.offset)

    def _next_offset(self, window: _Window, offset: int, is_full: bool) -> int:
        """Passes over skipped blocks. A full batch ends before a change, as it did when that was unknown."""
        ahead = window.kept_from(offset)[:1].tolist()
        changes = [each.at[2] for each in self.selections.within(window.key) if is_full]
        return min([*ahead, *(each for each in changes if each >= offset), max(offset, len(window.blocks))])

    def _epoch_size(self, at: Cursor) -> int:
        """Without the files that were let in later, or a replay of earlier steps would have other rates."""
        later = (size for since, size in self._let_in if since[0] == at[0] and since >= at)
        return self._order(at[0]).size - sum(later)

    def _prefetch(self, epoch: int, index: int) -> None:
        is_last = index >= len(self._order(epoch))
        if not (is_last and self.follows):
            window = (epoch + 1, 0) if is_last else (epoch, index)
            self.builder.select(self.selections.of_window(window))
            self.builder.request(self._order(window[0]).window(window[1]))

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
            self._count_unless_bad(epoch, index, shards, blocks)
            before = self._order(epoch).size - plan.size_of(self._order(epoch).pieces_in(index))
            order = block_order(len(blocks), self.seed, epoch, index)
            whole = _Window((epoch, index), shards, blocks[order], before, size, np.arange(len(blocks)))
            self._window = self._with_skips(whole)
        return self._window

    def _with_skips(self, window: _Window) -> _Window:
        """Each change decides from its offset on, so a block whose text is let back in is trained on."""
        skipped = np.zeros(len(window.blocks), bool)
        for change in self.selections.within(window.key):
            if change.skips and change.skips.window == window_digest(window.shards, window.blocks):
                removed = change.skips.mask(len(skipped))
            else:
                removed = self._removed(window, change.selection)
            skipped[change.at[2] :] = removed[change.at[2] :]
        return replace(window, kept=np.flatnonzero(~skipped))

    def _removed(self, window: _Window, selection: RecordSelector | None) -> Mask:
        """Marks the window's blocks that hold text which `selection` leaves out."""
        if selection is self.selections.of_window(window.key):
            return np.zeros(len(window.blocks), bool)
        new = self._shards_under(selection, *window.key)
        firsts = np.cumsum([0, *map(len, window.shards)])
        removed = np.concatenate(list(map(removed_rows, window.shards, new)))
        return np.asarray(removed[firsts[window.blocks[:, 0]] + window.blocks[:, 1]])

    def _shards_under(self, selection: RecordSelector | None, epoch: int, index: int) -> list[Shard]:
        self._read_for((epoch, index), selection)
        return self.builder.get(self._order(epoch).window(index))

    def _check_selection(self, position: SourcePosition, selection: RecordSelector | None) -> None:
        """Reads on from the window at `position`, and around the epoch, until `selection` gives a block."""
        corpus, plan, counts = self.builder.corpus, self.builder.plan, Counts()
        windows = len(self._order(position.epoch))
        for index in range(position.window, position.window + windows):
            for shard in self._shards_under(selection, position.epoch, index % windows):
                counts.add(shard.counts)
            if counts.blocks:
                return check_bad_share(corpus, counts, self.max_bad_fraction)
            if sum(counts.rejected_bytes.values()) > _WINDOWS_TRIED * plan.window_pieces * plan.piece_bytes:
                break
        if counts.texts or counts.rejected_texts:
            block_size = self.builder.encoder.block_size
            raise no_blocks_error(corpus, counts, block_size, counts.stored_bytes, plan.size)
        if not self.follows:  # or else it waits for other files
            raise InputError(f"data.exclude leaves no file of {corpus}", _NARROW)
        return None

    def _read_for(self, window: tuple[int, int], selection: RecordSelector | None) -> None:
        """Has the builder leave out what this window goes without."""
        self.builder.select(selection)
        # A file that has come back stays out of the windows that were begun without it.
        absent = {name for name, since, until in self.history.absences if since <= window < until}
        absent.update(self.missing)
        if (self.history.losses, absent) != self._left_out:
            self._left_out = (self.history.losses, absent)
            self.builder.leave_out(_LeftOut(self.history.known.gone, absent))

    def _shards_of(self, window: tuple[int, int], pieces: list[int]) -> list[Shard]:
        """A window that was begun must keep its blocks even if its files are lost, so the cache is tried."""
        self._read_for(window, selection := self.selections.of_window(window))
        name = window if selection is self.selections.planned else (*window, key_of(selection))
        may_lack_files = self.history.losses or self.missing or self.selections.changes
        keys = self._shard_keys.pop(name, {}) if may_lack_files else {}
        cached = ((piece, self.builder.cached(keys[piece])) for piece in pieces if piece in keys)
        shards = {piece: shard for piece, shard in cached if shard is not None}
        built = [piece for piece in pieces if piece not in shards]
        shards |= zip(built, self.builder.get(built), strict=True)
        self._shard_keys[name] = keys | {piece: self.builder.key(piece) for piece in built}
        for piece in built if self.missing else ():
            for file in (span.file.name for span in self.builder.plan.piece(piece)):
                if file in self.missing and not is_excluded_file(file, selection):
                    self.warn("missing", phrases.one_line(f"{file} {_NOT_CACHED}"))
        self._shard_keys = dict(list(self._shard_keys.items())[-_WINDOWS_REMEMBERED:])
        return [shards[piece] for piece in pieces]

    def _count_unless_bad(self, epoch: int, index: int, shards: Sequence[Shard], trainable: Indices) -> None:
        """A window that stops the run stays out of its checkpoint's counts, so that it can be repaired."""
        before = copy.deepcopy((self.counts, self._counted))
        self._count(epoch, index, shards, trainable)
        try:
            check_bad_share(self.builder.corpus, self.counts, self.max_bad_fraction)
        except InputError:
            self.counts, self._counted = before
            raise

    def _count(self, epoch: int, index: int, shards: Sequence[Shard], trainable: Indices) -> None:
        first_epoch, of_window = self._counted.get("first_epoch", 0), self.selections.of_window
        is_reselected = epoch > first_epoch and of_window((epoch, 0)) is not of_window((first_epoch, 0))
        if is_reselected or epoch >= self._counted.get("again_from", epoch + 1):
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
        if (selection := of_window((epoch, index))) is not self.selections.planned:
            spans = (span for row in new for span in self.builder.plan.piece(pieces[row]) if not span.start)
            excluded = [span.file.size for span in spans if is_excluded_file(span.file.name, selection)]
            self.counts.reject(Reason.EXCLUDED, len(excluded), sum(excluded))


def trainable_blocks(pieces: Sequence[int], shards: Sequence[Shard], held_out: HeldOut) -> Indices:
    """Returns (shard, row) for each block that is not held out, in corpus order."""
    parts = []
    for index, (piece, shard) in enumerate(zip(pieces, shards, strict=True)):
        kept = np.delete(np.arange(len(shard)), list(held_out(piece, shard)))
        parts.append(np.column_stack([np.full(len(kept), index), kept]))
    return np.concatenate(parts)
