"""Takes a run's checkpoints, and keeps trying when the disk will not have them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lmstream.checkpoint.store import CheckpointStore, Retention, best_step
from lmstream.checkpoint.writer import Failure, Writer
from lmstream.distributed.context import Cluster
from lmstream.errors import LmstreamError
from lmstream.run.folder_watcher import FOLDER_GONE
from lmstream.run.metrics_log import History
from lmstream.run.reporter import Monitor
from lmstream.run.save_retry import Patience
from lmstream.training.divergence import Doctor
from lmstream.training.state import Learner

_PAUSE_SECONDS = 0.2


@dataclass
class Saver:
    """Only the leader knows the disk, so whatever depends on that is its word."""

    store: CheckpointStore
    retention: Retention
    background: bool
    writer: Writer
    learner: Learner
    doctor: Doctor
    history: History
    monitor: Monitor
    cluster: Cluster
    _patience: Patience = field(default_factory=lambda: Patience(time.monotonic))
    _failure: Failure = ()
    _begun: int | None = None
    _unproven: int | None = 0  # the newest checkpoint, until it is known to be healthy
    _asked: Callable[[], bool] = field(init=False)

    def __post_init__(self) -> None:
        monitor, patience = self.monitor, self._patience  # not `self`, which holds the model
        self._asked = self.cluster.vote(
            lambda: (
                monitor.signals.save_wanted
                or patience.retry_due
                or monitor.time_limit.must_evaluate(monitor.status)
            )
        )

    def is_wanted(self, step: int) -> bool:
        """Off the cadence: on request, at a milestone, to try again, or because time is short."""
        return self.retention.is_milestone(step) or self._asked()

    def time_is_short(self) -> bool:
        """Whether train.max_time leaves room only to evaluate. The vote spares a steady step a meeting."""
        return self._asked() and self.cluster.any(self.monitor.time_limit.must_evaluate(self.monitor.status))

    def save_if_best(self, step: int) -> None:
        if (
            self.cluster.by_leader(lambda: best_step([*self.store.steps(), step], self.history.losses))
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
        while (used := self.cluster.from_leader(self._patience.used)) is not None:
            self.monitor.watch("waiting for room to save", min(1, used))
            time.sleep(_PAUSE_SECONDS)
            if self.cluster.from_leader(self._patience.retry_due):
                self.save(step, may_go_on=False)

    def save_before_leaving(self, step: int) -> None:
        self._try(step, background=False)
        if self._failure:
            raise LmstreamError(*self._failure)

    def wait(self) -> bool:
        """For a save that is under way. Returns whether there was one."""
        if not self.writer.is_busy:
            return self.writer.wait()
        with self.monitor.during("saving", "saving"):
            return self.writer.wait()

    def wait_for_the_copy(self) -> None:
        """Before anything changes the weights."""
        with self.monitor.spending("saving"):
            self.writer.let_go.wait()

    def rotate_once_proven(self) -> None:
        """An older checkpoint may be staying only as the newest healthy one."""
        if self.cluster.leads and not self.writer.is_busy:
            self.writer.wait()
            if self._unproven is not None and self._unproven <= self.learner.health.well_through:
                self._rotate()

    def _try(self, step: int, background: bool) -> None:
        self.wait()
        monitor = self.monitor
        if monitor.folder.is_gone():  # if it was renamed a moment ago, the store has followed it by now
            monitor.signals.request_stop(FOLDER_GONE)
        requested, monitor.signals.save_wanted = monitor.signals.save_wanted, False
        # Step 0 needs none: it is the base model.
        if self.cluster.from_leader(step and not self.store.path(step).exists()):
            with monitor.during("saving", "saving"):
                self.doctor.check_weights()
                conclude = partial(self._conclude, step, time.monotonic(), requested)
                self.writer.write(step, background and not self._failure, conclude)
                self.cluster.gather(None, "the end of a save")
        elif self.cluster.leads:
            self._rotate()
            monitor.update(saves_requested=monitor.status.saves_requested + requested)

    def _conclude(self, step: int, started: float, requested: bool, failure: Failure) -> None:
        monitor, path, self._failure = self.monitor, self.store.path(step), failure
        if failure:
            self._patience.failed()
        else:
            self._patience.succeeded()
            monitor.update(checkpoint=str(path), save_seconds=time.monotonic() - started)
            monitor.say(f"step {step:,}: saved {path.name} in {monitor.status.save_seconds:.1f}s")
        monitor.update(save_error="\n  ".join(failure) or None)
        monitor.stand_by("save", monitor.status.save_error, alert="failed save")
        self._rotate()
        monitor.update(saves_requested=monitor.status.saves_requested + requested)
        monitor.write_status()

    def _rotate(self) -> None:
        well_through, losses = self.learner.health.well_through, dict(self.history.losses)
        self.store.rotate(self.retention, losses, well_through)
        steps = self.store.steps()
        self._unproven = steps[-1] if steps and steps[-1] > well_through else None
        best = best_step(steps, losses)
        self.monitor.update(
            best_checkpoint=best and str(self.store.path(best)),
            best_step=best,
            best_loss=best and losses[best],
        )
