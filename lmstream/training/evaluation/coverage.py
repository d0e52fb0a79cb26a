"""Plans how an evaluation set follows the reading of files that can only be read from their start.

The first window holds only the beginning of such a file. So a few blocks of later windows are held out too,
and stage by stage they take the place of as many earlier ones. The set keeps its size.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from lmstream.base.formats import SeedTag
from lmstream.data.files.plan import Plan
from lmstream.data.order import random_keys, windows_of

_GROWTH = 1.25  # of the windows read, from stage to stage; losses compare only within a stage
_WORTH_FOLLOWING = 0.05  # the least share of a corpus that the first window cannot speak for


class Stage(NamedTuple):
    """Some windows of the first epoch, and what is drawn from them."""

    last_window: int
    unread: int  # the bytes of sequential files that come after it
    draws: dict[str, int]  # the number of records, by piece


@dataclass(frozen=True)
class Coverage:
    """How much of one source its evaluation blocks are a sample of, at first and after each stage."""

    size: int
    unread: int
    stages: list[Stage] = field(default_factory=list)

    @classmethod
    def plan(cls, plan: Plan, seed: int, first: list[int], records: int) -> Self:
        """Plans for a set of so many `records`, drawn from the `first` pieces. With 0, it plans no stage."""
        if not (sequential := set(chain.from_iterable(plan.sequential_files()))):
            return cls(plan.size, 0)
        windows = windows_of(plan, seed, 0)
        done = windows.index(first) + 1
        unread = plan.size_of(list(sequential.intersection(chain.from_iterable(windows[done:]))))
        coverage = cls(plan.size, unread)
        if not records or unread < _WORTH_FOLLOWING * plan.size:
            return coverage
        while done < len(windows):
            stop = min(len(windows), math.ceil(done * _GROWTH))
            pieces = sorted(chain.from_iterable(windows[done:stop]))
            unread -= plan.size_of(list(sequential.intersection(pieces)))
            number = max(1, round(records * (stop - done) / stop))
            chosen = _by_size(plan, pieces, number, int(random_keys(1, SeedTag.EVAL_SET, seed, stop)[0]))
            coverage.stages.append(Stage(stop - 1, unread, dict(Counter(map(str, chosen)))))
            done = stop
        return coverage

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["size"], stored["unread"], [Stage(*stage) for stage in stored["stages"]])


def _by_size(plan: Plan, pieces: list[int], number: int, key: int) -> list[int]:
    """The pieces at `number` evenly spaced bytes, from a random offset."""
    ends = np.cumsum([plan.size_of([piece]) for piece in pieces])
    places = (np.arange(number) + key % 1000 / 1000) * ends[-1] / number
    return [pieces[index] for index in np.searchsorted(ends, places)]
