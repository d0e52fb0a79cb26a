"""Notices that a live run's folder has been renamed or deleted, and finds where it went."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from lmstream.errors import InputError, LmstreamError
from lmstream.run.describe import resume_command
from lmstream.run.directory import RunDirectory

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
            if self._lock_file and not self._gone and _is_missing(run.lock) and _is_missing(run.request):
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


def _is_missing(path: Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)  # a stale mount may come back
    return False


def _folder_of(lock_file: os.stat_result) -> RunDirectory | None:
    """Finds the lock file's folder. This process keeps the file open, so the kernel knows its new path."""
    with suppress(psutil.Error, OSError):
        for opened in psutil.Process().open_files():
            with suppress(OSError):
                if os.path.samestat(os.stat(opened.path), lock_file):
                    return RunDirectory.at(Path(opened.path).parent)
    return None
