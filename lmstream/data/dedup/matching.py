"""The second half of `dedup`: sorts the units' hashes to find copies. A group's first text is kept."""

import os
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup.hashing import CONTENT, FIRST_BAND, ID, IN_EVAL, SIZE, Unit
from lmstream.data.dedup.signatures import BANDS, Hashes, are_similar
from lmstream.data.texts.records import Text

Numbers = NDArray[np.int64]  # of texts, in the order of the corpus

KEPT, EXACT, NEAR, OVERLAPS = 0, *b"env"  # the letters of the list
KEYS_AT_ONCE = 6_000_000  # a larger corpus is sorted in several passes, each over a range of keys
_AT_ONCE = 100_000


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
    """For each text: why it is dropped, and the earlier text that it is a copy of. Both are in files."""

    def __init__(
        self,
        units: Sequence[Unit],
        folder: Path,
        on_progress: ProgressCallback,
        keys_at_once: int = KEYS_AT_ONCE,
    ) -> None:
        self._units, self._folder, self._on_progress, self._keys_at_once = (
            units,
            folder,
            on_progress,
            keys_at_once,
        )
        self._starts = [0, *accumulate(len(unit.row(ID)) for unit in units)]
        self.texts = self._starts[-1]
        self._reasons, self._originals = self._array(np.uint8), self._array(np.int64)
        for copies, originals in self._equal_keys(CONTENT, 0):
            self._reasons[copies], self._originals[copies] = EXACT, originals
        if units[0].near:
            self._find_near_copies()
        for unit, start in zip(units, self._starts, strict=False):
            self._reasons[start + np.flatnonzero(unit.row(IN_EVAL))] = OVERLAPS

    def totals(self, reason: int) -> tuple[int, int]:
        """The number and the bytes of the texts that are dropped for a reason."""
        sizes = (unit.row(SIZE)[self._reasons[numbers] == reason] for unit, numbers in self._by_unit())
        number, size = np.sum([(len(each), int(each.sum())) for each in sizes], axis=0)
        return int(number), int(size)

    def dropped(self) -> Iterator[tuple[Hashes, NDArray[np.uint8]]]:
        """Yields the ids of the dropped texts in ascending order, with their reasons."""
        for ids, numbers in self._sorted(ID, lambda reasons: reasons != KEPT):
            for first in range(0, len(ids), _AT_ONCE):
                yield ids[first : first + _AT_ONCE], self._reasons[numbers[first : first + _AT_ONCE]]

    def largest_groups(self, most: int) -> list[tuple[int, Text]]:
        """The texts with the most copies, each with the number of those."""
        copies = self._array(np.int64)
        for _, numbers in self._by_unit():
            kept = self._originals[numbers][self._is_copy(self._reasons[numbers])]
            while (is_copy := self._is_copy(self._reasons[kept])).any():  # a copy of a copy
                kept[is_copy] = self._originals[kept[is_copy]]
            np.add.at(copies, kept, 1)
        leaders = [
            numbers.start + int(each)
            for _, numbers in self._by_unit()
            for each in np.argsort(-copies[numbers], kind="stable")[:most]
        ]
        largest = sorted(leaders, key=lambda number: -copies[number])[:most]
        return [(int(copies[number]), self._text(number)) for number in largest if copies[number]]

    def overlapping(self, most: int) -> list[Text]:
        found = (
            numbers.start + int(each)
            for _, numbers in self._by_unit()
            for each in np.flatnonzero(self._reasons[numbers] == OVERLAPS)
        )
        return [self._text(number) for number, _ in zip(found, range(most), strict=False)]

    def _find_near_copies(self) -> None:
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
                    is_new = self._reasons[copies] == KEPT
                    copies, originals = copies[is_new], originals[is_new]
                    similar = are_similar(signatures(copies), signatures(originals))
                    self._reasons[copies[similar]], self._originals[copies[similar]] = (
                        NEAR,
                        originals[similar],
                    )

    def _equal_keys(self, row: int, progress: float) -> Iterator[tuple[Numbers, Numbers]]:
        """Yields the texts whose key an earlier text has too, each with the first text that has it."""
        for keys, numbers in self._sorted(row, lambda reasons: reasons != EXACT):
            self._on_progress("finding copies", progress)
            copies, originals = later_with_equal_keys(keys, numbers)
            for first in range(0, len(copies), _AT_ONCE):
                yield copies[first : first + _AT_ONCE], originals[first : first + _AT_ONCE]

    def _sorted(
        self, row: int, wanted: Callable[[NDArray[np.uint8]], NDArray[np.bool_]]
    ) -> Iterator[tuple[Hashes, Numbers]]:
        """Yields a row's keys in ascending order, with their texts. A key of 0 stands for none."""
        passes = -(-self.texts // self._keys_at_once)
        for part in range(passes):
            low, high = (
                np.uint64(max(1, (1 << 64) * part // passes)),
                np.uint64((1 << 64) * (part + 1) // passes - 1),
            )
            keys, numbers = [], []
            for unit, own in self._by_unit():
                values = unit.row(row)
                chosen = np.flatnonzero((values >= low) & (values <= high) & wanted(self._reasons[own]))
                keys.append(values[chosen])
                numbers.append(own.start + chosen)
            order = np.argsort(joined := np.concatenate(keys))
            del keys
            yield joined[order], np.concatenate(numbers)[order]

    def _by_unit(self) -> Iterator[tuple[Unit, slice]]:
        return zip(self._units, map(slice, self._starts, self._starts[1:]), strict=True)

    def _text(self, number: int) -> Text:
        unit = bisect_right(self._starts, number) - 1
        return self._units[unit].text_at(number - self._starts[unit], self._on_progress)

    def _array(self, dtype: type) -> NDArray[Any]:
        with tempfile.TemporaryFile(dir=self._folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=max(1, self.texts)))

    @staticmethod
    def _is_copy(reasons: NDArray[np.uint8]) -> NDArray[np.bool_]:
        return np.asarray((reasons == EXACT) | (reasons == NEAR))
