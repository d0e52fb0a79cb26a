"""Finds the highest rate at which the real run keeps to `--forget`, from trials of two lengths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lmstream.training.tuning.trial import RATE, Candidate, Entry, Trial, rounded_rate

# How many trials each candidate gets of a length, and the share of the remaining budget for each of them.
_SHORT, _LONG = (3, 0.06), (2, 0.3)
_LEAST_TRIALS = 8  # that the budget must allow for each candidate, with those for its loss
_LENGTH_RATIO = 4  # at least, between the real run and a short trial
# A rate forgets as much as one that is so much lower in a longer run: by the ratio of the lengths, to a
# power. That is 1 where all steps pull one way, and less as their noise cancels (see docs/benchmarks.md).
_LEAST_POWER, _MOST_POWER = 0.8, 1.0
_CLOSE_ENOUGH = 0.1  # of the limit
_MOST_CHANGE = 10  # of the rate, from one trial to the next


class Ceiling(NamedTuple):
    """The highest rate for one combination of the other settings."""

    others: Candidate
    rate: float
    is_reached: bool  # if no trial came near the limit, a higher rate may keep to it too
    failure: str | None  # of every trial


@dataclass
class RiseCurve:
    """How the loss on `eval.retain` rises, for one candidate at one length: about with the rate's square."""

    limit: float
    first_rate: float
    rises: dict[float, float] = field(default_factory=dict)  # by rate; infinite for a trial that failed
    failure: str | None = None  # the last

    @property
    def highest_rate(self) -> float:
        """Where the curve crosses the limit. Beyond the trials, it errs low."""
        high = min((rate for rate, rise in self.rises.items() if rise > self.limit), default=math.inf)
        low = max((rate for rate in self.rises if rate < high), default=0.0)
        if high == math.inf:
            return low
        if not low:
            return high * self.limit / self.rises[high]
        below, limit, above = (math.sqrt(max(0, x)) for x in (self.rises[low], self.limit, self.rises[high]))
        return low + (high - low) * (limit - below) / (above - below)

    @property
    def is_located(self) -> bool:
        """Whether trials lie close to the limit, or on both sides of it."""
        rises = [each - self.limit for each in self.rises.values() if each < math.inf]
        return bool(rises) and max(min(rises), -max(rises)) <= _CLOSE_ENOUGH * self.limit

    def next_rate(self) -> float | None:
        """None once a trial has come close to the limit."""
        if not self.rises:
            return self.first_rate
        if any(abs(rise - self.limit) <= _CLOSE_ENOUGH * self.limit for rise in self.rises.values()):
            return None
        over = [rate for rate, rise in self.rises.items() if rise > self.limit]
        if over and (under := [rate for rate in self.rises if rate < min(over)]):
            has_failed = self.rises[min(over)] == math.inf
            return math.sqrt(max(under) * min(over)) if has_failed else self.highest_rate
        rate = min(over, default=max(self.rises))
        factor = math.sqrt(self.limit / self.rises[rate]) if self.rises[rate] > 0 else math.inf
        return rate * min(_MOST_CHANGE, max(1 / _MOST_CHANGE, factor))


@dataclass(frozen=True)
class CeilingSearch:
    """Runs the trials for all `candidates` side by side. Those have every setting but the rate."""

    candidates: Sequence[Candidate]
    limit: float
    real_steps: Sequence[float]  # of each candidate's run
    step_unit: int
    affordable: Callable[[int, float], int]  # the steps of so many trials, on a share of the budget
    run: Callable[[Sequence[Trial]], list[Entry]]

    def ceilings(self, usual_rate: float) -> list[Ceiling]:
        """Returns none if the budget is too small."""
        count, unit, real = len(self.candidates), self.step_unit, min(self.real_steps)
        if not self.affordable(count, 1 / _LEAST_TRIALS):
            return []
        short = max(unit, min(self.affordable(count, _SHORT[1]), int(real / _LENGTH_RATIO / unit) * unit))
        # Halfway, by ratio, to the rate that would forget as much as the usual one does in the real run.
        early = self._curves(short, _SHORT[0], [usual_rate * (real / short) ** (_LEAST_POWER / 2)] * count)
        if (long := self.affordable(count, _LONG[1])) < short:  # a duration's pace is known only now
            return []
        late = self._curves(long, _LONG[0], [x.highest_rate * (short / long) ** _LEAST_POWER for x in early])
        found = []
        for others, steps, before, after in zip(self.candidates, self.real_steps, early, late, strict=True):
            power, rate = _MOST_POWER, after.highest_rate
            if rate and long > short and before.is_located:
                power = min(power, max(_LEAST_POWER, math.log(before.highest_rate / rate, long / short)))
            is_reached = after.is_located or max(after.rises.values(), default=0) > self.limit
            failure = None if rate else after.failure or before.failure
            found.append(Ceiling(others, rounded_rate(rate * (long / steps) ** power), is_reached, failure))
        return found

    def _curves(self, steps: int, trials: int, first_rates: Sequence[float]) -> list[RiseCurve]:
        curves = [RiseCurve(self.limit, each) for each in first_rates]
        for _ in range(trials):
            asked = [
                (curve, Trial({**candidate, RATE: rounded_rate(rate)}, steps, for_forgetting=True))
                for candidate, curve in zip(self.candidates, curves, strict=True)
                if (rate := curve.next_rate())
            ]
            for (curve, _), (trial, result) in zip(asked, self.run([x for _, x in asked]), strict=True):
                curve.rises[trial.candidate[RATE]] = math.inf if result.rise is None else result.rise
                curve.failure = result.failure or curve.failure
        return curves
