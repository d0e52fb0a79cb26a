"""How long to go on trying to save."""
# MERGED: """Writes a live run's journal, and waits for room on the disk as long as a checkpoint would."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from lmstream import disk
from lmstream.errors import LmstreamError
from lmstream.run.directory import RunDirectory
from lmstream.run.reporter import StatusReporter

_SHORTEST, _LONGEST = 30.0, 6 * 3600.0
_TIMES_THE_WORK = 4
_LONGEST_PAUSE = 60.0
_PAUSE_SECONDS = 0.2


class SaveRetryPolicy:
    """Giving up loses the unsaved work, so the more of that there is, the longer it lasts."""

    def __init__(self, clock: Callable[[], float], unsaved_seconds: float = 0.0) -> None:
        self._clock = clock
        self._tried = clock()
        self._saved = self._tried - unsaved_seconds
        self._first_failure: float | None = None

    def succeeded(self) -> None:
        self._saved, self._first_failure = self._clock(), None

    def failed(self) -> None:
        self._tried = self._clock()
        if self._first_failure is None:
            self._first_failure = self._tried

    @property
    def used(self) -> float | None:
        """From 0, and out at 1. None while saves succeed."""
        return None if self._first_failure is None else (self._clock() - self._first_failure) / self._span

    @property
    def retry_due(self) -> bool:
        return self.used is not None and self._clock() - self._tried >= min(_LONGEST_PAUSE, self._span / 10)

    @property
    def _span(self) -> float:
        assert self._first_failure is not None
        return min(_LONGEST, max(_SHORTEST, _TIMES_THE_WORK * (self._first_failure - self._saved)))


class JournalWriter:
    """Training waits meanwhile: a change must be in the journal before it takes effect."""

    def __init__(self, run: RunDirectory, reporter: StatusReporter) -> None:
        self._run = run
        self._reporter = reporter
        self._started = time.time()

    def persist(self, write: Callable[[], None]) -> None:
        reporter, patience = self._reporter, SaveRetryPolicy(time.monotonic, self._unsaved_seconds())
        while True:
            try:
                write()
                break
            except OSError as error:
                cause = f"cannot write {self._run.journal}: {error.strerror}"
                patience.failed()
                if (patience.used or 0) >= 1:
                    suspect = "the mount" if disk.is_unavailable(error) else "that folder"
                    remedy = "make room there" if disk.is_full(error) else f"check {suspect}"
                    raise LmstreamError(cause, f"{remedy}, and resume") from None
                reporter.set_warning("journal", f"{cause}; trying again", alert="failed save")
                reporter.on_write_error(error)
            while not patience.retry_due:
                reporter.progress("waiting to write the journal", min(1, patience.used or 0))
                time.sleep(_PAUSE_SECONDS)
        reporter.set_warning("journal", None)

    def _unsaved_seconds(self) -> float:
        saved = self._started
        if checkpoint := self._reporter.status.checkpoint:
            with suppress(OSError):
                saved = max(saved, os.path.getmtime(checkpoint))
        return time.time() - saved
