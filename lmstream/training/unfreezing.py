"""Keeps the trained weights, and the optimizer, in step with the stage of unfreezing."""

from collections.abc import Mapping
from typing import Any

from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.model import freezing
from lmstream.model.freezing import train_only
from lmstream.model.lora import has_adapters
from lmstream.run.journal import Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training.optimizer import Optimizer


class Unfreezer:
    def __init__(
        self, engine: Engine, optimizer: Optimizer, journal: Journal, reporter: StatusReporter
    ) -> None:
        self._engine, self._optimizer, self._journal, self._reporter = engine, optimizer, journal, reporter
        self._plateaus = 0
        self._judged: tuple[int, float | None] = (-1, None)  # the last evaluation that counted: step and loss
        self._applied: object = None
        self._trained: set[str] = set()

    def update(self, step: int, losses: Mapping[int, float]) -> None:
        """Between a step's evaluation and the next step. A resume may come to the same step again."""
        config, (judged, before) = self._journal.config_after(step), self._judged
        every = config.eval.every
        # Only evaluations on the cadence count: the one at a run's end is missing from a longer run.
        counts = config.unfreeze.at == "plateau" and isinstance(every, int) and step % every == 0
        if counts and step > judged and (loss := self._engine.dist.broadcast(losses.get(step))) is not None:
            self._plateaus += freezing.has_plateaued(before, loss, config.unfreeze.min_gain)
            self._judged = (step, loss)
        self.apply(step)

    def apply(self, step: int) -> None:
        engine, config = self._engine, self._journal.config_after(step)
        stage, weights = freezing.stage_after(step, self._plateaus, config.unfreeze), engine.parallel.weights
        if self._applied == (stage, config.unfreeze):
            return
        self._applied = (stage, config.unfreeze)
        if not has_adapters(engine.model):
            train_only(engine.model, freezing.trainable_names(stage, engine.model, config.unfreeze))
        before, self._trained = self._trained, {name for name, each in weights.items() if each.requires_grad}
        if self._trained == before:
            return
        engine.parallel.zero_grad()
        self._optimizer.allocate_state()
        memory = MemoryEstimate.of(engine, config.train.optimizer)
        if before or (memory.trained.total < memory.weights and not has_adapters(engine.model)):
            share = f"{memory.trained.total:,} of {memory.weights:,} parameters"
            self._reporter.info(f"after step {step:,}, {share} are unfrozen")

    def warn_if_unfinished(self) -> None:
        settings = self._journal.config.unfreeze
        if settings.at is not None and self._trained < freezing.trainable_names(
            None, self._engine.model, settings
        ):
            self._reporter.warn(
                "the run ended with layers still frozen: resume with a greater length and unfreeze.at=null"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"plateaus": self._plateaus, "judged": self._judged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plateaus, self._judged = state["plateaus"], tuple(state["judged"])
