"""Takes a run's checkpoints, and keeps trying when the disk will not have them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lmstream.checkpoint.store import CheckpointStore, Retention, best_step
from lmstream.checkpoint.writer import AsyncCheckpointWriter, Failure
from lmstream.distributed.context import DistContext
from lmstream.errors import LmstreamError
from lmstream.run.folder_watcher import FOLDER_GONE
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.reporter import StatusReporter
from lmstream.run.save_retry import SaveRetryPolicy
from lmstream.training.divergence import DivergenceDetector
from lmstream.training.state import TrainState

_PAUSE_SECONDS = 0.2


@dataclass
class Checkpointer:
    """Only the leader knows the disk, so whatever depends on that is its word."""

    store: CheckpointStore
    retention: Retention
    background: bool
    writer: AsyncCheckpointWriter
    learner: TrainState
    doctor: DivergenceDetector
    metrics_log: MetricsLog
    reporter: StatusReporter
    dist: DistContext
    _patience: SaveRetryPolicy = field(default_factory=lambda: SaveRetryPolicy(time.monotonic))
    _failure: Failure = ()
    _begun: int | None = None
    _unproven: int | None = 0  # the newest checkpoint, until it is known to be healthy
    _asked: Callable[[], bool] = field(init=False)

    def __post_init__(self) -> None:
        reporter, patience = self.reporter, self._patience  # not `self`, which holds the model
        self._asked = self.dist.vote(
            lambda: (
                reporter.signals.save_wanted
                or patience.retry_due
                or reporter.time_limit.must_evaluate(reporter.status)
            )
        )

    def is_wanted(self, step: int) -> bool:
        """Off the cadence: on request, at a milestone, to try again, or because time is short."""
        return self.retention.is_milestone(step) or self._asked()

    def time_is_short(self) -> bool:
        """Whether train.max_time leaves room only to evaluate. The vote spares a steady step a meeting."""
        return self._asked() and self.dist.any(self.reporter.time_limit.must_evaluate(self.reporter.status))

    def save_if_best(self, step: int) -> None:
        if (
            self.dist.run_on_main(lambda: best_step([*self.store.steps(), step], self.metrics_log.losses))
            == step
        ):
            self.save(step)

    def save(self, step: int, may_go_on: bool = True) -> None:
        """A failure costs no training, until it has lasted too long."""
        if may_go_on and step == self._begun:  # as the best, a moment ago; it may still be under way
            return
        self._begun = step
        self._try(step, may_go_on and self.background)
        if self._failure and (self._patience.used or 0) >= 1:
            raise LmstreamError(*self._failure)

    def save_at_the_end(self, step: int) -> None:
        self.save(step, may_go_on=False)
        while (used := self.dist.broadcast(self._patience.used)) is not None:
            self.reporter.progress("waiting for room to save", min(1, used))
            time.sleep(_PAUSE_SECONDS)
            if self.dist.broadcast(self._patience.retry_due):
                self.save(step, may_go_on=False)

    def save_before_leaving(self, step: int) -> None:
        self._try(step, background=False)
        if self._failure:
            raise LmstreamError(*self._failure)

    def wait(self) -> bool:
        """For a save that is under way. Returns whether there was one."""
        if not self.writer.is_busy:
            return self.writer.wait()
        with self.reporter.in_state("saving", "saving"):
            return self.writer.wait()

    def wait_for_the_copy(self) -> None:
        """Before anything changes the weights."""
        with self.reporter.timing("saving"):
            self.writer.let_go.wait()

    def rotate_once_proven(self) -> None:
        """An older checkpoint may be staying only as the newest healthy one."""
        if self.dist.is_main and not self.writer.is_busy:
            self.writer.wait()
            if self._unproven is not None and self._unproven <= self.learner.health.well_through:
                self._rotate()

    def _try(self, step: int, background: bool) -> None:
        self.wait()
        reporter = self.reporter
        if reporter.folder.is_gone():  # if it was renamed a moment ago, the store has followed it by now
            reporter.signals.request_stop(FOLDER_GONE)
        requested, reporter.signals.save_wanted = reporter.signals.save_wanted, False
        # Step 0 needs none: it is the base model.
        if self.dist.broadcast(step and not self.store.path(step).exists()):
            with reporter.in_state("saving", "saving"):
                self.doctor.check_weights()
                conclude = partial(self._conclude, step, time.monotonic(), requested)
                self.writer.write(step, background and not self._failure, conclude)
                self.dist.all_gather(None, "the end of a save")
        elif self.dist.is_main:
            self._rotate()
            reporter.update(saves_requested=reporter.status.saves_requested + requested)

    def _conclude(self, step: int, started: float, requested: bool, failure: Failure) -> None:
        reporter, path, self._failure = self.reporter, self.store.path(step), failure
        if failure:
            self._patience.failed()
        else:
            self._patience.succeeded()
            reporter.update(checkpoint=str(path), save_seconds=time.monotonic() - started)
            reporter.info(f"step {step:,}: saved {path.name} in {reporter.status.save_seconds:.1f}s")
        reporter.update(save_error="\n  ".join(failure) or None)
        reporter.set_warning("save", reporter.status.save_error, alert="failed save")
        self._rotate()
        reporter.update(saves_requested=reporter.status.saves_requested + requested)
        reporter.write_status()

    def _rotate(self) -> None:
        well_through, losses = self.learner.health.well_through, dict(self.metrics_log.losses)
        self.store.rotate(self.retention, losses, well_through)
        steps = self.store.steps()
        self._unproven = steps[-1] if steps and steps[-1] > well_through else None
        best = best_step(steps, losses)
        self.reporter.update(
            best_checkpoint=best and str(self.store.path(best)),
            best_step=best,
            best_loss=best and losses[best],
        )
