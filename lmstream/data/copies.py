"""Finds copies of evaluation text in a shard, wherever the edges of its blocks fall."""
# MERGED: """Finds the blocks that overlap held-out ones, after a new plan has moved every block's edges."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lmstream.data.order import random_keys
from lmstream.data.shard import Arrays, Shard
from lmstream.data.unpadded import without_padding
from lmstream.formats import SeedTag

_GRAM = 8  # tokens; a shard is hashed in pieces of this length, side by side
SHORTEST_PASSAGE = 2 * _GRAM - 1  # which holds such a piece, wherever it begins
_PROBES = 4  # places in a passage that must be among a shard's hashes before it is searched for
_SHORTEST_CUT_SHARE = 1 / 16  # of a block; the first or last words of many texts are alike
_FILTER_BITS = 22
_ANCHOR_TOKENS = 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Passage:
    """A record, or as much of one text as a block holds."""

    tokens: bytes
    length: int
    blocks: list[int]  # of the evaluation set, which hold it
    is_short: bool  # under half of its block


Copy = tuple[Passage, list[range]]  # with the rows of a shard that each of its occurrences touches


class CopyFinder(Protocol):
    def __call__(self, arrays: Arrays) -> Iterator[Copy]: ...


class RecordCopies:
    """For blocks that hold whole records."""

    def __init__(self, evaluated: Arrays) -> None:
        tokens, edges, rows = _records(evaluated)
        parts = [tokens[first:after] for first, after in pairwise(edges)]
        self._passages = _passages(parts, rows.tolist(), evaluated["lengths"].tolist())
        self._hashes = _HashSet(_record_hashes(tokens, edges))

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        tokens, edges, rows = _records(arrays)
        found: dict[bytes, list[range]] = {}
        for each in self._hashes.find(_record_hashes(tokens, edges))[0].tolist():
            if (record := tokens[edges[each] : edges[each + 1]].tobytes()) in self._passages:
                found.setdefault(record, []).append(range(rows[each], rows[each] + 1))
        return ((self._passages[record], places) for record, places in found.items())


