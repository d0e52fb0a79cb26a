"""The second half of `dedup`: sorts the units' hashes to find copies. One text of each group is kept."""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup.frequent import FrequentParagraphs, key_ranges
from lmstream.data.dedup.hashing import CONTENT, FIRST_BAND, ID, IN_EVAL, SIZE, Unit
from lmstream.data.dedup.preference import PRIORITY_BITS, Preference
from lmstream.data.dedup.signatures import BANDS, Hashes, are_similar
from lmstream.data.texts.records import Text

Numbers = NDArray[np.int64]  # of texts, in the order of the corpus

KEPT, EXACT, NEAR, OVERLAPS = range(4)
KEYS_AT_ONCE = 6_000_000  # a larger corpus is sorted in several passes, each over a range of keys
_AT_ONCE = 100_000
_NUMBER_BITS = 63 - PRIORITY_BITS
_LAST_NUMBER = (1 << _NUMBER_BITS) - 1


def later_with_equal_keys(keys: Hashes, numbers: Numbers) -> tuple[Numbers, Numbers]:
    """Given sorted keys, returns each number that is not the lowest with its key, and that lowest one."""
    repeated = np.flatnonzero(keys[1:] == keys[:-1])
    if not len(shared := np.union1d(repeated, repeated + 1)):
        return shared, shared
    keys, numbers = keys[shared], numbers[shared]
    firsts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    lowest = np.repeat(np.minimum.reduceat(numbers, firsts), np.diff(firsts, append=len(keys)))
    return numbers[numbers != lowest], lowest[numbers != lowest]


