"""Gradual unfreezing during a run. `engine/model/freezing.py` says which weights each stage trains."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.engine.model.freezing import has_plateaued, stage_after, train_only, trainable_names
from lmstream.engine.model.lora import has_adapters
from lmstream.run.journal import Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training.loop.optimizer import Optimizer


@dataclass
class Unfreezer:
    """Makes the weights of the current stage trainable, and has the optimizer allocate their state."""

    engine: Engine
    optimizer: Optimizer
    journal: Journal
    reporter: StatusReporter
    _plateaus: int = 0
    _compared: tuple[int, float | None] = (-1, None)  # the step and loss of the last evaluation that counted
    _applied: object = None
    _trained: set[str] = field(default_factory=set)

    def update(self, step: int, losses: Mapping[int, float]) -> None:
        """Looks for a plateau after a step's evaluation. After a resume, it may see the same step again."""
        config, (compared, before) = self.journal.config_after(step), self._compared
        every = config.eval.every
        # Only evaluations on the cadence count, since a longer run would not have the final one.
        counts = config.unfreeze.at == "plateau" and isinstance(every, int) and step % every == 0
        if counts and step > compared and (loss := self.engine.dist.broadcast(losses.get(step))) is not None:
            self._plateaus += has_plateaued(before, loss, config.unfreeze.min_gain)
            self._compared = (step, loss)
        self.apply(step)

    def apply(self, step: int) -> None:
        engine, config = self.engine, self.journal.config_after(step)
        stage, weights = stage_after(step, self._plateaus, config.unfreeze), engine.parallel.weights
        if self._applied == (stage, config.unfreeze):
            return
        self._applied = (stage, config.unfreeze)
        if not has_adapters(engine.model):
            train_only(engine.model, trainable_names(stage, engine.model, config.unfreeze))
        before, self._trained = self._trained, {name for name, each in weights.items() if each.requires_grad}
        if self._trained == before:
            return
        engine.parallel.zero_grad()
        self.optimizer.allocate_state()
        self.reporter.set_warning("slowdown", engine.parallel.slowdown())
        memory = MemoryEstimate.of(engine, config.train.optimizer)
        if before or (memory.trained.total < memory.weights and not has_adapters(engine.model)):
            share = f"{memory.trained.total:,} of {memory.weights:,} parameters"
            self.reporter.info(f"after step {step:,}, {share} are unfrozen")

    def warn_if_unfinished(self) -> None:
        settings = self.journal.config.unfreeze
        if settings.at is not None and self._trained < trainable_names(None, self.engine.model, settings):
            self.reporter.warn(
                "the run ended with layers still frozen: resume with a greater length and unfreeze.at=null"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"plateaus": self._plateaus, "judged": self._compared}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plateaus, self._compared = state["plateaus"], tuple(state["judged"])
