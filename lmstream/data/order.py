"""The order of pieces and blocks, as pure functions of the seed."""

import hashlib
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import OPEN_SEQUENTIAL_FILES
from lmstream.formats import SeedTag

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
        self.windows, self.size = windows_of(plan, seed, epoch, pieces), plan.size_of(pieces)
        self.first_new_piece = pieces.stop
        self._sequential = {piece for file in plan.sequential_files(pieces) for piece in file}
        self._before_join: tuple[int, list[list[int]]] = (-1, [])

    def join(self, window: int, pieces: range) -> None:
        """Spreads `pieces` evenly over the windows from `window` on, in place of an earlier join there."""
        plan = self._plan
        if self._before_join[0] != window:
            self._before_join = (window, self.windows[window:])
        self._sequential.update(*plan.sequential_files(pieces))
        old, new = (
            np.fromiter(chain.from_iterable(windows), np.int64)
            for windows in (self._before_join[1], windows_of(plan, self._seed, self._epoch, pieces))
        )
        along = np.concatenate([(np.arange(len(each)) + 0.5) / max(1, len(each)) for each in (old, new)])
        in_turn = np.concatenate([old, new])
        merged = in_turn[np.argsort(along, kind="stable")]
        # New files that are read in order come after the old ones, so that no more of them are open at once.
        sequential = [piece for piece in in_turn.tolist() if piece in self._sequential]
        merged[np.isin(merged, sequential)] = sequential
        parts = np.array_split(merged, -(-len(merged) // plan.window_pieces))
        self.windows[window:] = [sorted(part.tolist()) for part in parts]
        self.size = plan.size_of(range(pieces.stop))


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
