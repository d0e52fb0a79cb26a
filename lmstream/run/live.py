"""The objects through which a training process reports on its run and receives stop and save requests."""

import math
import time
from dataclasses import dataclass, field

from lmstream.run.directory import RunDirectory
from lmstream.run.folder_watcher import FolderWatcher
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.reporter import StatusReporter
from lmstream.run.signals import Signals
from lmstream.run.status import Status

MAX_TIME = "train.max_time"
_SLOWDOWN_FACTOR = 1.5  # allows for work that is slower than it was last time
_SLACK_SECONDS = 0.5  # the time that the heartbeat takes to notice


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
