"""Decides how long to retry a failing save, and retries writes of the journal by the same rule."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from lmstream.base import disk
from lmstream.base.errors import LmstreamError
from lmstream.base.retries import attempts
from lmstream.base.run_directory import RunDirectory
from lmstream.run.reporter import StatusReporter

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 30.0, 6 * 3600.0
_RETRY_FACTOR = 4  # retrying lasts this many times as long as the unsaved work took
_MAX_PAUSE_SECONDS = 60.0


class SaveRetryPolicy:
    """Says when to retry a failed save and when to give up. More unsaved work means retrying for longer."""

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
    def fraction_used(self) -> float | None:
        """The share of the retry time that is spent: at 1, give up. None while saves succeed."""
        return None if self._first_failure is None else (self._clock() - self._first_failure) / self._budget

    @property
    def retry_due(self) -> bool:
        return self.fraction_used is not None and self._clock() - self._tried >= self.pause

    @property
    def pause(self) -> float:
        """The seconds between a failure and the next attempt."""
        return min(_MAX_PAUSE_SECONDS, self._budget / 10)

    @property
    def _budget(self) -> float:
        assert self._first_failure is not None
        unsaved_seconds = self._first_failure - self._saved
        return min(_MAX_RETRY_SECONDS, max(_MIN_RETRY_SECONDS, _RETRY_FACTOR * unsaved_seconds))


class JournalWriter:
    """Retries a journal write while training waits, since a change must be recorded before it applies."""

    def __init__(self, run: RunDirectory, reporter: StatusReporter) -> None:
        self._run = run
        self._reporter = reporter
        self._started = time.time()

    def persist(self, write: Callable[[], None]) -> None:
        reporter, retry = self._reporter, SaveRetryPolicy(time.monotonic, self._unsaved_seconds())

        def show_wait() -> None:
            reporter.progress("waiting to write the journal", min(1, retry.fraction_used or 0))

        for _ in attempts((retry.pause for _ in count()), show_wait):
            try:
                write()
                break
            except OSError as error:
                cause = f"cannot write {self._run.journal}: {error.strerror}"
                retry.failed()
                if (retry.fraction_used or 0) >= 1:
                    suspect = "the mount" if disk.is_unavailable(error) else "that folder"
                    remedy = "make room there" if disk.is_full(error) else f"check {suspect}"
                    raise LmstreamError(cause, f"{remedy}, and resume") from None
                reporter.set_warning("journal", f"{cause}; trying again", alert="failed save")
                reporter.on_write_error(error)
        reporter.set_warning("journal", None)

    def _unsaved_seconds(self) -> float:
        saved = self._started
        if checkpoint := self._reporter.status.checkpoint:
            with suppress(OSError):
                saved = max(saved, os.path.getmtime(checkpoint))
        return time.time() - saved
