"""Finds evaluation text in a shard, wherever the edges of the shard's blocks fall.

`RecordCopies`, `TextCopies` and `ScatteredCopies` find duplicates that the corpus holds, and `SameGroup`
other questions on a passage. `SameRecordRows` and `OverlappingRows` find the held-out blocks themselves,
after a new plan has moved the edges of every block. `EditedRows` finds them after small edits too.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lmstream.base.formats import SeedTag
from lmstream.data.order import random_keys
from lmstream.data.shard import Arrays, Shard, all_tokens, record_ranges, without_padding

_NGRAM = 8  # a shard is hashed in consecutive n-grams of this many tokens
_MIN_PASSAGE = 2 * _NGRAM - 1  # tokens; long enough to hold a whole n-gram at any offset
_PROBES = 4  # a passage is searched for only if this many spots in it match the shard's hashes
_SHORTEST_CUT_SHARE = 1 / 16  # of a block, for a text cut by its edge: many texts begin or end alike
_FILTER_BITS = 22
_MIN_OVERLAP_TOKENS = 16
_EDITED_SHARE = 0.25  # a shard with over this share of a text's n-grams holds that text
_COPIED_SHARE = 0.7  # of a passage, if its stretches in a shard are to count as a copy
_MOST_REPEATS = 8  # what more of a shard's texts share is boilerplate, and identifies no text
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WEIGHTS = random_keys(1 << 16, SeedTag.COPIES) | np.uint64(1)


@dataclass(frozen=True)
class Passage:
    """Evaluation text to search for: a record, or as much of one text as a block holds."""

    tokens: bytes
    length: int
    blocks: list[int]  # the rows of the evaluation set that hold it
    is_short: bool  # it fills less than half of its block


class Copy(NamedTuple):
    """A passage that a shard holds."""

    passage: Passage
    places: list[range]  # the shard's rows that each occurrence touches
    is_boilerplate: bool = False  # such as a licence or a header, which is trained on


GroupKeys = Callable[[Arrays], list[bytes]]  # a key for each record; equal keys are held out together


class CopyFinder(Protocol):
    """Yields the evaluation passages that occur in a shard's arrays."""

    def __call__(self, arrays: Arrays) -> Iterator[Copy]: ...


class RecordCopies:
    """A `CopyFinder` for blocks that hold whole records."""

    def __init__(self, evaluated: Arrays) -> None:
        tokens, edges, rows = _split_records(evaluated)
        parts = [tokens[first:after] for first, after in pairwise(edges)]
        self._passages = _passages(parts, rows.tolist(), evaluated["lengths"].tolist())
        self._hashes = _HashSet(_record_hashes(tokens, edges))

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        tokens, edges, rows = _split_records(arrays)
        found: dict[bytes, list[range]] = {}
        for each in self._hashes.find(_record_hashes(tokens, edges))[0].tolist():
            if (record := tokens[edges[each] : edges[each + 1]].tobytes()) in self._passages:
                found.setdefault(record, []).append(range(rows[each], rows[each] + 1))
        for record, places in found.items():
            passage = self._passages[record]
            yield Copy(passage, places, passage.is_short and len(places) > _MOST_REPEATS)


class SameGroup:
    """A `CopyFinder` for records that give each other away, such as the questions on one passage."""

    def __init__(self, evaluated: Arrays, keys_of: GroupKeys) -> None:
        self._keys_of = keys_of
        self._passages: dict[bytes, Passage] = {}
        for key, span in zip(keys_of(evaluated), record_ranges(evaluated), strict=True):
            passage = Passage(key, int(evaluated["lengths"][span].mean()), [], is_short=False)
            self._passages.setdefault(key, passage).blocks.extend(span)

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        for key, span in zip(self._keys_of(arrays), record_ranges(arrays), strict=True):
            if key in self._passages:
                yield Copy(self._passages[key], [span])