class Matches:
    """For each text: why it is dropped, and the better text that it is a copy of. Both are in files."""

    def __init__(
        self,
        units: Sequence[Unit],
        folder: Path,
        preference: Preference,
        on_progress: ProgressCallback,
        keys_at_once: int = KEYS_AT_ONCE,
    ) -> None:
        self._units = units
        self._folder = folder
        self._on_progress = on_progress
        self._keys_at_once = keys_at_once
        self._starts = [0, *accumulate(len(unit.row(ID)) for unit in units)]
        self.texts = self._starts[-1]
        self._flip = _LAST_NUMBER * preference.prefers_later
        self._priorities = self._array(np.uint32) if preference.has_priorities else None
        if self._priorities is not None:
            for unit, own in self.by_unit():
                self._priorities[own] = preference.priorities(unit)
        self.reasons, self._originals = self._array(np.uint8), self._array(np.int64)
        for copies, originals in self._equal_keys(CONTENT, 0):
            self.reasons[copies], self._originals[copies] = EXACT, originals
        flagged = [(unit, self.reasons[own]) for unit, own in self.by_unit()]
        self.frequent = FrequentParagraphs(flagged, keys_at_once, on_progress)
        if units[0].near:
            self._find_near_copies()
        for unit, start in zip(units, self._starts, strict=False):
            self.reasons[start + np.flatnonzero(unit.row(IN_EVAL))] = OVERLAPS

    def totals(self, reason: int) -> tuple[int, int]:
        """The number and the bytes of the texts that are dropped for a reason."""
        sizes = (unit.row(SIZE)[self.reasons[numbers] == reason] for unit, numbers in self.by_unit())
        number, size = np.sum([(len(each), int(each.sum())) for each in sizes], axis=0)
        return int(number), int(size)

    def ranks(self, numbers: Numbers) -> Numbers:
        """Of several copies, that with the lowest rank is kept. No two texts have the same."""
        if self._priorities is None:
            return numbers ^ self._flip
        return (self._priorities[numbers].astype(np.int64) << _NUMBER_BITS) | (numbers ^ self._flip)

    def numbers(self, ranks: Numbers) -> Numbers:
        return (ranks & _LAST_NUMBER) ^ self._flip

    def largest_groups(self, most: int) -> list[tuple[int, Text]]:
        """The texts with the most copies, each with the number of those."""
        copies = self._array(np.int64)
        for _, numbers in self.by_unit():
            kept = self._originals[numbers][self._is_copy(self.reasons[numbers])]
            while (is_copy := self._is_copy(self.reasons[kept])).any():  # a copy of a copy
                kept[is_copy] = self._originals[kept[is_copy]]
            np.add.at(copies, kept, 1)
        leaders = [
            numbers.start + int(each)
            for _, numbers in self.by_unit()
            for each in np.argsort(-copies[numbers], kind="stable")[:most]
        ]
        largest = sorted(leaders, key=lambda number: -copies[number])[:most]
        return [(int(copies[number]), self._text(number)) for number in largest if copies[number]]

    def overlapping(self, most: int) -> list[Text]:
        found = (
            numbers.start + int(each)
            for _, numbers in self.by_unit()
            for each in np.flatnonzero(self.reasons[numbers] == OVERLAPS)
        )
        return [self._text(number) for number, _ in zip(found, range(most), strict=False)]

    def _find_near_copies(self) -> None:
        shares = self._array(np.float16)
        for unit, own in self.by_unit():
            shares[own] = self.frequent.shares(unit, own.stop - own.start)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            for unit in self._units:
                file.write(unit.row(slice(FIRST_BAND, None)).T.tobytes())
            file.flush()

            def signatures(numbers: Numbers) -> Hashes:
                # A mapping would come to hold the whole file in this process's memory.
                rows = (os.pread(file.fileno(), 8 * BANDS, 8 * BANDS * each) for each in numbers.tolist())
                return np.frombuffer(b"".join(rows), np.uint64).reshape(-1, BANDS)

            for band in range(BANDS):
                for copies, originals in self._equal_keys(FIRST_BAND + band, (band + 1) / (BANDS + 1)):
                    is_new = self.reasons[copies] == KEPT
                    copies, originals = copies[is_new], originals[is_new]
                    common = (shares[copies].astype(np.float32) + shares[originals]) / 2
                    similar = are_similar(signatures(copies), signatures(originals), common)
                    self.reasons[copies[similar]], self._originals[copies[similar]] = (
                        NEAR,
                        originals[similar],
                    )

    def _equal_keys(self, row: int, progress: float) -> Iterator[tuple[Numbers, Numbers]]:
        """Yields the texts whose key a better text has too, each with the best text that has it."""
        for keys, ranks in self._sorted(row):
            self._on_progress("finding copies", progress)
            copies, originals = map(self.numbers, later_with_equal_keys(keys, ranks))
            for first in range(0, len(copies), _AT_ONCE):
                yield copies[first : first + _AT_ONCE], originals[first : first + _AT_ONCE]

    def _sorted(self, row: int) -> Iterator[tuple[Hashes, Numbers]]:
        """Yields a row's keys in ascending order, with the ranks of their texts, except for exact copies."""
        for low, high in key_ranges(self.texts, self._keys_at_once):
            keys, ranks = [], []
            for unit, own in self.by_unit():
                values = unit.row(row)
                chosen = np.flatnonzero((values >= low) & (values <= high) & (self.reasons[own] != EXACT))
                keys.append(values[chosen])
                ranks.append(self.ranks(own.start + chosen))
            order = np.argsort(joined := np.concatenate(keys))
            del keys
            yield joined[order], np.concatenate(ranks)[order]

    def by_unit(self) -> Iterator[tuple[Unit, slice]]:
        return zip(self._units, map(slice, self._starts, self._starts[1:]), strict=True)

    def _text(self, number: int) -> Text:
        unit = bisect_right(self._starts, number) - 1
        return next(self._units[unit].texts_at(np.array([number - self._starts[unit]]), self._on_progress))

    def _array(self, dtype: type) -> NDArray[Any]:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=max(1, self.texts)))

    @staticmethod
    def _is_copy(reasons: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return np.asarray((reasons == EXACT) | (reasons == NEAR))
