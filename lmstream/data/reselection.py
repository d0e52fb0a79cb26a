"""Changes of data.exclude, data.where and data.drop within a pass over one source.

A window is cut into blocks under the selection that is in force when it begins. A later change cannot move
those blocks without repeating text, so it marks the ones to skip.
"""

import base64
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from lmstream.data.order import Indices
from lmstream.data.shard import Shard
from lmstream.data.text_index import IndexedText, Parts
from lmstream.data.texts.records import RecordSelector

Mask = NDArray[np.bool_]
Cursor = tuple[int, int, int]  # an epoch, a window, and an offset in it


class Skips(NamedTuple):
    """The blocks of a window that hold removed text. The journal stores it as a list."""

    window: int  # a digest of the window, whose blocks an upgrade or a lost file may change
    packed: str  # a bit for each block, in training order

    @classmethod
    def of(cls, window: int, mask: Mask) -> Self:
        return cls(window, base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode())

    def mask(self, blocks: int) -> Mask:
        bits = np.frombuffer(zlib.decompress(base64.b64decode(self.packed)), np.uint8)
        return np.unpackbits(bits, count=blocks).astype(bool)


class Reselection(NamedTuple):
    """From `at` on, a source gives the texts that `selection` chooses."""

    at: Cursor
    selection: RecordSelector | None
    skips: Skips | None  # None if no window was begun there

    @property
    def first_window(self) -> tuple[int, int]:
        """The first that is cut under this selection."""
        return self.at[0], self.at[1] + (self.skips is not None)


class SelectionHistory:
    """The selections of one source, each with the place from which it applies."""

    def __init__(self, planned: RecordSelector | None) -> None:
        self.planned = planned
        self.changes: list[Reselection] = []
        self._by_key = {key_of(planned): planned}

    def shared(self, selection: RecordSelector | None) -> RecordSelector | None:
        """The one object for all selections like this, so that `is` compares them."""
        return self._by_key.setdefault(key_of(selection), selection)

    def add(self, change: Reselection) -> None:
        """It replaces the changes that lie ahead, as after a resume from an earlier checkpoint."""
        self.changes = [each for each in self.changes if each.at < change.at]
        if (selection := self.shared(change.selection)) is not self.before(change.at):
            self.changes.append(change._replace(selection=selection))

    def before(self, at: Cursor) -> RecordSelector | None:
        earlier = (each.selection for each in reversed(self.changes) if each.at < at)
        return next(earlier, self.planned)

    def of_window(self, window: tuple[int, int]) -> RecordSelector | None:
        earlier = (each.selection for each in reversed(self.changes) if each.first_window <= window)
        return next(earlier, self.planned)

    def within(self, window: tuple[int, int]) -> list[Reselection]:
        """The changes that came after this window was begun."""
        return [each for each in self.changes if each.skips and each.at[:2] == window]


def key_of(selection: RecordSelector | None) -> int:
    return xxh3_64_intdigest(selection.key.encode()) >> 32 if selection else 0


def window_digest(shards: Sequence[Shard], blocks: Indices) -> int:
    tokens = sum(shard.counts.tokens for shard in shards)
    return xxh3_64_intdigest(blocks.astype("<i8").tobytes(), tokens) >> 32


def removed_rows(old: Shard, new: Shard) -> Mask:
    """Marks the blocks of `old` that hold text which `new`, the same piece under another selection, lacks.

    Of a text that has only lost some paragraphs, it marks the blocks that hold those.
    """
    removed = np.zeros(len(old), bool)
    old_keys, new_keys, parts = old.index.keys(), new.index.keys(), old.index.parts()
    if not len(parts):  # a portable shard of an earlier release knows only its files
        files = {file for file, _, _ in new.sources}
        for file, first, after in old.sources:
            removed[first:after] |= file not in files
        return removed
    lacking = np.flatnonzero(~np.isin(old_keys, new_keys)).tolist()
    shortened = _tokens_by_place(new, np.flatnonzero(~np.isin(new_keys, old_keys)).tolist())
    if not shortened:
        removed[parts["row"][np.isin(parts["text"], lacking)]] = True
        return removed
    tokens = old.arrays["tokens"]
    for text, own in zip(old.index.texts(lacking), _parts_by_text(parts, lacking), strict=True):
        rest, reached = shortened.get(_place(text), b""), 0
        for part in own:
            wanted = _tokens_of(tokens, part)
            if (found := rest.find(wanted, reached)) >= 0 or (found := rest.find(wanted)) >= 0:
                reached = found
            else:
                removed[part["row"]] = True
    return removed


def _tokens_by_place(shard: Shard, numbers: list[int]) -> dict[tuple[object, ...], bytes]:
    if not numbers:
        return {}
    tokens, found = shard.arrays["tokens"], dict[tuple[object, ...], bytes]()
    for text, own in zip(
        shard.index.texts(numbers), _parts_by_text(shard.index.parts(), numbers), strict=True
    ):
        found[_place(text)] = found.get(_place(text), b"") + b"".join(
            _tokens_of(tokens, each) for each in own
        )
    return found


def _parts_by_text(parts: Parts, numbers: list[int]) -> list[Parts]:
    ordered = parts[np.lexsort((parts["offset"], parts["text"]))]
    firsts = np.searchsorted(ordered["text"], numbers)
    afters = np.searchsorted(ordered["text"], numbers, "right")
    return [ordered[first:after] for first, after in zip(firsts, afters, strict=True)]


def _place(text: IndexedText) -> tuple[object, ...]:
    location = text.location
    return text.file, location.skipped, location.start, location.line, location.record


def _tokens_of(tokens: NDArray[np.integer], part: np.void) -> bytes:
    return tokens[part["row"], part["column"] : part["column"] + part["length"]].tobytes()
