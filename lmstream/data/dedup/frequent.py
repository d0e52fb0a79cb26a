"""Finds the paragraphs that many texts have, by sorting the keys that the units stored."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup.hashing import Unit
from lmstream.data.dedup.signatures import Hashes

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

# A paragraph is frequent if a sixth of the texts have it, within these bounds. Manuals and papers share a
# sentence among a few of their texts by nature, and so do the versions of one text.
_ONE_IN, _FEWEST_TEXTS, _ENOUGH_TEXTS = 6, 5, 20
_BODY = 0.4  # the share of a text's own words that must be in one stretch


def key_ranges(keys: int, at_once: int) -> list[tuple[np.uint64, np.uint64]]:
    """The lowest and the highest key of each pass. A key of 0 stands for none."""
    passes = max(1, -(-keys // at_once))
    edges = [(1 << 64) * part // passes for part in range(passes + 1)]
    return [(np.uint64(max(1, low)), np.uint64(stop - 1)) for low, stop in pairwise(edges)]


class FrequentParagraphs:
    """Their keys, in ascending order. With each unit come the flags of its texts that are not to count."""

    def __init__(
        self, units: Sequence[tuple[Unit, NDArray[np.uint8]]], at_once: int, on_progress: ProgressCallback
    ) -> None:
        texts = sum(len(ignored) - np.count_nonzero(ignored) for _, ignored in units)
        least = int(np.clip(texts // _ONE_IN, _FEWEST_TEXTS, _ENOUGH_TEXTS))
        ranges = key_ranges(sum(len(unit.paragraphs().keys) for unit, _ in units), at_once)
        found = []
        for done, (low, high) in enumerate(ranges):
            on_progress("finding paragraphs", done / len(ranges))
            keys = np.concatenate([_keys_between(*each, low, high, least) for each in units])
            keys.sort()
            found.append(np.unique(keys[least - 1 :][_equal_to_earlier(keys, least - 1)]))
        self.keys: Hashes = np.concatenate(found)

    def within(self, unit: Unit) -> tuple[Numbers, Numbers]:
        """Returns the rows of the unit's paragraphs that are frequent, and each one's place in `keys`."""
        keys = unit.paragraphs().keys if len(self.keys) else self.keys
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        rows = np.flatnonzero(self.keys[places] == keys)
        return rows, places[rows]

    def shares(self, unit: Unit, texts: int) -> NDArray[np.float64]:
        """How much of each of the unit's texts lies in frequent paragraphs, if it has a body beside them.

        It is 0 if the rest is scattered, as are the changes in one of many near copies.
        """
        rows, _ = self.within(unit)
        stored = unit.paragraphs()
        # The texts are laid in a row, each of length 1, and an empty paragraph marks the end of each.
        columns = np.concatenate([stored.columns(rows), np.arange(texts)])
        starts, stops = np.concatenate([stored.extents(rows), np.ones((2, texts))], axis=1) + columns
        order = np.lexsort([columns, starts])
        covered = np.maximum.accumulate(np.concatenate([[0], stops[order]]))
        gaps = (starts[order] - covered[:-1]).clip(0)
        rest = np.bincount(columns[order], gaps, texts)
        longest = np.zeros(texts)
        np.maximum.at(longest, columns[order], gaps)
        return np.where(longest >= _BODY * rest, 1 - rest, 0)


def _keys_between(
    unit: Unit, ignored: NDArray[np.uint8], low: np.uint64, high: np.uint64, most: int
) -> Hashes:
    """No key comes more than `most` times, so that a header of every text does not fill the memory."""
    stored = unit.paragraphs()
    part = slice(np.searchsorted(stored.keys, low), np.searchsorted(stored.keys, high, "right"))
    keys = stored.keys[part][ignored[stored.columns(part)] == 0]
    return np.concatenate([keys[:most], keys[most:][~_equal_to_earlier(keys, most)]])


def _equal_to_earlier(keys: Hashes, distance: int) -> Flags:
    """For each key from that distance on."""
    return np.asarray(keys[distance:] == keys[:-distance])
