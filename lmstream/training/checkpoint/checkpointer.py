"""Saves a run's checkpoints, retries a save that fails, and deletes those that are no longer needed."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

from lmstream.base.errors import LmstreamError
from lmstream.engine.distributed.context import DistContext
from lmstream.run.checkpoint_store import CheckpointStore, Retention, best_step
from lmstream.run.live import FOLDER_GONE, LiveRun
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.save_retry import SaveRetryPolicy
from lmstream.training.checkpoint.writer import AsyncCheckpointWriter, Failure

_PAUSE_SECONDS = 0.2


@dataclass
class Checkpointer:
    """Decides whether and how each checkpoint is saved. `AsyncCheckpointWriter` writes the files.

    Every process calls these methods. Only rank 0 reads the checkpoint folder. It broadcasts what it finds.
    """

    store: CheckpointStore
    retention: Retention
    background: bool
    writer: AsyncCheckpointWriter
    metrics_log: MetricsLog
    live: LiveRun
    dist: DistContext
    healthy_through: Callable[[], int]  # the last step that is known not to have diverged
    check_weights: Callable[[], None]  # raises if the weights must not be saved
    # Whether a request, a retry or the time limit calls for an unscheduled save, as of the last collective.
    is_requested: Callable[[], bool] = field(init=False)
    _retry: SaveRetryPolicy = field(default_factory=lambda: SaveRetryPolicy(time.monotonic))
    _failure: Failure = ()
    _last_started: int | None = None
    _unproven: int | None = 0  # the newest checkpoint, until it is known to be healthy

    def __post_init__(self) -> None:
        live, retry = self.live, self._retry  # `dist` keeps the lambda, so `self` would keep the model alive
        self.is_requested = self.dist.vote(
            "save",
            lambda: (
                live.signals.save_wanted
                or retry.retry_due
                or live.time_limit.must_evaluate(live.reporter.status)
            ),
        )

    def save(self, step: int, blocking: bool = False) -> None:
        """Saves a checkpoint. If that fails, training continues, until failures have lasted too long."""
        if step == self._last_started and not blocking:  # it was saved as the best a moment ago
            return
        self._last_started = step
        self._try_to_save(step, background=self.background and not blocking)
        if self._failure and (self._retry.fraction_used or 0) >= 1:
            raise LmstreamError(*self._failure)

    def save_if_best(self, step: int) -> None:
        best = self.dist.run_on_main(lambda: best_step([*self.store.steps(), step], self.metrics_log.losses))
        if best == step:
            self.save(step)

    def save_final(self, step: int) -> None:
        """Saves the run's last checkpoint, and waits for room on the disk if it must."""
        self.save(step, blocking=True)
        while (used := self.dist.broadcast(self._retry.fraction_used)) is not None:
            self.live.reporter.progress("waiting for room to save", min(1, used))
            time.sleep(_PAUSE_SECONDS)
            if self.dist.broadcast(self._retry.retry_due):
                self.save(step, blocking=True)

    def save_before_exit(self, step: int) -> None:
        """Makes one attempt to save after a stop or an error, and raises if it fails."""
        self._try_to_save(step, background=False)
        if self._failure:
            raise LmstreamError(*self._failure)

    def wait(self) -> bool:
        """Waits for a background save to end. Returns whether one was under way."""
        with self.live.reporter.in_state("saving", "saving") if self.writer.is_busy else nullcontext():
            return self.writer.wait()

    def wait_for_copy(self) -> None:
        """Waits until a background save has copied the live tensors. Call it before changing them."""
        with self.live.reporter.timing("saving"):
            self.writer.copied.wait()

    def rotate_if_healthy(self) -> None:
        """Once the newest checkpoint has proved healthy, deletes an older one that was kept as a fallback."""
        if self.dist.is_main and not self.writer.is_busy:
            self.writer.wait()
            if self._unproven is not None and self._unproven <= self.healthy_through():
                self._rotate()

    def _try_to_save(self, step: int, background: bool) -> None:
        self.wait()
        reporter, signals = self.live.reporter, self.live.signals
        if self.live.folder.is_gone():  # if it was renamed a moment ago, this call also redirects the store
            signals.request_stop(FOLDER_GONE)
        requested, signals.save_wanted = signals.save_wanted, False
        # Step 0 needs no checkpoint: it is the base model.
        if self.dist.broadcast(step and not self.store.path(step).exists()):
            with reporter.in_state("saving", "saving"):
                self.check_weights()
                on_done = partial(self._report_save, step, time.monotonic(), requested)
                self.writer.write(step, background and not self._failure, on_done)
                self.dist.all_gather(None, "the end of a save")
        elif self.dist.is_main:
            self._rotate()
            reporter.status.saves_requested += requested

    def _report_save(self, step: int, started: float, requested: bool, failure: Failure) -> None:
        reporter, path, self._failure = self.live.reporter, self.store.path(step), failure
        if failure:
            self._retry.failed()
        else:
            self._retry.succeeded()
            with reporter.updating() as status:
                status.checkpoint = str(path)
                status.save_seconds = time.monotonic() - started
            reporter.info(f"step {step:,}: saved {path.name} in {reporter.status.save_seconds:.1f}s")
        reporter.status.save_error = "\n  ".join(failure) or None
        reporter.set_warning("save", reporter.status.save_error, alert="failed save")
        self._rotate()
        reporter.status.saves_requested += requested
        reporter.write_status()

    def _rotate(self) -> None:
        healthy_through, losses = self.healthy_through(), dict(self.metrics_log.losses)
        # `losses` begin anew when the sample moves. An earlier step may still be better than all of them.
        earlier_best = best_step(self.store.steps(), dict(self.metrics_log.first_set_losses))
        self.store.rotate(self.retention, losses, healthy_through, also=earlier_best)
        steps = self.store.steps()
        self._unproven = steps[-1] if steps and steps[-1] > healthy_through else None
        best = best_step(steps, losses)
        with self.live.reporter.updating() as status:
            status.best_checkpoint = str(self.store.path(best)) if best else None
            status.best_step = best
            status.best_loss = best and losses[best]
