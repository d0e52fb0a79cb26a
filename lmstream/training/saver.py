"""Takes a run's checkpoints, and keeps trying when the disk will not have them."""

import errno
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from safetensors import SafetensorError

from lmstream import disk, phrases
from lmstream.checkpoint.store import CheckpointStore, Retention, best_step
from lmstream.errors import LmstreamError
from lmstream.run.history import History
from lmstream.run.monitor import Monitor
from lmstream.training.doctor import Doctor
from lmstream.training.learner import Learner
from lmstream.training.patience import Patience
from lmstream.training.snapshot import Snapshot

_PAUSE_SECONDS = 0.2


@dataclass
class Saver:
    store: CheckpointStore
    retention: Retention
    snapshot: Snapshot
    learner: Learner
    doctor: Doctor
    history: History
    monitor: Monitor
    make_room: Callable[[], None]
    _patience: Patience = field(default_factory=lambda: Patience(time.monotonic))
    _failure: tuple[str, ...] = ()
    _unproven: int | None = 0  # the newest checkpoint, until it is known to be healthy

    def is_wanted(self, step: int) -> bool:
        """Off the cadence: on request, at a milestone, or to try again."""
        return (
            self.monitor.signals.save_wanted or self.retention.is_milestone(step) or self._patience.retry_due
        )

    def save_if_best(self, step: int) -> None:
        if best_step([*self.store.steps(), step], self.history.losses) == step:
            self.save(step)

    def save(self, step: int) -> None:
        """A failure costs no training, until it has lasted too long."""
        if not self._try(step) and (self._patience.used or 0) >= 1:
            raise LmstreamError(*self._failure)

    def save_at_the_end(self, step: int) -> None:
        self.save(step)
        while (used := self._patience.used) is not None:
            self.monitor.watch("waiting for room to save", min(1, used))
            time.sleep(_PAUSE_SECONDS)
            if self._patience.retry_due:
                self.save(step)

    def save_before_leaving(self, step: int) -> None:
        if not self._try(step):
            raise LmstreamError(*self._failure)

    def rotate_once_proven(self) -> None:
        """An older checkpoint may be staying only as the newest healthy one."""
        if self._unproven is not None and self._unproven <= self.learner.health.well_through:
            self._rotate()

    def _try(self, step: int) -> bool:
        monitor, path = self.monitor, self.store.path(step)
        requested, monitor.signals.save_wanted = monitor.signals.save_wanted, False
        if step and not path.exists():  # step 0 needs none: it is the base model
            self.doctor.check_weights()
            started = time.monotonic()
            with monitor.during("saving", "saving"):
                self._write(step)
                if not self._failure:
                    monitor.update(checkpoint=str(path), save_seconds=time.monotonic() - started)
            if not self._failure:
                monitor.say(f"step {step:,}: saved {path.name} in {monitor.status.save_seconds:.1f}s")
        self._rotate()
        monitor.update(saves_requested=monitor.status.saves_requested + requested)
        return not self._failure

    def _write(self, step: int) -> None:
        size = self.snapshot.size
        try:
            if disk.free_bytes(self.store.folder) < size:
                self.make_room()
            if (free := disk.free_bytes(self.store.folder)) < size:
                raise OSError(errno.ENOSPC, f"only {phrases.size(free)} are free")
            # A resume keeps the records up to its checkpoint, so they must be on disk first.
            self.history.sync()
            with self.store.writing(step, self.monitor.advance) as folder:
                self.snapshot.write(folder, step)
        except (OSError, SafetensorError, MemoryError) as error:
            self._patience.failed()
            self._failure = (
                f"cannot write {self.store.path(step)}: {phrases.first_line(error)}",
                f"it needs {size:,} bytes ({phrases.size(size)}): make room on that disk",
            )
            if disk.is_full(error):
                self.make_room()
        else:
            self._patience.succeeded()
            self._failure = ()
        self.monitor.update(save_error="\n  ".join(self._failure) or None)
        self.monitor.stand_by("save", self.monitor.status.save_error, alert="failed save")

    def _rotate(self) -> None:
        well_through = self.learner.health.well_through
        self.store.rotate(self.retention, self.history.losses, well_through)
        steps = self.store.steps()
        self._unproven = steps[-1] if steps and steps[-1] > well_through else None
        best = best_step(steps, self.history.losses)
        self.monitor.update(best_checkpoint=best and str(self.store.path(best)))
