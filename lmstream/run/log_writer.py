"""Log writes that may fail without costing any training: what fails is kept, and tried again."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lmstream import atomic


@dataclass(frozen=True)
class WriteFailure:
    path: Path
    error: OSError
    since: float


class BufferedLogWriter:
    def __init__(self) -> None:
        self._unwritten: dict[Path, bytearray] = {}
        self._failures: dict[Path, WriteFailure] = {}
        self._folders: set[Path] = set()
        self._moved: tuple[Path, Path] | None = None
        self._lock = threading.RLock()

    @property
    def failure(self) -> WriteFailure | None:
        """The oldest failure that still lasts."""
        return next(iter(self._failures.copy().values()), None)

    def may_make(self, folder: Path) -> None:
        """It makes no other: a run's own folder must not come back after it was renamed."""
        self._folders.add(folder)

    def follow(self, old: Path, new: Path) -> None:
        """From now on, what is meant for the old folder goes into the new one."""
        self._moved = (old, new)

    def is_behind(self, path: Path) -> bool:
        self.retry()
        return path in self._unwritten

    def append(self, path: Path, content: bytes) -> None:
        with self._lock:
            self._unwritten.setdefault(path, bytearray()).extend(content)
            if path not in self._failures:
                self._flush(path)

    def replace(self, path: Path, content: str, durable: bool = True) -> OSError | None:
        """Returns its failure, and keeps nothing: the caller comes again with newer content."""
        try:
            atomic.write_file(self._place(path), content, durable)
        except OSError as error:
            self._failures.setdefault(path, WriteFailure(path, error, time.monotonic()))
            return error
        self._failures.pop(path, None)
        return None

    def rewrite(self, path: Path, content: str) -> None:
        """Gives new content to a file that is appended to."""
        try:
            atomic.update_file(self._place(path), content)
        except OSError:
            with suppress(OSError):
                self._place(path).unlink()
            self.append(path, content.encode())

    def forget(self, *paths: Path) -> None:
        """Drops what is still unwritten, which a rollback has made untrue."""
        with self._lock:
            for path in paths:
                self._unwritten.pop(path, None)
                self._failures.pop(path, None)

    def retry(self) -> None:
        with self._lock:
            for path in list(self._unwritten):
                self._flush(path)

    def sync(self, *paths: Path) -> None:
        self.retry()
        for path in paths:
            with suppress(OSError):
                atomic.sync(self._place(path))

    def _place(self, path: Path) -> Path:
        return self._moved[1] / path.relative_to(self._moved[0]) if self._moved else path

    def _flush(self, path: Path) -> None:
        try:
            if path.parent in self._folders:
                self._place(path).parent.mkdir(exist_ok=True)
            _append_whole(self._place(path), self._unwritten[path])
        except OSError as error:
            self._failures.setdefault(path, WriteFailure(path, error, time.monotonic()))
        else:
            del self._unwritten[path]
            self._failures.pop(path, None)


class NullLogWriter(BufferedLogWriter):
    def append(self, path: Path, content: bytes) -> None:
        pass

    def replace(self, path: Path, content: str, durable: bool = True) -> OSError | None:
        return None

    def rewrite(self, path: Path, content: str) -> None:
        pass


def _append_whole(path: Path, content: bytearray) -> None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as stream:
            stream.write(content)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)  # half a record would spoil the next one too
        raise
