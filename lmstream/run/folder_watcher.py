"""Notices that a live run's folder has been renamed or deleted, and finds where it went."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from lmstream.errors import InputError, LmstreamError
from lmstream.run.directory import RunDirectory
from lmstream.run.report import resume_command

FOLDER_GONE = "the loss of its folder"


class FolderWatcher:
    def __init__(self, run: RunDirectory) -> None:
        """For the holder of the run's lock. For any other process, the folder is never gone."""
        self.on_move: list[Callable[[RunDirectory], None]] = []
        self._run = run
        self._lock_file = os.stat(run.lock) if os.path.exists(run.lock) else None
        self._gone = False
        self._moved_to: RunDirectory | None = None
        self._looking = threading.Lock()

    def is_gone(self) -> bool:
        """The first time that it is, `on_move` hears of its new place, if it has one."""
        with self._looking:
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
    """The process keeps that file open, and the kernel knows its present path."""
    with suppress(psutil.Error, OSError):
        for opened in psutil.Process().open_files():
            with suppress(OSError):
                if os.path.samestat(os.stat(opened.path), lock_file):
                    return RunDirectory.at(Path(opened.path).parent)
    return None
