"""What `tune` may spend, and how long that lets its trials be."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from lmstream.training.tuning.trial import Entry, RealRun

_RESERVE = 0.1  # of a duration, for trials that take longer than those before them


class Budget(ABC):
    """Keeps account of trials. It reads only their stored results, so a restart comes to the same sums."""

    @abstractmethod
    def steps_for(self, trials: int, share: float = 1.0) -> int:
        """How long each of so many trials may be, on this share of what is left."""

    @abstractmethod
    def spend(self, entries: Sequence[Entry]) -> None:
        """Takes in trials that were started together."""


@dataclass
class StepBudget(Budget):
    """A share of the real run's steps. Neither the clock nor the number of devices has a say."""

    left: int

    def steps_for(self, trials: int, share: float = 1.0) -> int:
        return int(self.left * share / trials)

    def spend(self, entries: Sequence[Entry]) -> None:
        self.left -= sum(trial.steps for trial, _ in entries)


@dataclass
class TimeBudget(Budget):
    """A duration. The dry run gives the first pace, and finished trials then correct it."""

    left: float  # seconds
    devices: int
    real: RealRun
    _timed: list[Entry] = field(default_factory=list)

    def steps_for(self, trials: int, share: float = 1.0) -> int:
        step, start = self.real.step_seconds, self.real.start_seconds
        if timed := self._timed:
            step = sum(result.training_seconds for _, result in timed) / sum(each.steps for each, _ in timed)
            start = statistics.median(result.seconds - result.training_seconds for _, result in timed)
        seconds = self.left * (1 - _RESERVE) * share / math.ceil(trials / self.devices)
        return max(0, int((seconds - start) / step))

    def spend(self, entries: Sequence[Entry]) -> None:
        busy = [0.0] * self.devices
        for _, result in entries:
            busy[busy.index(min(busy))] += result.seconds
        self.left -= max(busy)
        self._timed += [each for each in entries if not each.result.failure]
