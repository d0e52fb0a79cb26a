"""Locks on files and folders, between processes. The kernel releases a lock when its holder dies.

Some network file systems have no locks. That is no error here: each caller decides what it means.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path


class LockResult(Enum):
    """How an attempt to take a lock ended."""

    TAKEN = auto()
    BUSY = auto()
    UNSUPPORTED = auto()


@contextmanager
def locked(path: Path, wait: bool = True, create: bool = False) -> Iterator[LockResult]:
    """Holds the lock of a folder for the block, or with `create` that of a file, which may be new."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT if create else os.O_RDONLY, 0o666)
    try:
        yield _result_of(fcntl.flock, descriptor, fcntl.LOCK_EX) if wait else try_lock(descriptor)
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> LockResult:
    """Locks an open file until it is closed. It does not wait."""
    return _result_of(fcntl.flock, descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def try_lock_byte(descriptor: int, offset: int) -> LockResult:
    """Locks one byte, so that one file serves for any number of locks. It does not wait."""
    return _result_of(fcntl.lockf, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)


def unlock_byte(descriptor: int, offset: int) -> None:
    with suppress(OSError):
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)


def _result_of(lock: Callable[..., object], *arguments: int) -> LockResult:
    try:
        lock(*arguments)
    except (BlockingIOError, PermissionError):  # SMB reports a held lock as EACCES
        return LockResult.BUSY
    except OSError:
        return LockResult.UNSUPPORTED
    return LockResult.TAKEN
