"""Lets processes that share a cache divide the tokenizing. A claim only saves work, and may always fail."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path


class Claims:
    """Each is a lock on one byte of an empty file, which the kernel drops when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take(self, key: str) -> bool:
        """False only if another process is building that shard."""
        try:
            if self._descriptor is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _place(key))
        except OSError as error:
            return self._descriptor is None or not isinstance(error, BlockingIOError | PermissionError)
        return True

    def release(self, key: str) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _place(key))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _place(key: str) -> int:
    return int(key[:15], 16)
