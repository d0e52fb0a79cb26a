"""Decides whether a run has diverged."""

import math
from dataclasses import dataclass

from lmstream.errors import DivergenceError
from lmstream.stream.batches import BatchStream, Position
from lmstream.tasks.engine import Engine
from lmstream.training.health import NOT_FINITE, SPIKE, Witness, spike_margin
from lmstream.training.learner import Learner
from lmstream.watch import Watch


@dataclass(frozen=True)
class Diagnosis:
    symptom: str
    step: int
    well_through: int
    offending: tuple[Position, Position]  # from the last batch that looked well, whose update did the harm


class DivergedError(DivergenceError):
    def __init__(self, diagnosis: Diagnosis) -> None:
        self.diagnosis = diagnosis


class Doctor:
    def __init__(self, learner: Learner, engine: Engine, batches: BatchStream, watch: Watch) -> None:
        self._learner = learner
        self._engine = engine
        self._batches = batches
        self._watch = watch

    def examine(self, final: bool) -> None:
        """Raises DivergedError. At the end there is no later loss to go by, so the model is always tested."""
        learner, health = self._learner, self._learner.health
        if not (health.alarm or (final and health.well_through < learner.done.step)):
            return
        if health.alarm not in (None, SPIKE) or health.witness is None:
            raise self._diverged(health.symptom or NOT_FINITE)
        now = learner.last.loss if health.alarm and learner.last else None
        # A broken model is as bad on old text as on new. One that has met harder text forgets only a little.
        allowed = max(spike_margin(health.witness.loss), ((now or 0) - health.witness.loss) / 2)
        loss = self._score(health.witness)
        if not loss <= health.witness.loss + allowed:
            raise self._diverged(SPIKE if math.isfinite(loss) else NOT_FINITE)
        learner.health = health.cleared(learner.done.step, now)

    def check_weights(self) -> None:
        if not self._engine.weights_are_finite():
            raise self._diverged("some weights are not finite")

    def _score(self, witness: Witness) -> float:
        batch = self._batches.batch_at(witness.start, witness.size)
        blocks = self._learner.drawn(batch)
        losses = self._engine.outputs(blocks, 1, lambda along: self._watch("testing the model", along))[
            "loss"
        ]
        return float(losses.sum() / max(1, self._engine.task.targets(blocks).sum()))

    def _diverged(self, symptom: str) -> DivergedError:
        learner, health = self._learner, self._learner.health
        offending = (
            health.witness.start if health.witness else Position(learner.position.plan),
            learner.position,
        )
        return DivergedError(Diagnosis(symptom, learner.done.step, health.well_through, offending))
