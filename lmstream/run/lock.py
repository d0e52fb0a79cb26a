"""One process a run. The kernel drops the lock when its holder dies, however it dies."""

import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from lmstream.errors import InputError, RunBusyError
from lmstream.run.directory import RunDirectory

# `status` holds the lock for an instant to test it, which must not turn a start away.
_TRIES = 10
_PAUSE_SECONDS = 0.03


@contextmanager
def hold(run: RunDirectory) -> Iterator[None]:
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        stream = run.lock.open("a+")
    except OSError as error:
        raise InputError(
            f"cannot write to {run.path}: {error.strerror}", "set `run` to a writable folder"
        ) from None
    with stream:
        for _ in range(_TRIES):
            if _try(stream, fcntl.LOCK_EX):
                break
            time.sleep(_PAUSE_SECONDS)
        else:
            raise RunBusyError(
                f"{run.path} is held by {run.lock.read_text().strip() or 'another process'}",
                "watch it with `lmstream status`, or stop that process first",
            )
        with suppress(OSError):  # a full disk costs only the name in the message
            os.truncate(stream.fileno(), 0)
            os.write(stream.fileno(), f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield


def is_held(run: RunDirectory) -> bool:
    try:
        with run.lock.open() as stream:
            return not _try(stream, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(stream: TextIO, kind: int) -> bool:
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
