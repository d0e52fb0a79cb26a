"""Decides whether a run has diverged."""

import math
import statistics
from dataclasses import dataclass

from lmstream.data.loader import DataLoader, Position
from lmstream.engine.engine import Engine
from lmstream.errors import DivergenceError, UnrecoverableError
from lmstream.run.reporter import StatusReporter
from lmstream.training.loss_health import NOT_FINITE, SPIKE, ReferenceBatch, spike_margin
from lmstream.training.state import TrainState

_MOST_FORGOTTEN = 10  # margins; without a limit, the higher a broken loss, the more would be excused
_BLOCKS_AHEAD = 32


@dataclass(frozen=True)
class Diagnosis:
    symptom: str
    step: int
    well_through: int
    offending: tuple[Position, Position]  # from the last batch that looked well, whose update did the harm


class DivergedError(DivergenceError):
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis


class DivergenceDetector:
    def __init__(
        self, learner: TrainState, engine: Engine, loader: DataLoader, reporter: StatusReporter
    ) -> None:
        self._learner = learner
        self._engine = engine
        self._loader = loader
        self._reporter = reporter

    def examine(self, final: bool) -> None:
        """Raises DivergedError. At the end there is no later loss to go by, so the model is always tested."""
        learner, health = self._learner, self._learner.health
        if not (health.alarm or (final and health.well_through < learner.done.step)):
            return
        now = learner.last.loss if health.alarm and learner.last else None
        if symptom := self._confirm(now):
            if learner.settings.rollback:
                raise self._diverged(symptom)
            self._reporter.set_warning(
                "diverged",
                f"at step {learner.done.step:,} {symptom}, so the model may be broken;"
                " it is not rolled back, as train.rollback is false",
                alert="divergence",
            )
        learner.health = health.cleared(learner.done.step, now)

    def check_weights(self) -> None:
        if self._engine.weights_are_finite():
            return
        if self._learner.settings.rollback:
            raise self._diverged("some weights are not finite")
        raise UnrecoverableError(
            f"at step {self._learner.done.step:,} some weights are not finite, and train.rollback is false",
            "resume with a lower train.lr, or with train.rollback=true",
        )

    def _confirm(self, now: float | None) -> str | None:
        """The symptom, unless the model still does well on the last batch that went well."""
        health = self._learner.health
        if health.alarm not in (None, SPIKE) or health.witness is None:
            return health.symptom or NOT_FINITE
        # A broken model is as bad on old text as on new. One that has met harder text forgets only a little.
        then, margin = health.witness.loss, spike_margin(health.witness.loss)
        forgotten = min(((now or 0) - then) / 2, _MOST_FORGOTTEN * margin)
        loss = self._score(health.witness.start, health.witness.size)
        if loss <= then + max(margin, forgotten) or self._may_be_chance(loss, health.witness):
            return SPIKE if now and self._is_broken_only_in_training(then) else None
        return SPIKE if math.isfinite(loss) else NOT_FINITE

    def _may_be_chance(self, loss: float, witness: ReferenceBatch) -> bool:
        """Within the scatter of recent steps. That has a limit, or a broken model's own would excuse it."""
        if not loss <= (witness.loss + spike_margin(witness.loss)) * self._learner.health.noise:
            return False
        places = [(witness.start, witness.size), (witness.start, _BLOCKS_AHEAD)]
        units = [self._engine.task.loss_unit(self._loader.batch_at(*each).arrays) for each in places]
        return loss <= witness.loss + _MOST_FORGOTTEN * spike_margin(max(witness.loss, *units))

    def _is_broken_only_in_training(self, then: float) -> bool:
        """Without dropout, huge weights can give a flat, harmless output. Harder text is bad either way."""
        level = statistics.median(self._learner.health.recent)

        def is_far_above(loss: float) -> bool:
            return level > loss + _MOST_FORGOTTEN * spike_margin(loss)

        return is_far_above(then) and is_far_above(self._score(self._learner.upcoming, _BLOCKS_AHEAD))

    def _score(self, start: Position, size: int) -> float:
        batch = self._loader.batch_at(start, size)
        blocks = self._learner.drawn(batch)
        losses = self._engine.infer(
            blocks, 1, lambda along: self._reporter.progress("testing the model", along)
        )["loss"]
        return float(losses.sum() / max(1, self._engine.task.count_targets(blocks).sum()))

    def _diverged(self, symptom: str) -> DivergedError:
        learner, health = self._learner, self._learner.health
        offending = (
            health.witness.start if health.witness else Position(learner.position.plan),
            learner.position,
        )
        return DivergedError(Diagnosis(symptom, learner.done.step, health.well_through, offending))