class TextCopies:
    """For running text. It lies in these `columns` of a block, with one of the `separators` between texts."""

    def __init__(self, evaluated: Arrays, columns: slice, separators: Collection[int]) -> None:
        self._columns, blocks = columns, evaluated["tokens"][:, columns]
        found = [(part, row) for row, block in enumerate(blocks) for part in _texts_in(block, separators)]
        by_tokens = _passages(
            [part for part, _ in found], [row for _, row in found], [blocks.shape[1]] * len(blocks)
        )
        self._passages, self._joined = list(by_tokens.values()), b"".join(by_tokens)
        if self._passages:
            lengths = np.array([each.length for each in self._passages])
            spread = (lengths - SHORTEST_PASSAGE)[:, None] * np.arange(_PROBES) // (_PROBES - 1)
            starts = ((np.cumsum(lengths) - lengths)[:, None] + spread)[..., None] + np.arange(_GRAM)
            grams = sliding_window_view(np.frombuffer(self._joined, blocks.dtype), _GRAM)[starts.ravel()]
            self._hashes = _HashSet(hashes := _gram_hashes(grams))
            self._probes = self._hashes.find(hashes)[1].reshape(starts.shape)

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        blocks = arrays["tokens"][:, self._columns]
        if not (self._passages and blocks.size):
            return
        tokens, seen = blocks.ravel(), np.zeros(len(self._hashes), bool)
        seen[self._hashes.find(_gram_hashes(tokens[: len(tokens) // _GRAM * _GRAM]))[1]] = True
        content, row_bytes = tokens.tobytes(), blocks[0].nbytes
        for index in np.flatnonzero(seen[self._probes].any(axis=2).all(axis=1)).tolist():
            passage = self._passages[index]
            rows = [
                range(start // row_bytes, (start + len(passage.tokens) - 1) // row_bytes + 1)
                for start in _occurrences(content, passage.tokens, tokens.itemsize)
            ]
            yield from [(passage, rows)] if rows else []
        yield from self._cut_by_the_shard(content, SHORTEST_PASSAGE * tokens.itemsize, len(blocks))

    def _cut_by_the_shard(self, content: bytes, least: int, rows: int) -> Iterator[Copy]:
        """Copies that began in the piece before, or that go on in the next."""
        if (head := content[:least]) in self._joined:
            for each in self._passages:
                if (start := each.tokens.find(head)) > 0 and content.startswith(each.tokens[start:]):
                    yield each, [range(1)]
        if (tail := content[-least:]) in self._joined:
            for each in self._passages:
                end = each.tokens.rfind(tail) + least
                if least <= end < len(each.tokens) and content.endswith(each.tokens[:end]):
                    yield each, [range(rows - 1, rows)]


class _HashSet:
    """Nearly every hash is turned away by a table of its first bits, which is much faster than a search."""

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self._sorted, self._filter = np.unique(hashes), np.zeros(1 << _FILTER_BITS, bool)
        self._filter[self._first_bits(self._sorted)] = True

    def __len__(self) -> int:
        return len(self._sorted)

    def find(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Which of them are in the set, and their places in it."""
        likely = np.flatnonzero(self._filter[self._first_bits(hashes)])
        places = np.searchsorted(self._sorted, hashes[likely]) % len(self)
        equal = self._sorted[places] == hashes[likely]
        return likely[equal], places[equal]

    @staticmethod
    def _first_bits(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


_WEIGHTS = random_keys(1 << 16, SeedTag.COPIES) | np.uint64(1)


def _gram_hashes(tokens: NDArray[Any]) -> NDArray[np.uint64]:
    words = np.ascontiguousarray(tokens).reshape(-1, _GRAM).view("<u8")
    return np.asarray(words @ _WEIGHTS[: words.shape[1]])


def _record_hashes(tokens: NDArray[Any], edges: NDArray[np.int64]) -> NDArray[np.uint64]:
    return np.add.reduceat(_WEIGHTS[tokens.astype(np.uint16, copy=False)], edges[:-1])


def _records(arrays: Arrays) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
    """All tokens end to end, the edges of the records among them, and the row of each record."""
    tokens, ends = without_padding(arrays, "tokens"), np.cumsum(arrays["lengths"])
    packed = "begins" in arrays
    starts = np.flatnonzero(without_padding(arrays, "begins")) if packed else ends - arrays["lengths"]
    return tokens, np.append(starts, len(tokens)), np.searchsorted(ends, starts, side="right")


def _texts_in(block: NDArray[Any], separators: Collection[int]) -> Iterator[NDArray[Any]]:
    """Those that are long enough to be told from chance; or else the block itself."""
    edges, found = [-1, *np.flatnonzero(np.isin(block, list(separators))).tolist(), len(block)], False
    for before, after in pairwise(edges):
        is_cut = before < 0 or after == len(block)
        if after - before - 1 >= max(SHORTEST_PASSAGE, is_cut * _SHORTEST_CUT_SHARE * len(block)):
            found = True
            yield block[before + 1 : after]
    if not found and len(block) >= SHORTEST_PASSAGE:
        yield block


def _passages(
    parts: Sequence[NDArray[Any]], rows: Sequence[int], lengths: Sequence[int]
) -> dict[bytes, Passage]:
    passages: dict[bytes, Passage] = {}
    for part, row in zip(parts, rows, strict=True):
        tokens, is_short = part.tobytes(), 2 * len(part) < lengths[row]
        passages.setdefault(tokens, Passage(tokens, len(part), [], is_short)).blocks.append(row)
    return passages


def _occurrences(content: bytes, wanted: bytes, token_bytes: int) -> Iterator[int]:
    start = content.find(wanted)
    while start >= 0:
        if start % token_bytes:
            start = content.find(wanted, start + 1)
        else:
            yield start
            start = content.find(wanted, start + len(wanted))


class Overlap:
    """Blocks are equally long, so one that overlaps another holds its beginning or its end."""

    def __init__(self, held_out: NDArray[np.integer]) -> None:
        self._held = held_out
        self._anchor = min(_ANCHOR_TOKENS, held_out.shape[1])

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        tokens = shard.arrays["tokens"]
        forwards, backwards = (
            self._run_into(tokens, self._held),
            self._run_into(tokens[:, ::-1], self._held[:, ::-1]),
        )
        return sorted(forwards | backwards)

    def _run_into(self, tokens: NDArray[np.integer], held: NDArray[np.integer]) -> set[int]:
        """The rows whose end is the beginning of a held-out block."""
        beginnings, hashes = self._hashes(held[:, : self._anchor])[:, 0], self._hashes(tokens)
        found: set[int] = set()
        for row, start in np.argwhere(np.isin(hashes, beginnings)).tolist():
            if row not in found:
                candidates = held[beginnings == hashes[row, start], : tokens.shape[1] - start]
                found |= {row} if (candidates == tokens[row, start:]).all(axis=1).any() else set()
        return found

    def _hashes(self, tokens: NDArray[np.integer]) -> NDArray[np.uint64]:
        places = tokens.shape[1] - self._anchor + 1
        hashes = np.zeros((len(tokens), places), np.uint64)
        for shift in range(self._anchor):
            hashes = hashes * _MULTIPLIER + tokens[:, shift : shift + places].astype(np.uint64)
        return hashes


class SameRecords:
    """For blocks that hold whole records, which a new plan may pack otherwise but never cuts."""

    def __init__(self, held_out: Arrays) -> None:
        self._held = {record for records in _records_by_row(held_out) for record in records}

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        return [
            row
            for row, records in enumerate(_records_by_row(shard.arrays))
            if not self._held.isdisjoint(records)
        ]


def _records_by_row(arrays: Arrays) -> Iterator[list[bytes]]:
    for row, (tokens, length) in enumerate(zip(arrays["tokens"], arrays["lengths"], strict=True)):
        edges = np.flatnonzero(arrays["begins"][row])[1:].tolist() if "begins" in arrays else []
        yield [record.tobytes() for record in np.split(tokens[:length], edges)]
