"""The objects through which a training process reports on its run and receives stop and save requests."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from lmstream.base.disk import is_missing
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.base.signals import Signals
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.reporter import StatusReporter
from lmstream.run.status import Status

MAX_TIME = "train.max_time"
_SLOWDOWN_FACTOR = 1.5  # allows for work that is slower than it was last time
_SLACK_SECONDS = 0.5  # the time that the heartbeat takes to notice
FOLDER_GONE = "the loss of its folder"


class FolderWatcher:
    """Watches the folder of a run whose lock this process holds. In other processes it never fires."""

    def __init__(self, run: RunDirectory) -> None:
        self.on_move: list[Callable[[RunDirectory], None]] = []
        self._run = run
        self._lock_file = os.stat(run.lock) if os.path.exists(run.lock) else None
        self._gone = False
        self._moved_to: RunDirectory | None = None
        self._mutex = threading.Lock()

    def is_gone(self) -> bool:
        """Whether the folder has left its path. If it was renamed, calls each of `on_move` once."""
        with self._mutex:
            run = self._run
            if self._lock_file and not self._gone and is_missing(run.lock) and is_missing(run.request):
                self._gone, self._moved_to = True, _folder_of(self._lock_file)
                if self._moved_to:
                    for listener in self.on_move:
                        listener(self._moved_to)
            return self._gone

    def check(self) -> None:
        if not self.is_gone():
            return
        if self._moved_to:  # exit 2, since a restart at the old path would begin a new run
            raise InputError(
                f"{self._run.path} was renamed to {self._moved_to.path} while it ran, so the run has stopped",
                f"go on with: {resume_command(self._moved_to.path)}",
            )
        raise LmstreamError(
            f"{self._run.path} was deleted, unmounted or moved to another disk while it ran",
            "the steps since its last checkpoint are lost; resume the run where its folder is now",
        )


@dataclass
class TimeLimit:
    """Decides when a process must evaluate for the last time, and when it must stop, to end in time."""

    seconds: float = math.inf
    step_seconds: float = 0.0
    sample_seconds: float = 0.0
    _began: float = field(default_factory=time.monotonic)

    def must_stop(self, status: Status) -> bool:
        return self._seconds_for_work(status) <= 0

    def must_evaluate(self, status: Status) -> bool:
        """Whether another round of the loop could leave too little time for an evaluation."""
        if not (status.evaluation and status.steps_since_start):
            return False
        work = status.evaluation["seconds"] + self.step_seconds + self.sample_seconds + status.save_seconds
        needed: float = _SLOWDOWN_FACTOR * work + _SLACK_SECONDS
        # Skip it if it needs over half the limit: a job that mostly evaluated would be requeued for ever.
        return self._seconds_for_work(status) <= needed <= self.seconds / 2

    def _seconds_for_work(self, status: Status) -> float:
        """Returns the time left, less the time for a save that is under way and for the final save."""
        return self._began + self.seconds - time.monotonic() - 2 * status.save_seconds - _SLACK_SECONDS


@dataclass(frozen=True)
class LiveRun:
    """A run that this process is working on. On ranks other than 0, nothing in it writes or prints."""

    directory: RunDirectory  # NULL_RUN on ranks other than 0
    reporter: StatusReporter
    log_writer: BufferedLogWriter
    signals: Signals
    time_limit: TimeLimit
    folder: FolderWatcher


def _folder_of(lock_file: os.stat_result) -> RunDirectory | None:
    """Finds the lock file's folder. This process keeps the file open, so the kernel knows its new path."""
    with suppress(psutil.Error, OSError):
        for opened in psutil.Process().open_files():
            with suppress(OSError):
                if os.path.samestat(os.stat(opened.path), lock_file):
                    return RunDirectory.at(Path(opened.path).parent)
    return None
