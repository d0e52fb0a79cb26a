"""Writes a run's log files so that a failed write never interrupts training."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lmstream.base import atomic


@dataclass(frozen=True)
class WriteFailure:
    """A file that cannot be written, with the first error and its time."""

    path: Path
    error: OSError
    since: float


class BufferedLogWriter:
    """Appends to log files. Whatever cannot be written is kept in memory and tried again later."""

    def __init__(self) -> None:
        self._unwritten: dict[Path, bytearray] = {}
        self._failures: dict[Path, WriteFailure] = {}
        self._creatable_folders: set[Path] = set()
        self._moved: tuple[Path, Path] | None = None
        self._lock = threading.RLock()

    @property
    def failure(self) -> WriteFailure | None:
        """The oldest write failure that has not cleared yet."""
        return next(iter(self._failures.copy().values()), None)

    def allow_creating(self, folder: Path) -> None:
        """Lets the writer create `folder`. It creates no others, so a renamed run cannot reappear."""
        self._creatable_folders.add(folder)

    def redirect(self, old: Path, new: Path) -> None:
        """Redirects all later writes from the folder `old` to the folder `new`."""
        self._moved = (old, new)

    def has_unwritten(self, path: Path) -> bool:
        """Retries the failed writes, and returns whether `path` still has unwritten content."""
        self.retry()
        return path in self._unwritten

    def append(self, path: Path, content: bytes) -> None:
        with self._lock:
            self._unwritten.setdefault(path, bytearray()).extend(content)
            if path not in self._failures:
                self._flush(path)

    def replace(self, path: Path, content: str, durable: bool = True) -> OSError | None:
        """Replaces a file, and returns any error. It buffers nothing: the caller will send newer content."""
        try:
            atomic.write_file(self._current_path(path), content, durable)
        except OSError as error:
            self._failures.setdefault(path, WriteFailure(path, error, time.monotonic()))
            return error
        self._failures.pop(path, None)
        return None

    def rewrite(self, path: Path, content: str) -> None:
        """Replaces the content of a file that is otherwise appended to, buffering it if that fails."""
        try:
            atomic.update_file(self._current_path(path), content)
        except OSError:
            with suppress(OSError):
                self._current_path(path).unlink()
            self.append(path, content.encode())

    def discard_unwritten(self, *paths: Path) -> None:
        """Drops the buffered content of these files, which a rollback has made obsolete."""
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
                atomic.sync(self._current_path(path))

    def _current_path(self, path: Path) -> Path:
        return self._moved[1] / path.relative_to(self._moved[0]) if self._moved else path

    def _flush(self, path: Path) -> None:
        try:
            if path.parent in self._creatable_folders:
                self._current_path(path).parent.mkdir(exist_ok=True)
            atomic.append(self._current_path(path), self._unwritten[path], durable=False)
        except OSError as error:
            self._failures.setdefault(path, WriteFailure(path, error, time.monotonic()))
        else:
            del self._unwritten[path]
            self._failures.pop(path, None)


class NullLogWriter(BufferedLogWriter):
    """Writes nothing. Ranks other than 0 use it."""

    def append(self, path: Path, content: bytes) -> None:
        pass

    def replace(self, path: Path, content: str, durable: bool = True) -> OSError | None:
        return None

    def rewrite(self, path: Path, content: str) -> None:
        pass
