"""One optimizer step, and the counters that steps move."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from lmstream.config.schema import TrainSettings, resolved_int
from lmstream.data.loader import Batch, Position
from lmstream.data.order import seed_for
from lmstream.data.shard import Arrays
from lmstream.engine.engine import Engine
from lmstream.errors import InputError
from lmstream.progress import ProgressCallback
from lmstream.run.journal import Journal
from lmstream.training import schedule
from lmstream.training.loss_health import LossHealth, ReferenceBatch
from lmstream.training.optimizer import Optimizer
from lmstream.training.rollbacks import next_position
from lmstream.training.schedule import Progress


@dataclass(frozen=True)
class StepResult:
    loss: float | None  # None if it was not finite
    lr: float
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool
    batch: str
    epochs: dict[str, float]


class Share(NamedTuple):
    """What one process found for its blocks of a batch."""

    loss: float  # its part of the batch's mean
    grad_norm: float  # of the gradient that it holds, which is a part of the whole only under FSDP


class TrainState:
    def __init__(
        self, engine: Engine, optimizer: Optimizer, journal: Journal, plan: int, on_progress: ProgressCallback
    ) -> None:
        self.done = Progress()
        self.position = Position()
        self.last: StepResult | None = None
        self.skipped_steps = 0
        self.health = LossHealth()
        self._warmed_up = Progress()
        self._engine = engine
        self._optimizer = optimizer
        self._journal = journal
        self._plan = plan
        self._on_progress = on_progress

    @property
    def settings(self) -> TrainSettings:
        """Those of the next step."""
        return self._journal.config_after(self.done.step).train

    @property
    def progress(self) -> float:
        return schedule.progress(self.done, self.settings)

    @property
    def upcoming(self) -> Position:
        """Where the next batch starts."""
        return next_position(self.position, self._plan, self.done.epoch, self._journal.rollbacks)

    def drawn(self, batch: Batch) -> Arrays:
        """Its blocks, with whatever the task leaves to chance."""
        return self._engine.task.augment(batch.arrays, partial(self._seed, "draw", batch))

    def accumulate(self, batch: Batch) -> Share:
        """The first half of a step: its loss and gradient. It may be abandoned, or done again."""
        engine, blocks, activity = self._engine, self.drawn(batch), f"step {self.done.step + 1:,}"
        engine.checkpoint_activations(self.settings.activation_checkpointing)
        engine.compile(self.settings.compile is True)
        # Dividing by the whole batch's targets makes the gradient the same however the batch is split.
        targets, scale = max(1, int(engine.task.count_targets(blocks).sum())), self._optimizer.loss_scale or 1
        if len(set(engine.dist.all_gather(batch.digest, "the batch"))) > 1:
            raise InputError(
                f"the processes have different blocks for {activity}", "give every machine the same corpus"
            )
        total = engine.forward_backward(
            blocks,
            resolved_int(self.settings.micro_batch),
            scale / targets,
            partial(self._seed, "dropout", batch),
            lambda along: self._on_progress(activity, along),
        )
        self._optimizer.rehearse()
        results = torch.stack([total, self._optimizer.gradient_norm()])
        # The only time in a step that the host waits for a GPU, and so for the exchanges queued there.
        with engine.dist.waiting():
            nats, norm = results.tolist()
        return Share(nats / targets, norm / scale)

    def update(self, batch: Batch, shares: Sequence[Share]) -> None:
        """The second half, which alone changes the weights and the counters."""
        settings, loss_scale = self.settings, self._optimizer.loss_scale
        lr = schedule.learning_rate(self.done, self._warmed_up, settings)
        losses, norms = zip(*shares, strict=True)
        loss, norm = sum(losses), math.hypot(*norms[: self._engine.parallel.shards])
        self._optimizer.update(lr, settings.weight_decay, settings.clip_norm, norm, math.isfinite(loss))
        skipped = not math.isfinite(loss + norm)
        self.last = StepResult(
            _if_finite(loss), lr, _if_finite(norm), loss_scale, skipped, batch.digest, dict(batch.epochs)
        )
        self.skipped_steps += skipped
        self.done, self.position = self.done.after(batch), batch.end
        self.health = self.health.after(
            self.done.step, batch.start, len(batch.blocks), self.last.loss, skipped, loss_scale
        )
        if self.done.step <= resolved_int(settings.warmup_steps):
            self._warmed_up = self.done

    def _seed(self, purpose: str, batch: Batch, row: int) -> int:
        return seed_for(purpose, self._journal.config.seed, batch.start.plan, batch.start.blocks + row)

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.done._asdict(),
            "warmed_up": self._warmed_up._asdict(),
            "position": self.position,
            "last": self.last and asdict(self.last),
            "skipped_steps": self.skipped_steps,
            "health": asdict(self.health),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = Progress(**state["done"])
        self._warmed_up = Progress(**state["warmed_up"])
        self.position = Position.parse(state["position"])
        self.last = StepResult(**state["last"])
        self.skipped_steps = state["skipped_steps"]
        if any(entry["step"] == self.done.step for entry in self._journal.rollbacks[-1:]):
            # A checkpoint cannot hold the proof of its own health, which came later; the journal does.
            state["health"]["well_through"] = self.done.step
        witness = state["health"].pop("witness")
        if self.position.plan < self._plan:  # neither its batch nor its usual loss is of this corpus
            witness, state["health"] = None, {"well_through": self.done.step}
        recent = tuple(state["health"].pop("recent", ()))
        self.health = LossHealth(
            **state["health"],
            witness=witness and ReferenceBatch(Position.parse(witness[0]), *witness[1:]),
            recent=recent,
        )


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
