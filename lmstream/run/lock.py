"""The lock that allows only one process at a time to work on a run.

The kernel releases a `flock` when its holder dies. A network file system may keep it for longer, or have
no locks, so the holder also touches the lock file every second to show that it is alive.
"""

import os
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from lmstream.base import disk
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError, LmstreamError, RunBusyError
from lmstream.base.locks import LockResult, try_lock
from lmstream.base.run_directory import RunDirectory
from lmstream.base.threads import repeating

_TOUCH_SECONDS = 1.0
_SILENCE_SECONDS = 10.0  # how long a starting process waits for the holder to touch the file
_STALE_SECONDS = 60.0  # the limit for `status`, which cannot wait and so must compare two machines' clocks
_PAUSE_SECONDS = 0.1
_TRIES = 3  # `status` holds the lock for an instant to test it, which must not make a start fail
_NO_FLOCK = " (without flock)"
_CLOCK_ERROR_SECONDS = 5.0


class LockHolder(NamedTuple):
    """The process that holds a run's lock or a mirror's lease. Its `str` goes into the lock file."""

    pid: int
    host: str

    @classmethod
    def this_process(cls) -> Self:
        return cls(os.getpid(), socket.gethostname())

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.match(r"process (\d{1,9}) on (\S+)", text)
        return cls(int(match[1]), match[2]) if match else None

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, last_seen: float) -> bool | None:
        """Returns None for another machine's process. One begun after `last_seen` merely reuses the pid."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            began_before = process.create_time() <= last_seen + _CLOCK_ERROR_SECONDS
            return began_before and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class _LockFile(NamedTuple):
    """The lock file's text, and when its holder was last known to be alive."""

    text: str
    last_seen: float

    @classmethod
    def of(cls, run: RunDirectory) -> "_LockFile":
        text, touched = _read(run.lock)
        return cls(text, max(touched, _read(run.status)[1]))  # older releases write only the status

    def holder_is_alive(self) -> bool | None:
        """Returns None if this machine cannot tell."""
        holder = LockHolder.parse(self.text)
        return holder and holder.is_alive(self.last_seen)


@contextmanager
def lock_run(run: RunDirectory, on_replaced: Callable[[LmstreamError], None]) -> Iterator[bool]:
    """Holds the run's lock for the block, and yields whether the file system supports `flock`.

    A background thread calls `on_replaced` if another process takes the run over.
    """
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        stream = run.lock.open("a+")
    except OSError as error:
        cause = f"cannot write to {run.path}: {error.strerror}"
        if disk.is_full(error) or disk.is_unavailable(error):
            raise LmstreamError(cause, "check the mount and the space there, and run again") from None
        raise InputError(cause, "set `run` to a writable folder") from None
    with stream:
        descriptor = stream.fileno()
        has_flock = _acquire(run, descriptor)
        for request in (run.stop_request, run.save_request):
            request.unlink(missing_ok=True)  # meant for an earlier process
        # The time tells two containers apart that have the same name and process id.
        text = f"{LockHolder.this_process()}{'' if has_flock else f' since {datetime.now()}{_NO_FLOCK}'}"
        with suppress(OSError):  # on a full disk, error messages just cannot name the holder
            os.truncate(descriptor, 0)
            os.write(descriptor, f"{text}\n".encode())
            os.fsync(descriptor)  # or other machines may not see it for many seconds
        if not has_flock:
            time.sleep(_PAUSE_SECONDS)  # if two processes start together, the last to write wins
        if (written := _last_holder(run)) and written != text and not has_flock:
            raise _busy_error(run, written)

        def touch() -> None:
            with suppress(OSError, MemoryError):
                # An empty file also means a takeover, by a process that has already ended.
                if (name := _last_holder(run)) in (None, text, written):
                    os.utime(descriptor)
                else:
                    on_replaced(_takeover_error(run, name))

        try:
            with repeating(touch, _TOUCH_SECONDS, "lock"):
                yield has_flock
        finally:
            if not has_flock and _last_holder(run) == text:
                with suppress(OSError):
                    os.truncate(descriptor, 0)


def is_locked(run: RunDirectory) -> bool:
    try:
        with mount_errors_explained(run.lock), run.lock.open() as stream:
            if try_lock(stream.fileno(), shared=True) is LockResult.BUSY:
                return True
    except FileNotFoundError:
        return False
    if not (current := _LockFile.of(run)).text.endswith(_NO_FLOCK):
        return False
    alive = current.holder_is_alive()
    return time.time() - current.last_seen < _STALE_SECONDS if alive is None else alive


def live_holder(run: RunDirectory) -> LockHolder | None:
    """Returns the process named in the lock file, unless it is dead or has not touched the file lately."""
    current = _LockFile(*_read(run.lock))
    is_recent = time.time() - current.last_seen < _STALE_SECONDS
    return LockHolder.parse(current.text) if is_recent and current.holder_is_alive() is not False else None


def _acquire(run: RunDirectory, descriptor: int) -> bool:
    """Waits until the run is free, and returns whether it got a `flock`. Raises if the run stays held."""
    first, deadline, tries = _LockFile.of(run), time.monotonic() + _SILENCE_SECONDS, 0
    while True:
        lock = try_lock(descriptor)
        current = _LockFile.of(run)
        tries += 1
        if lock is LockResult.TAKEN and not current.text.endswith(_NO_FLOCK):
            return True
        if lock is LockResult.UNSUPPORTED and not current.text:
            return False
        # A restarted container has the same host name and pid as its previous process.
        is_another = LockHolder.parse(current.text) != LockHolder.this_process()
        is_active = current != first or (is_another and current.holder_is_alive())
        # A holder writes its name just after it takes the lock, so an empty file means that it just started.
        if tries > _TRIES and (is_active or not current.text):
            raise _busy_error(run, current.text)
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_SECONDS)
    if lock is LockResult.BUSY:
        # Never break the lock: a holder that is only disconnected would go on writing when it came back.
        raise LmstreamError(
            f"{run.lock} is still locked by {current.text}, which shows no sign of life",
            "a network file system frees a dead process's lock after a while, so run again",
            f"if the lock stays and that process is gone, delete {run.lock}",
        )
    return lock is LockResult.TAKEN


def _busy_error(run: RunDirectory, holder: str) -> RunBusyError:
    return RunBusyError(
        f"{run.path} is held by {holder or 'another process'}",
        "watch it with `lmstream status`, or stop that process first",
    )


def _takeover_error(run: RunDirectory, successor: str | None) -> LmstreamError:
    return LmstreamError(
        f"{successor or 'another process'} has taken over {run.path}, so this one leaves without saving",
        "this process was paused or cut off for too long; see where the run is with `lmstream status`",
    )


def _last_holder(run: RunDirectory) -> str | None:
    """Returns the last name written to the lock file, or None if the file cannot be read."""
    text, touched = _read(run.lock)
    return text.rpartition("\n")[2] if touched else None


def _read(path: Path) -> tuple[str, float]:
    try:
        with path.open(errors="replace") as stream:  # opening makes NFS ask its server for the time
            return stream.read().strip(), os.fstat(stream.fileno()).st_mtime
    except OSError:
        return "", 0.0
