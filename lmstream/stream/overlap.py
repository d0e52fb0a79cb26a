"""Finds the blocks that overlap held-out ones, after a new plan has moved every block's edges."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lmstream.stream.shard import Arrays, Shard

_ANCHOR_TOKENS = 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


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
        self._held = {record for records in _records(held_out) for record in records}

    def __call__(self, piece: int, shard: Shard) -> list[int]:
        return [
            row for row, records in enumerate(_records(shard.arrays)) if not self._held.isdisjoint(records)
        ]


def _records(arrays: Arrays) -> Iterator[list[bytes]]:
    for row, (tokens, length) in enumerate(zip(arrays["tokens"], arrays["lengths"], strict=True)):
        edges = np.flatnonzero(arrays["begins"][row])[1:].tolist() if "begins" in arrays else []
        yield [record.tobytes() for record in np.split(tokens[:length], edges)]
