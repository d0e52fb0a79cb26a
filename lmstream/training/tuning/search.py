"""Decides which trials to run: rounds of ever fewer candidates, on ever more steps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from lmstream.training.tuning.budget import Budget
from lmstream.training.tuning.forgetting import Ceiling, CeilingSearch
from lmstream.training.tuning.trial import RATE, Candidate, Entry, Result, Trial, distinct, rounded_rate

_KEPT_SHARE, _FINALISTS = 1 / 3, 2
_COARSE, _FINE = 4.0, 2.0  # between neighbouring rates: in the first round, and later
_RATE_LIMITS = (1e-9, 1.0)
_SPARE_TRIALS = 1  # that a round is planned with, for when the range of rates must grow
_FIRST_SHARE = 0.3  # of the budget; the later rounds share the rest alike
_LEAST_STEPS = 4  # of a round that is not the last


class OutOfTimeError(Exception):
    """The duration has passed, and trials are unfinished."""


@dataclass
class Search:
    """Tries every combination of the values in `axes`. An empty list of rates means that they are searched.

    It is a function of the trials' results. After a kill it starts over, and `run` returns the stored ones.
    """

    axes: Mapping[str, Sequence[Any]]
    first_rate: float
    lowest_rate: float  # train.min_lr
    most_steps: int
    step_unit: int  # a trial has a multiple of this, so that every batch size gets the same tokens
    most_rise: float | None
    budget: Budget
    run: Callable[[Sequence[Trial]], list[Result]]
    stretch: Callable[[Candidate], float] = lambda _: 1  # how many times `most_steps` its real run has
    rounds: list[list[Entry]] = field(default_factory=list)  # each with its best first
    trials: list[Trial] = field(default_factory=list)  # all that have finished
    ceilings: list[Ceiling] = field(default_factory=list)  # under `most_rise`

    @property
    def searches_rate(self) -> bool:
        return RATE in self.axes and not self.axes[RATE]

    @property
    def first_candidates(self) -> list[Candidate]:
        axes = dict(self.axes)
        if self.searches_rate:
            rate = max(self.lowest_rate, self.first_rate)
            axes[RATE] = [rate, *self._neighbours(rate, _COARSE)]
        return self._allowed(dict(zip(axes, values, strict=True)) for values in product(*axes.values()))

    def search(self) -> None:
        """Fills `rounds`, which stays empty if the budget or the limit on forgetting does not allow one."""
        with suppress(OutOfTimeError):
            if self.most_rise is not None and not self._find_ceilings(self.most_rise):
                return
            candidates, spacing = self.first_candidates, _COARSE
            for rounds_left in range(self._planned_rounds(), 0, -1):
                steps = self._steps(len(candidates), rounds_left) if candidates else 0
                if steps < (self.rounds[-1][0].trial.steps if self.rounds else 1):
                    return
                self._play(candidates, steps, spacing)
                candidates, spacing = self._survivors(), _FINE

    @property
    def choice(self) -> Candidate:
        """The best candidate. A searched rate is the vertex of a parabola through the three around it."""
        best = self.rounds[-1][0].trial.candidate
        if not self.searches_rate:
            return best
        losses = self._losses_of_best_by_rate()
        index = (rates := sorted(losses)).index(best[RATE])
        nearest = rates[max(0, index - 1) : index + 2]
        if len(nearest) < 3 or not losses[best[RATE]] < max(map(losses.__getitem__, nearest)) < math.inf:
            return best
        curve, slope, _ = np.polyfit(np.log(nearest), [losses[each] for each in nearest], 2)
        return {**best, RATE: rounded_rate(math.exp(-slope / (2 * curve)))}

    def untried_neighbours(self, spacing: float = _FINE) -> list[Candidate]:
        """The best candidate at the next rates, on each side where the last round has tried none."""
        best = self.rounds[-1][0]
        if RATE not in self.axes:
            return []
        rate, tried = best.trial.candidate[RATE], self._losses_of_best_by_rate()
        nearby = self._allowed(
            {**best.trial.candidate, RATE: each} for each in self._neighbours(rate, spacing)
        )
        lower = [each for each in nearby if each[RATE] < rate == min(tried)]
        # A higher rate does not mend a divergence.
        return lower + [
            each for each in nearby if each[RATE] > rate == max(tried) and not best.result.failure
        ]

    def _losses_of_best_by_rate(self) -> dict[float, float]:
        """Of the last round's trials that differ from its best in the rate alone."""
        others = _without_rate(self.rounds[-1][0].trial.candidate)
        alike = (each for each in self.rounds[-1] if _without_rate(each.trial.candidate) == others)
        return {trial.candidate[RATE]: result.loss for trial, result in alike}

    def _find_ceilings(self, most_rise: float) -> bool:
        """Returns False if the budget is too small."""
        others = distinct(map(_without_rate, self.first_candidates))
        lengths = [self.most_steps * self.stretch(each) for each in others]
        search = CeilingSearch(others, most_rise, lengths, self.step_unit, self._affordable, self._tried)
        self.ceilings = search.ceilings(self.first_rate)
        return bool(self.ceilings)

    def _allowed(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Lowers each rate to its ceiling, and leaves out those that it takes below the lowest."""
        if not self.ceilings:
            return list(candidates)
        lowered = (
            {**each, RATE: min(each[RATE], ceiling.rate)}
            for each in candidates
            for ceiling in self.ceilings
            if ceiling.others == _without_rate(each)
        )
        return distinct(each for each in lowered if each[RATE] >= max(self.lowest_rate, _RATE_LIMITS[0]))

    def _planned_rounds(self) -> int:
        rounds, left = 1, math.prod(len(values) for key, values in self.axes.items() if key != RATE)
        while left > _FINALISTS:
            rounds, left = rounds + 1, _kept(left)
        return max(rounds, 2 if RATE in self.axes else 1)

    def _steps(self, candidates: int, rounds_left: int) -> int:
        """A budget that is too small to divide goes to one round."""
        trials = candidates + _SPARE_TRIALS * (RATE in self.axes)
        share = _FIRST_SHARE if rounds_left > 1 and not self.rounds else 1 / rounds_left
        steps = self._affordable(trials, share)
        return steps if steps >= _LEAST_STEPS * self.step_unit else self._affordable(trials, 1)

    def _affordable(self, trials: int, share: float) -> int:
        return min(self.budget.steps_for(trials, share), self.most_steps) // self.step_unit * self.step_unit

    def _play(self, candidates: Sequence[Candidate], steps: int, spacing: float) -> None:
        """Runs a round. While the best rate is at an edge, and the budget lasts, it tries the next one."""
        self.rounds.append(_ranked(self._tried([Trial(each, steps) for each in candidates])))
        while (more := self.untried_neighbours(spacing)) and self.budget.steps_for(1) >= steps:
            self.rounds[-1] = _ranked([*self.rounds[-1], *self._tried([Trial(more[0], steps)])])

    def _tried(self, trials: Sequence[Trial]) -> list[Entry]:
        """Once trials are as long as the run, a round repeats some, and those cost nothing."""
        entries = list(map(Entry, trials, self.run(trials)))
        new = [each for each in entries if each.trial not in self.trials]
        self.budget.spend(new)
        self.trials += [each.trial for each in new]
        return entries

    def _survivors(self) -> list[Candidate]:
        """The best combinations of the other settings, each at its best rate and at its neighbours."""
        leaders: list[Candidate] = []
        for trial, _ in self.rounds[-1]:
            if _without_rate(trial.candidate) not in map(_without_rate, leaders):
                leaders.append(trial.candidate)
        leaders = leaders[: _kept(len(leaders))]
        if RATE not in self.axes:
            return leaders
        return self._allowed(
            {**leader, RATE: rate}
            for leader in leaders
            for rate in (leader[RATE], *self._neighbours(leader[RATE], _FINE))
        )

    def _neighbours(self, rate: float, spacing: float) -> list[float]:
        """The next rates that the user has listed. Beyond those, they are `spacing` times apart."""
        listed, (least, most) = self.axes[RATE], _RATE_LIMITS
        lower = max((each for each in listed if each < rate), default=rate / spacing)
        higher = min((each for each in listed if each > rate), default=rate * spacing)
        return [each for each in (lower, higher) if max(least, self.lowest_rate) <= each <= most]


def _ranked(entries: Sequence[Entry]) -> list[Entry]:
    """By loss. Of those that have failed, the lowest rate is the nearest to success."""
    return sorted(entries, key=lambda x: (x.result.loss, x.trial.candidate.get(RATE, 0)))


def _kept(candidates: int) -> int:
    return max(_FINALISTS, math.ceil(candidates * _KEPT_SHARE))


def _without_rate(candidate: Candidate) -> Candidate:
    return {key: value for key, value in candidate.items() if key != RATE}
