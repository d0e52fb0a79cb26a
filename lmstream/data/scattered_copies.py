"""Finds evaluation text in packed blocks, where a copy may be cut at other places, or rearranged."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lmstream.data.copies import (
    _MIN_PASSAGE,
    _MOST_REPEATS,
    _NGRAM,
    _SHORTEST_CUT_SHARE,
    Copy,
    Passage,
    RecordCopies,
    _HashSet,
    _ngram_hashes,
    _passages,
    _split_records,
)
from lmstream.data.shard import Arrays

_COPIED_SHARE = 0.7  # of a passage, if its stretches in a shard are to count as a copy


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
