"""Finds the highest rate at which the real run keeps to `--forget`, from trials of two lengths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lmstream.training.tuning.trial import RATE, Candidate, Entry, Trial, rounded_rate

SHORT_TRIALS, LONG_TRIALS, LENGTH_RATIO = 3, 2, 4
# A rate forgets as much as one that is so much lower in a longer run: by the ratio of the lengths, to a
# power. That is 1 where all steps pull one way, and less as their noise cancels (see docs/benchmarks.md).
_LEAST_POWER, _MOST_POWER = 0.8, 1.0
_CLOSE_ENOUGH = 0.1  # of the limit
_MOST_FALL, _MOST_GROWTH = 8, 4  # of the rate, from one trial to the next


@dataclass
class RiseCurve:
    """How the loss on `eval.retain` rises with the rate, for one candidate at one length."""

    limit: float
    first_rate: float
    rises: dict[float, float] = field(default_factory=dict)  # by rate; infinite for a trial that failed

    @property
    def highest_rate(self) -> float:
        """Where the line between the nearest trials crosses the limit. The curve bends up, so it errs low."""
        high = min((rate for rate, rise in self.rises.items() if rise > self.limit), default=math.inf)
        low = max((rate for rate in self.rises if rate < high), default=0.0)
        if high == math.inf:
            return low
        below = self.rises.get(low, 0.0)
        return low + (high - low) * (self.limit - below) / (self.rises[high] - below)

    def next_rate(self) -> float | None:
        """None once a trial has come close to the limit."""
        if not self.rises:
            return self.first_rate
        if any(abs(rise - self.limit) <= _CLOSE_ENOUGH * self.limit for rise in self.rises.values()):
            return None
        over = [rate for rate, rise in self.rises.items() if rise > self.limit]
        if over and (under := [rate for rate in self.rises if rate < min(over)]):
            return math.sqrt(max(under) * min(over))
        rate = min(over, default=max(self.rises))
        # The rise goes about with the square of the rate.
        factor = math.sqrt(self.limit / self.rises[rate]) if self.rises[rate] > 0 else math.inf
        return rate * min(_MOST_GROWTH, max(1 / _MOST_FALL, factor))


def highest_rates(
    candidates: Sequence[Candidate],
    limit: float,
    first_rate: float,
    lengths: tuple[int, int, int],
    run: Callable[[Sequence[Trial]], list[Entry]],
) -> list[float]:
    """One for each of `candidates`, which have no rate. `lengths` are the short, the long and the real."""
    short, long, real = lengths

    def measure(steps: int, trials: int, first_rates: Sequence[float]) -> list[float]:
        curves = [RiseCurve(limit, each) for each in first_rates]
        for _ in range(trials):
            asked = [
                (curve, Trial({**candidate, RATE: rounded_rate(rate)}, steps, for_forgetting=True))
                for candidate, curve in zip(candidates, curves, strict=True)
                if (rate := curve.next_rate())
            ]
            for (curve, _), (trial, result) in zip(asked, run([each for _, each in asked]), strict=True):
                curve.rises[trial.candidate[RATE]] = math.inf if result.rise is None else result.rise
        return [each.highest_rate for each in curves]

    early = measure(short, SHORT_TRIALS, [first_rate] * len(candidates))
    late = measure(long, LONG_TRIALS, [each * (short / long) ** _LEAST_POWER for each in early])
    rates = []
    for before, after in zip(early, late, strict=True):
        power = math.log(before / after, long / short) if after and long > short else _MOST_POWER
        rates.append(after * (long / real) ** min(_MOST_POWER, max(_LEAST_POWER, power)))
    return list(map(rounded_rate, rates))