class TextCopies:
    """A `CopyFinder` for running text, which fills `columns` of a block with `separators` between texts."""

    def __init__(self, evaluated: Arrays, columns: slice, separators: Collection[int]) -> None:
        self._columns, blocks = columns, evaluated["tokens"][:, columns]
        self._separators = list(separators)
        found = [(part, row) for row, block in enumerate(blocks) for part in _texts_in(block, separators)]
        by_tokens = _passages(
            [part for part, _ in found], [row for _, row in found], [blocks.shape[1]] * len(blocks)
        )
        self._passages, self._joined = list(by_tokens.values()), b"".join(by_tokens)
        if self._passages:
            lengths = np.array([each.length for each in self._passages])
            spread = (lengths - _MIN_PASSAGE)[:, None] * np.arange(_PROBES) // (_PROBES - 1)
            self._probe_offsets = spread[..., None] + np.arange(_NGRAM)  # within its passage
            starts = (np.cumsum(lengths) - lengths)[:, None, None] + self._probe_offsets
            ngrams = sliding_window_view(np.frombuffer(self._joined, blocks.dtype), _NGRAM)[starts.ravel()]
            self._hashes = _HashSet(hashes := _ngram_hashes(ngrams))
            self._probes = self._hashes.find(hashes)[1].reshape(starts.shape)

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        blocks = arrays["tokens"][:, self._columns]
        if not (self._passages and blocks.size):
            return
        tokens = blocks.ravel()
        places, ngrams = self._hashes.find(_ngram_hashes(tokens[: len(tokens) // _NGRAM * _NGRAM]))
        matches = np.bincount(ngrams, minlength=len(self._hashes))[self._probes].sum(axis=2)  # of each probe
        content, row_bytes = tokens.tobytes(), blocks[0].nbytes
        text_edges = cache(lambda: np.flatnonzero(np.isin(tokens, self._separators)) * tokens.itemsize)
        for index in np.flatnonzero(matches.all(axis=1)).tolist():
            passage = self._passages[index]
            # Every occurrence matches each probe, so the rarest probe shows where to look.
            rarest = (index, matches[index].argmin())
            match, shift = np.nonzero(ngrams[:, None] == self._probes[rarest])
            likely = np.unique(places[match] * _NGRAM - self._probe_offsets[rarest][shift]) * tokens.itemsize
            if not (starts := list(_occurrences(content, passage.tokens, likely.tolist()))):
                continue
            rows = [range(at // row_bytes, (at + len(passage.tokens) - 1) // row_bytes + 1) for at in starts]
            is_boilerplate = len(starts) > _MOST_REPEATS and (
                passage.is_short or _is_in_many_texts(content, starts, text_edges())
            )
            yield Copy(passage, rows, is_boilerplate)
        yield from self._copies_at_edges(content, _MIN_PASSAGE * tokens.itemsize, len(blocks))

    def _copies_at_edges(self, content: bytes, min_bytes: int, rows: int) -> Iterator[Copy]:
        """Yields the copies that began in the previous piece or continue in the next."""
        if (head := content[:min_bytes]) in self._joined:
            for each in self._passages:
                if (start := each.tokens.find(head)) > 0 and content.startswith(each.tokens[start:]):
                    yield Copy(each, [range(1)])
        if (tail := content[-min_bytes:]) in self._joined:
            for each in self._passages:
                end = each.tokens.rfind(tail) + min_bytes
                if min_bytes <= end < len(each.tokens) and content.endswith(each.tokens[:end]):
                    yield Copy(each, [range(rows - 1, rows)])


class ScatteredCopies:
    """A `CopyFinder` for packed texts, whose copies may be cut at other places, or rearranged.

    Besides whole records, it finds long stretches that together make up most of a passage.
    """

    def __init__(self, evaluated: Arrays) -> None:
        self._exact = RecordCopies(evaluated)
        tokens, edges, rows = _split_records(evaluated)
        long = np.flatnonzero(np.diff(edges) >= _MIN_PASSAGE)
        parts = [tokens[edges[each] : edges[each + 1]] for each in long]
        by_tokens = _passages(parts, rows[long].tolist(), evaluated["lengths"].tolist())
        self._passages = list(by_tokens.values())
        if not self._passages:
            return
        self._lengths = np.array([each.length for each in self._passages])
        self._starts = np.cumsum(self._lengths) - self._lengths
        hashes = _ngram_hashes(sliding_window_view(np.frombuffer(b"".join(by_tokens), tokens.dtype), _NGRAM))
        self._hashes = _HashSet(hashes)
        self._places = np.argsort(hashes, kind="stable")  # in the joined passages, grouped by n-gram
        self._repeats = np.unique(hashes, return_counts=True)[1]
        self._first_places = np.cumsum(self._repeats) - self._repeats

    def __call__(self, arrays: Arrays) -> Iterator[Copy]:
        if not self._passages:
            return
        exact = {
            each.passage.tokens: each for each in self._exact(arrays) if each.passage.length >= _MIN_PASSAGE
        }
        yield from exact.values()
        tokens, _, _ = _split_records(arrays)
        found, ngrams = self._hashes.find(_ngram_hashes(tokens[: len(tokens) // _NGRAM * _NGRAM]))
        # Pair each n-gram of the shard with its places in the passages, unless it is as common as an indent.
        repeats = np.where(self._repeats[ngrams] > _MOST_REPEATS, 0, self._repeats[ngrams])
        nth = np.arange(repeats.sum()) - np.repeat(np.cumsum(repeats) - repeats, repeats)
        places = self._places[np.repeat(self._first_places[ngrams], repeats) + nth]
        order = np.argsort(places, kind="stable")
        places, found = places[order], np.repeat(found, repeats)[order] * _NGRAM
        rows = np.searchsorted(np.cumsum(arrays["lengths"]), found + _NGRAM // 2, side="right")
        edges = np.searchsorted(places, [*self._starts, self._lengths.sum()])
        for index in np.flatnonzero(np.diff(edges) * 2 * _NGRAM >= _COPIED_SHARE * self._lengths).tolist():
            passage, own = self._passages[index], np.arange(edges[index], edges[index + 1])
            if passage.tokens in exact:
                own = own[~np.isin(rows[own], [place.start for place in exact[passage.tokens].places])]
            yield from _copies_in_stretches(passage, places[own] - self._starts[index], found[own], rows[own])


def _copies_in_stretches(
    passage: Passage, places: NDArray[Any], found: NDArray[Any], rows: NDArray[Any]
) -> Iterator[Copy]:
    """The passage's n-grams at `places` occur in the shard at `found`. Those of a stretch have one shift."""
    _, stretch_of, sizes = np.unique(found - places, return_inverse=True, return_counts=True)
    long = np.flatnonzero((sizes > 1) & ((sizes + 1) * _NGRAM >= _SHORTEST_CUT_SHARE * passage.length))
    covers = np.zeros((len(long), passage.length), bool)
    for cover, stretch in zip(covers, long, strict=True):
        # On average, a stretch goes on for half an n-gram beyond those that match.
        around = places[stretch_of == stretch, None] + np.arange(-_NGRAM // 2, _NGRAM + _NGRAM // 2)
        cover[around.clip(0, passage.length - 1)] = True
    is_rare = (covers & (covers.sum(axis=0) <= _MOST_REPEATS)).sum(axis=1) * 2 > covers.sum(axis=1)
    for chosen, is_boilerplate in ((is_rare, False), (~is_rare, True)):
        if (covers if is_boilerplate else covers[chosen]).any(axis=0).mean() >= _COPIED_SHARE:
            touched = np.unique(rows[np.isin(stretch_of, long[chosen])]).tolist()
            yield Copy(passage, [range(row, row + 1) for row in touched], is_boilerplate)
            return


class _HashSet:
    """A set of hashes. A table of their top bits rejects nearly all misses, much faster than a search."""

    def __init__(self, hashes: NDArray[np.uint64]) -> None:
        self._sorted, self._filter = np.unique(hashes), np.zeros(1 << _FILTER_BITS, bool)
        self._filter[self._top_bits(self._sorted)] = True

    def __len__(self) -> int:
        return len(self._sorted)

    def find(self, hashes: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns the indices of the `hashes` that are in the set, and their indices within the set."""
        likely = np.flatnonzero(self._filter[self._top_bits(hashes)])
        places = np.searchsorted(self._sorted, hashes[likely]) % len(self)
        equal = self._sorted[places] == hashes[likely]
        return likely[equal], places[equal]

    @staticmethod
    def _top_bits(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        return (hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)


def _ngram_hashes(tokens: NDArray[Any]) -> NDArray[np.uint64]:
    words = np.ascontiguousarray(tokens).reshape(-1, _NGRAM).view("<u8")
    return np.asarray(words @ _WEIGHTS[: words.shape[1]])


def _sliding_hashes(tokens: NDArray[np.integer], width: int) -> NDArray[np.uint64]:
    """Hashes each `width` tokens in a row, along the last axis."""
    places = max(0, tokens.shape[-1] - width + 1)
    hashes = np.zeros((*tokens.shape[:-1], places), np.uint64)
    for shift in range(width):
        hashes = hashes * _MULTIPLIER + tokens[..., shift : shift + places].astype(np.uint64)
    return hashes


def _record_hashes(tokens: NDArray[Any], edges: NDArray[np.int64]) -> NDArray[np.uint64]:
    return np.add.reduceat(_WEIGHTS[tokens.astype(np.uint16, copy=False)], edges[:-1])


def _split_records(arrays: Arrays) -> tuple[NDArray[Any], NDArray[np.int64], NDArray[np.int64]]:
    """Returns all tokens end to end, the edges of the records among them, and the row of each record."""
    tokens, ends = without_padding(arrays, "tokens"), np.cumsum(arrays["lengths"])
    packed = "begins" in arrays
    starts = np.flatnonzero(without_padding(arrays, "begins")) if packed else ends - arrays["lengths"]
    return tokens, np.append(starts, len(tokens)), np.searchsorted(ends, starts, side="right")


def _records_with_rows(arrays: Arrays) -> Iterator[tuple[bytes, int]]:
    tokens, edges, rows = _split_records(arrays)
    for (first, after), row in zip(pairwise(edges), rows.tolist(), strict=True):
        yield tokens[first:after].tobytes(), row


def _texts_in(block: NDArray[Any], separators: Collection[int]) -> Iterator[NDArray[Any]]:
    """Yields the block's texts that are too long to match by chance, or the whole block if it has none."""
    edges, found = [-1, *np.flatnonzero(np.isin(block, list(separators))).tolist(), len(block)], False
    for before, after in pairwise(edges):
        is_cut = before < 0 or after == len(block)
        if after - before - 1 >= max(_MIN_PASSAGE, is_cut * _SHORTEST_CUT_SHARE * len(block)):
            found = True
            yield block[before + 1 : after]
    if not found and len(block) >= _MIN_PASSAGE:
        yield block


def _passages(
    parts: Sequence[NDArray[Any]], rows: Sequence[int], lengths: Sequence[int]
) -> dict[bytes, Passage]:
    passages: dict[bytes, Passage] = {}
    for part, row in zip(parts, rows, strict=True):
        tokens, is_short = part.tobytes(), 2 * len(part) < lengths[row]
        passages.setdefault(tokens, Passage(tokens, len(part), [], is_short)).blocks.append(row)
    return passages


def _occurrences(content: bytes, wanted: bytes, likely: list[int]) -> Iterator[int]:
    """Yields those of the sorted `likely` starts at which `wanted` begins, without overlaps."""
    free = 0
    for start in likely:
        if start >= free and content.startswith(wanted, start):
            yield start
            free = start + len(wanted)


def _is_in_many_texts(content: bytes, starts: list[int], edges: NDArray[np.intp]) -> bool:
    """Whether a passage has many different surroundings. In the copies of one text, it has the same.

    They reach to the `edges` of its text, or to its next occurrence, as a file may repeat itself.
    """
    bounds = np.unique([0, *edges, *starts, len(content)])
    places = np.searchsorted(bounds, starts)
    surroundings = set()
    for first, after in zip(bounds[np.maximum(places - 1, 0)], bounds[places + 1], strict=True):
        surroundings.add(content[first:after])
        if len(surroundings) > _MOST_REPEATS:
            return True
    return False


class OverlappingRows:
    """A `HeldOut` for running text, which returns the rows that overlap a held-out block.

    All blocks are equally long, so a block that overlaps another holds its beginning or its end.
    """

    def __init__(self, held_out: NDArray[np.integer]) -> None:
        self._held_out = held_out
        self._min_overlap = min(_MIN_OVERLAP_TOKENS, held_out.shape[1])

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        tokens = shard.arrays["tokens"]
        forwards = self._rows_leading_into(tokens, self._held_out)
        backwards = self._rows_leading_into(tokens[:, ::-1], self._held_out[:, ::-1])
        return sorted(forwards | backwards)

    def _rows_leading_into(self, tokens: NDArray[np.integer], held_out: NDArray[np.integer]) -> set[int]:
        """Returns the rows whose end is the beginning of a held-out block."""
        width = self._min_overlap
        beginnings, hashes = _sliding_hashes(held_out[:, :width], width)[:, 0], _sliding_hashes(tokens, width)
        leading: dict[int, list[tuple[int, int]]] = {}  # the starts and rows, by held-out block
        for row, start in np.argwhere(np.isin(hashes, beginnings)).tolist():
            blocks = np.flatnonzero(beginnings == hashes[row, start])
            is_same = (held_out[blocks, : tokens.shape[1] - start] == tokens[row, start:]).all(axis=1)
            for block in blocks[is_same].tolist():
                leading.setdefault(block, []).append((start, row))
        # Many rows lead into a block that begins with boilerplate. Only the longest overlap goes beyond it.
        kept = ([min(each)] if len(each) > _MOST_REPEATS else each for each in leading.values())
        return {row for each in kept for _, row in each}


class SameRecordRows:
    """A `HeldOut` that returns the rows with a held-out record. A new plan repacks records but cuts none."""

    def __init__(self, held_out: Arrays) -> None:
        self._held_out = {record for record, _ in _records_with_rows(held_out)}

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        return sorted({row for record, row in _records_with_rows(shard.arrays) if record in self._held_out})


class EditedRows:
    """A `HeldOut` that returns the rows with much of a held-out block or record, but no exact copy.

    That is what becomes of held-out text if a fix to reading restores a word in it, or renders it otherwise.
    """

    def __init__(self, held_out: Arrays) -> None:
        if "lengths" in held_out:
            tokens, edges, _ = _split_records(held_out)
            texts = [tokens[first:after] for first, after in pairwise(edges)]
        else:
            texts = list(held_out["tokens"])
        ngrams = [np.unique(_sliding_hashes(text, _NGRAM)) for text in texts]
        self._set = _HashSet(np.concatenate(ngrams))
        # The n-grams of each text, as indices into the set.
        self._ngrams = {
            text.tobytes(): self._set.find(own)[1] for text, own in zip(texts, ngrams, strict=True)
        }

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        if not len(shard):
            return []
        tokens = all_tokens(shard.arrays)
        lengths = shard.arrays.get("lengths", np.full(len(shard), len(tokens) // len(shard)))
        starts, ngrams = self._set.find(_sliding_hashes(tokens, _NGRAM))
        rows = np.searchsorted(np.cumsum(lengths), starts + _NGRAM // 2, side="right")
        repeats, found = np.bincount(ngrams, minlength=len(self._set)), set[int]()
        records = dict(_records_with_rows(shard.arrays)) if "lengths" in shard.arrays else None
        for text, own in self._ngrams.items():
            rare = own[repeats[own] <= _MOST_REPEATS]
            shared = rare[repeats[rare] > 0]
            is_exact = len(shared) == len(rare) if records is None else text in records
            if not is_exact and len(shared) > _EDITED_SHARE * len(rare):
                # A row that has only one phrase of the text has it by chance.
                matches = np.bincount(rows[np.isin(ngrams, shared)])
                found.update(np.flatnonzero(matches >= min(_NGRAM, matches.max())).tolist())
        return sorted(found)
