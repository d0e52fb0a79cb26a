"""The counters of a run, which every step advances and every checkpoint stores."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from lmstream.base import migrations
from lmstream.base.config.resolved import Resolved, ResolvedTrain
from lmstream.data.loader import Batch, Position
from lmstream.data.order import seed_for
from lmstream.run.events import Cooldown
from lmstream.run.journal import Journal
from lmstream.run.worst_blocks import WorstBlock, parse_blocks
from lmstream.training.loop import schedule
from lmstream.training.loop.loss_health import LossHealth
from lmstream.training.loop.loss_interval import LossInterval, StepLosses
from lmstream.training.loop.rollback import next_position
from lmstream.training.loop.schedule import Progress


@dataclass(frozen=True)
class StepResult:
    """The metrics of one step. Checkpoints and metrics.jsonl store these field names."""

    loss: float | None  # None if it was not finite
    lr: float
    grad_norm: float | None
    loss_scale: float | None
    skipped: bool
    batch: str  # a digest of its tokens
    epochs: dict[str, float]


class BatchRequest(NamedTuple):
    """What the loader was asked for. Checkpoints store it as a list."""

    start: Position
    size: int  # the batch has fewer blocks at the end of an epoch


class UnprovenStep(NamedTuple):
    """A step that is not known to be healthy, with what a rollback needs to name its worst blocks."""

    step: int
    request: BatchRequest
    worst: Sequence[WorstBlock]

    @classmethod
    def parse(cls, stored: Sequence[Any]) -> "UnprovenStep":
        step, (start, size), worst = stored
        return cls(step, BatchRequest(Position.parse(start), size), parse_blocks(worst))


@dataclass
class TrainState:
    """How far the run has come: its step, its place in the data, and the health of its loss."""

    journal: Journal
    plan: int  # how many times the corpus has been planned anew
    progress: Progress = field(default_factory=Progress)
    warmup_end: Progress = field(default_factory=Progress)  # the progress at the end of the warm-up
    position: Position = field(default_factory=Position)  # where the last batch ended
    last: StepResult | None = None
    last_request: BatchRequest | None = None
    skipped_steps: int = 0
    health: LossHealth = field(default_factory=LossHealth)
    interval: LossInterval = field(default_factory=LossInterval)
    # The last step with a normal loss, and the next. After those, a broken model finds every block hard.
    onset: Sequence[UnprovenStep] = ()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def config(self) -> Resolved:
        """The settings for the next step. They come from the journal, as they may change mid-run."""
        return self.journal.config_after(self.step)

    @property
    def settings(self) -> ResolvedTrain:
        return self.config.train

    @property
    def cooldown(self) -> Cooldown | None:
        return self.journal.cooldown_after(self.step)

    @property
    def learning_rate(self) -> float:
        return schedule.learning_rate(self.progress, self.warmup_end, self.config, self.cooldown)

    @property
    def fraction_done(self) -> float:
        return schedule.fraction_done(self.progress, self.config)

    @property
    def finished(self) -> bool:
        return self.fraction_done == 1

    @property
    def next_position(self) -> Position:
        """Where the next batch starts, past any batches that a rollback skips."""
        return next_position(self.position, self.plan, self.progress.epoch, self.journal)

    def seeds(self, tag: str, batch: Batch) -> Callable[[int], int]:
        """Maps each row of `batch` to a seed that depends only on that block's position in the run."""
        return lambda row: seed_for(tag, self.journal.config.seed, batch.start.plan, batch.start.blocks + row)

    def advance(self, batch: Batch, result: StepResult, parts: StepLosses | None = None) -> None:
        warmup_steps = self.settings.warmup_steps
        every = self.config.log.every
        # By the step and not by the last record, since a stop writes a record in mid-interval.
        if isinstance(every, int) and self.step % every == 0:
            self.interval = LossInterval()
        self.interval = self.interval.after(self.step + 1, result.loss, parts)
        self.last_request = BatchRequest(batch.start, self.settings.batch_size)
        self.progress, self.position, self.last = self.progress.after(batch), batch.end, result
        self.skipped_steps += result.skipped
        self.health = self.health.after(
            self.step, batch.start, len(batch.blocks), result.loss, result.skipped, result.loss_scale
        )
        steps = [*self.onset, UnprovenStep(self.step, self.last_request, parts.worst if parts else ())]
        self.onset = [each for each in steps if each.step > self.health.healthy_through][:2]
        if self.step <= warmup_steps:
            self.warmup_end = self.progress

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": self.progress._asdict(),
            "warmed_up": self.warmup_end._asdict(),
            "position": self.position,
            "last": self.last and asdict(self.last),
            "last_request": self.last_request,
            "skipped_steps": self.skipped_steps,
            "health": self.health.stored(),
            "interval": asdict(self.interval),
            "onset": self.onset,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress, self.warmup_end = Progress(**state["done"]), Progress(**state["warmed_up"])
        self.position = Position.parse(state["position"])
        self.last, self.skipped_steps = StepResult(**state["last"]), state["skipped_steps"]
        self.health = LossHealth.parse(state["health"])
        self.interval = LossInterval.parse(state.get("interval", {}))
        self.onset = [UnprovenStep.parse(each) for each in state.get("onset", ())]
        request = migrations.last_request(state, self.journal.config_after(self.step - 1).train.batch_size)
        self.last_request = BatchRequest(Position.parse(request[0]), request[1]) if request else None
        if any(rollback.step == self.step for rollback in self.journal.rollbacks[-1:]):
            # A checkpoint proves healthy only after it is saved. A rollback to it is that proof.
            self.health = replace(self.health, healthy_through=self.step)
        if self.position.plan < self.plan:  # the reference batch and the typical loss are of another corpus
            self.health = LossHealth(healthy_through=self.step)
