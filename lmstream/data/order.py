"""The order of pieces and blocks, as pure functions of the seed."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import OPEN_SEQUENTIAL_FILES
from lmstream.formats import SeedTag

Indices = NDArray[np.int64]

_BLOCKS_A_HAND = 32


def seed_for(*place: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8]) >> 1


def random_keys(count: int, *place: object) -> NDArray[np.uint64]:
    """From a hash, not a generator: no library upgrade may reorder a run that is under way."""
    return np.frombuffer(hashlib.shake_128(repr(place).encode()).digest(8 * count), "<u8")


def shuffled(count: int, *place: object) -> Indices:
    return np.argsort(random_keys(count, *place), kind="stable")


def deal(count: int, hand_size: int, *place: object) -> Indices:
    """The hand that each of `count` items goes to. Each hand gets one from every run of neighbours."""
    hands = max(1, -(-count // hand_size))
    rounds = -(-count // hands)
    keys = random_keys(rounds * hands, *place).reshape(rounds, hands)
    return np.argsort(keys, axis=1, kind="stable").ravel()[:count]


def windows_of(plan: Plan, seed: int, epoch: int) -> list[list[int]]:
    """The pieces of each of the epoch's windows, in corpus order."""
    window_of = deal(len(plan), plan.window_pieces, SeedTag.PIECES, seed, epoch)
    if sequential := _sequential_order(plan.sequential_files(), seed, epoch):
        # These pieces keep their windows between them, but must come in the order they can be read in.
        window_of[sequential] = np.sort(window_of[sequential])
    by_window = np.argsort(window_of, kind="stable")
    return [window.tolist() for window in np.split(by_window, np.cumsum(np.bincount(window_of))[:-1])]


def block_order(count: int, seed: int, epoch: int, window: int) -> Indices:
    """A shuffle of a window's blocks in which every few dozen draw from all over the window."""
    hand_of = deal(count, _BLOCKS_A_HAND, SeedTag.BLOCKS, seed, epoch, window)
    return np.lexsort((random_keys(count, SeedTag.HANDS, seed, epoch, window), hand_of))


def _sequential_order(files: Sequence[range], seed: int, epoch: int) -> list[int]:
    """Files go into lanes. A lane reads one file at a time, and all lanes end together."""
    timed = []
    for lane in range(OPEN_SEQUENTIAL_FILES):
        first, after = (len(files) * edge // OPEN_SEQUENTIAL_FILES for edge in (lane, lane + 1))
        pieces = [
            piece
            for at in shuffled(after - first, SeedTag.LANE, seed, epoch, lane)
            for piece in files[first + at]
        ]
        timed += [((place + 0.5) / len(pieces), piece) for place, piece in enumerate(pieces)]
    return [piece for _, piece in sorted(timed)]
