"""The order of pieces and blocks, as pure functions of the seed."""

import hashlib
from array import array
from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np
from numpy.typing import NDArray

from lmstream.base.formats import SeedTag
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import OPEN_SEQUENTIAL_FILES

Indices = NDArray[np.int64]

_BLOCKS_PER_GROUP = 32


def seed_for(*seed_parts: object) -> int:
    """Derives a 63-bit seed from a `SeedTag` and the values that follow it."""
    return int.from_bytes(hashlib.sha256(repr(seed_parts).encode()).digest()[:8]) >> 1


def random_keys(count: int, *seed_parts: object) -> NDArray[np.uint64]:
    """Returns random integers from a hash, not a generator, so no library upgrade can reorder a run."""
    return np.frombuffer(hashlib.shake_128(repr(seed_parts).encode()).digest(8 * count), "<u8")


def shuffled(count: int, *seed_parts: object) -> Indices:
    return np.argsort(random_keys(count, *seed_parts), kind="stable")


def stratified_groups(count: int, group_size: int, *seed_parts: object) -> Indices:
    """Assigns each of `count` items to a random group. Each group gets one from every run of neighbours."""
    groups = max(1, -(-count // group_size))
    rounds = -(-count // groups)
    keys = random_keys(rounds * groups, *seed_parts).reshape(rounds, groups)
    return np.argsort(keys, axis=1, kind="stable").ravel()[:count]


def windows_of(plan: Plan, seed: int, epoch: int, pieces: range | None = None) -> list[list[int]]:
    """Returns the pieces of each of the epoch's windows, in corpus order within a window."""
    pieces = range(len(plan)) if pieces is None else pieces
    window_of = stratified_groups(len(pieces), plan.window_pieces, SeedTag.PIECES, seed, epoch)
    in_order = _sequential_order(plan.sequential_files(pieces), seed, epoch)
    if sequential := [piece - pieces.start for piece in in_order]:
        # Pieces of files that are read in order swap windows among themselves, to come in reading order.
        window_of[sequential] = np.sort(window_of[sequential])
    by_window = pieces.start + np.argsort(window_of, kind="stable")
    return [window.tolist() for window in np.split(by_window, np.cumsum(np.bincount(window_of))[:-1])]


class EpochOrder:
    """The windows of one epoch. In a following run, new pieces join those that are still to come."""

    def __init__(self, plan: Plan, seed: int, epoch: int, pieces: range) -> None:
        self._plan, self._seed, self._epoch = plan, seed, epoch
        self.first_new_piece = pieces.stop
        self._stop = pieces.stop  # of the pieces that have joined
        self._size = (pieces.stop, plan.size_of(pieces))  # of the pieces before a number
        self._is_sequential = bytearray()  # by piece, for those that a join has looked at
        self._before_join: tuple[int, Sequence[int]] = (-1, [])
        # Flat, as an inbox makes a window of each file.
        windows = windows_of(plan, seed, epoch, pieces)
        self._pieces = array("I", chain.from_iterable(windows))
        self._edges = array("I", accumulate(map(len, windows), initial=0))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @property
    def size(self) -> int:
        stop, size = self._size
        self._size = (self._stop, size + self._plan.size_of(range(stop, self._stop)))
        return self._size[1]

    def window(self, index: int) -> list[int]:
        """Its pieces, in corpus order. There are none past the last window."""
        return list(self.pieces_in(index, index + 1))

    def pieces_in(self, first: int, after: int | None = None) -> Sequence[int]:
        """The pieces of the windows from `first` on, and before `after`."""
        end = len(self)
        return self._pieces[
            self._edges[min(first, end)] : self._edges[end if after is None else min(after, end)]
        ]

    def join(self, window: int, pieces: range) -> None:
        """Spreads `pieces` evenly over the windows from `window` on, in place of an earlier join there."""
        del self._edges[window + 1 :]
        start = self._edges[-1]
        if self._before_join[0] != window:
            self._before_join = (window, self._pieces[start:])
        del self._pieces[start:]
        old = self._before_join[1]
        if len(old) + len(pieces) <= self._plan.window_pieces:
            self._pieces.fromlist(sorted([*old, *pieces]))
            self._edges.append(len(self._pieces))
        else:
            self._add_windows(self._spread(old, pieces))
        self._stop = pieces.stop

    def _add_windows(self, pieces: Indices) -> None:
        """Divides them evenly. There is no loop over windows, as a start repeats every join of the epoch."""
        count = -(-len(pieces) // self._plan.window_pieces)
        size, longer = divmod(len(pieces), count)
        first, others = np.split(pieces, [longer * (size + 1)])
        for part, width in [(first, size + 1), (others, size)]:
            start = len(self._pieces)
            self._pieces.frombytes(np.sort(part.astype(np.uintc).reshape(-1, width)).tobytes())
            self._edges.extend(range(start + width, len(self._pieces) + 1, width))

    def _spread(self, old: Sequence[int], pieces: range) -> Indices:
        plan = self._plan
        looked_at = len(self._is_sequential)
        self._is_sequential += bytes(pieces.stop - looked_at)
        for file in plan.sequential_files(range(looked_at, pieces.stop)):
            self._is_sequential[file.start : file.stop] = b"\1" * len(file)
        new = list(chain.from_iterable(windows_of(plan, self._seed, self._epoch, pieces)))
        along = np.concatenate([(np.arange(len(each)) + 0.5) / max(1, len(each)) for each in (old, new)])
        in_turn = np.concatenate([np.asarray(each, np.int64) for each in (old, new)])
        merged = in_turn[np.argsort(along, kind="stable")]
        # New files that are read in order come after the old ones, so that no more of them are open at once.
        is_sequential = np.frombuffer(bytes(self._is_sequential), bool)
        merged[is_sequential[merged]] = in_turn[is_sequential[in_turn]]
        return merged


def block_order(count: int, seed: int, epoch: int, window: int) -> Indices:
    """Shuffles a window's blocks so that every few dozen in a row come from all over the window."""
    group_of = stratified_groups(count, _BLOCKS_PER_GROUP, SeedTag.BLOCKS, seed, epoch, window)
    return np.lexsort((random_keys(count, SeedTag.BLOCK_GROUPS, seed, epoch, window), group_of))


def _sequential_order(files: Sequence[range], seed: int, epoch: int) -> list[int]:
    """Orders the pieces of sequential files in lanes. Each reads one file at a time; all end together."""
    timed = []
    for lane in range(OPEN_SEQUENTIAL_FILES):
        first, after = (len(files) * edge // OPEN_SEQUENTIAL_FILES for edge in (lane, lane + 1))
        file_order = first + shuffled(after - first, SeedTag.LANE, seed, epoch, lane)
        pieces = [piece for file in file_order for piece in files[file]]
        timed += [((index + 0.5) / len(pieces), piece) for index, piece in enumerate(pieces)]
    return [piece for _, piece in sorted(timed)]
