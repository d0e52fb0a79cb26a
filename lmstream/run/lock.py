"""One process a run.

The kernel drops a `flock` when its holder dies. A network file system may keep it for longer, or have
none, so the holder also touches the lock file every second, as a sign of life.
"""
# MERGED: """The process that holds a run or a mirror, as it writes itself down for others."""

import fcntl
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from lmstream import disk
from lmstream.disk import mount_errors_explained
from lmstream.errors import InputError, LmstreamError, RunBusyError
from lmstream.run.directory import RunDirectory

_TOUCH_SECONDS = 1.0
_SILENCE_SECONDS = 10.0  # how long a start watches for a sign of life
_STALE_SECONDS = 60.0  # for `status`, which cannot wait, and so compares two machines' clocks
_PAUSE_SECONDS = 0.1
_TRIES = 3  # `status` holds the lock for an instant to test it, which must not turn a start away
_NO_FLOCK = " (without flock)"
_CLOCK_ERROR_SECONDS = 5.0


class LockHolder(NamedTuple):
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
        """None if it is on another machine. A process that began after `last_seen` only has the same id."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            began_before = process.create_time() <= last_seen + _CLOCK_ERROR_SECONDS
            return began_before and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class _Record(NamedTuple):
    """The lock file's content, and when its holder last showed life."""

    text: str
    last_seen: float

    @classmethod
    def of(cls, run: RunDirectory) -> "_Record":
        text, touched = _read(run.lock)
        return cls(text, max(touched, _read(run.status)[1]))  # older releases write only the status

    def holder_is_alive(self) -> bool | None:
        """None if that cannot be seen from this machine."""
        holder = LockHolder.parse(self.text)
        return holder and holder.is_alive(self.last_seen)


@contextmanager
def lock_run(run: RunDirectory, on_replaced: Callable[[LmstreamError], None]) -> Iterator[bool]:
    """Yields whether the file system has locks.

    Another thread calls `on_replaced` if the run is taken over.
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
        has_flock = _wait_for_turn(run, descriptor)
        for request in (run.stop_request, run.save_request):
            request.unlink(missing_ok=True)  # meant for an earlier process
        # The time tells two containers apart that have the same name and process id.
        text = f"{LockHolder.this_process()}{'' if has_flock else f' since {datetime.now()}{_NO_FLOCK}'}"
        with suppress(OSError):  # a full disk costs only the name in the message
            os.truncate(descriptor, 0)
            os.write(descriptor, f"{text}\n".encode())
            os.fsync(descriptor)  # or other machines may not see it for many seconds
        if not has_flock:
            time.sleep(_PAUSE_SECONDS)  # of two that start together, the last to write goes on
        if (written := _last_name(run)) and written != text and not has_flock:
            raise _busy(run, written)

        def show_life() -> None:
            # A successor that has already ended leaves the file empty.
            if (name := _last_name(run)) in (None, text, written):
                os.utime(descriptor)
            else:
                on_replaced(_replaced(run, name))

        try:
            with _repeating(show_life):
                yield has_flock
        finally:
            if not has_flock and _last_name(run) == text:
                with suppress(OSError):
                    os.truncate(descriptor, 0)


def is_locked(run: RunDirectory) -> bool:
    try:
        with mount_errors_explained(run.lock), run.lock.open() as stream:
            if _try(stream.fileno(), fcntl.LOCK_SH) is False:
                return True
    except FileNotFoundError:
        return False
    if not (record := _Record.of(run)).text.endswith(_NO_FLOCK):
        return False
    alive = record.holder_is_alive()
    return time.time() - record.last_seen < _STALE_SECONDS if alive is None else alive


def live_holder(run: RunDirectory) -> LockHolder | None:
    """The process that the lock file names, if it has touched that lately and is not known to be dead."""
    record = _Record(*_read(run.lock))
    is_recent = time.time() - record.last_seen < _STALE_SECONDS
    return LockHolder.parse(record.text) if is_recent and record.holder_is_alive() is not False else None


def _wait_for_turn(run: RunDirectory, descriptor: int) -> bool:
    """Returns whether it has a `flock`. Raises if another process has the run."""
    first, deadline, tries = _Record.of(run), time.monotonic() + _SILENCE_SECONDS, 0
    while True:
        locked, record, tries = _try(descriptor, fcntl.LOCK_EX), _Record.of(run), tries + 1
        if (locked and not record.text.endswith(_NO_FLOCK)) or (locked is None and not record.text):
            return bool(locked)
        # A container that is started again has its last process's name and id.
        is_another = LockHolder.parse(record.text) != LockHolder.this_process()
        shows_life = record != first or (is_another and record.holder_is_alive())
        # A holder names itself just after it takes the lock, so one without a name has only begun.
        if tries > _TRIES and (shows_life or not record.text):
            raise _busy(run, record.text)
        if time.monotonic() > deadline:
            break
        time.sleep(_PAUSE_SECONDS)
    if locked is False:
        # Never broken from here: a holder that is only cut off would go on writing when it came back.
        raise LmstreamError(
            f"{run.lock} is still locked by {record.text}, which shows no sign of life",
            "a network file system frees a dead process's lock after a while, so run again",
            f"if the lock stays and that process is gone, delete {run.lock}",
        )
    return bool(locked)


@contextmanager
def _repeating(show_life: Callable[[], None]) -> Iterator[None]:
    ended = threading.Event()

    def touch() -> None:
        while not ended.wait(_TOUCH_SECONDS):
            with suppress(OSError, MemoryError):
                show_life()

    thread = threading.Thread(target=touch, name="lock", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _busy(run: RunDirectory, holder: str) -> RunBusyError:
    return RunBusyError(
        f"{run.path} is held by {holder or 'another process'}",
        "watch it with `lmstream status`, or stop that process first",
    )


def _replaced(run: RunDirectory, successor: str | None) -> LmstreamError:
    return LmstreamError(
        f"{successor or 'another process'} has taken over {run.path}, so this one leaves without saving",
        "this process was paused or cut off for too long; see where the run is with `lmstream status`",
    )


def _last_name(run: RunDirectory) -> str | None:
    """The last holder that wrote itself down. None if the lock file cannot be read."""
    text, touched = _read(run.lock)
    return text.rpartition("\n")[2] if touched else None


def _read(path: Path) -> tuple[str, float]:
    try:
        with path.open(errors="replace") as stream:  # opening makes NFS ask its server for the time
            return stream.read().strip(), os.fstat(stream.fileno()).st_mtime
    except OSError:
        return "", 0.0


def _try(descriptor: int, kind: int) -> bool | None:
    """None on a file system without locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # SMB says that it is locked with EACCES
        return False
    except OSError:
        return None
    return True
