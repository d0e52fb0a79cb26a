"""The lease that allows only one process at a time to write to a mirror."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from lmstream.base.errors import InputError, LmstreamError, RunBusyError
from lmstream.base.threads import repeating
from lmstream.run.lock import LockHolder
from lmstream.run.mirror.layout import RemoteRun

LEASE = "writer.json"
_RENEW_SECONDS = 15.0
_MAX_MISSED_RENEWALS = 3  # a writer that misses more than this is presumed dead
_STALE_SECONDS = 900.0  # longer than any likely difference between two machines' clocks
_POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.05


class InUseError(InputError):
    """A run with a different name is writing to the mirror."""


class _Writer(NamedTuple):
    """The contents of the lease file."""

    pid: int
    host: str
    run: str
    pid_namespace: str
    token: str
    time: float

    @property
    def holder(self) -> LockHolder:
        return LockHolder(self.pid, self.host)

    def is_alive(self) -> bool | None:
        """Returns None in another pid namespace, since containers can share a host name and a pid."""
        return self.holder.is_alive(self.time) if self.pid_namespace == _pid_namespace() else None


class Lease:
    """A file in the mirror that names its writer, who rewrites it regularly to show that it is alive."""

    def __init__(self, remote: RemoteRun) -> None:
        self._remote = remote
        self._run = str(remote.run.path)
        self._token = os.urandom(8).hex()
        self._watched: tuple[_Writer, float] | None = None  # another writer, and when it was first seen
        self._lock = threading.Lock()

    def wait_until_free(self, info: Callable[[str], None]) -> None:
        """Raises if another process is writing to the mirror. Removes the lease of one that has died."""
        if not (first := self._read()):
            return
        announced = False
        while (other := self._read()) and not self._is_dead(other):
            if other != first or other.is_alive():
                raise self._in_use_error(other)
            if not announced:
                info(f"waiting to see whether {other.holder} still writes to {self._remote.folder.url}")
                announced = True
            time.sleep(min(_POLL_SECONDS, _RENEW_SECONDS))
        if other:
            self._remote.folder.remove(LEASE)

    def take(self, info: Callable[[str], None]) -> None:
        """Takes the lease. If two processes try together, the last to write keeps it and the other raises."""
        self.wait_until_free(info)
        started = time.monotonic()
        self.renew()
        time.sleep(_SETTLE_SECONDS + time.monotonic() - started)
        self.check()

    def renew(self) -> None:
        with self._lock:
            self.check()
            pid, host = LockHolder.this_process()
            writer = _Writer(pid, host, self._run, _pid_namespace(), self._token, time.time())
            self._remote.folder.write(LEASE, json.dumps(writer._asdict()).encode())

    def check(self) -> None:
        """Raises if another process holds the lease, as can happen after this one was long disconnected."""
        if (writer := self._read()) and writer.token != self._token and not self._is_dead(writer):
            raise self._in_use_error(writer)

    def renewing(self) -> AbstractContextManager[None]:
        """Renews the lease on its own thread, as one upload may take many minutes, and then releases it."""
        # The timeout keeps a mirror that hangs from stopping the process's exit.
        return repeating(self._renew_if_ours, _RENEW_SECONDS, "lease", self._release, _RENEW_SECONDS)

    def _renew_if_ours(self) -> None:
        # Only the uploader may retake a lost lease, because it first checks whose run the mirror holds.
        with suppress(Exception):  # the uploader meets the same error, and reports it
            if self._is_ours():
                self.renew()

    def _release(self) -> None:
        with suppress(Exception):  # a lease that is left behind only makes the next start wait
            if self._is_ours():
                self._remote.folder.remove(LEASE)

    def _is_ours(self) -> bool:
        return (writer := self._read()) is not None and writer.token == self._token

    def _read(self) -> _Writer | None:
        content = self._remote.folder.read(LEASE)
        try:
            stored = json.loads(content or b"")
            return _Writer(*(kind(stored[name]) for name, kind in _Writer.__annotations__.items()))
        except (ValueError, TypeError, KeyError):
            return None

    def _is_dead(self, other: _Writer) -> bool:
        alive = other.is_alive()
        left_by_us = alive and (other.pid, other.run) == (os.getpid(), self._run)  # in an earlier `train`
        if alive is False or left_by_us:
            return True
        if not self._watched or self._watched[0] != other:
            self._watched = (other, time.monotonic())
        silence = time.monotonic() - self._watched[1]
        return silence > _MAX_MISSED_RENEWALS * _RENEW_SECONDS or time.time() - other.time > _STALE_SECONDS

    def _in_use_error(self, other: _Writer) -> LmstreamError:
        cause = f"{self._remote.folder.url} is the mirror of {other.run}, which {other.holder} is training"
        if Path(other.run).name == self._remote.run.path.name:
            return RunBusyError(cause, "stop that process first, or set checkpoint.remote to a new folder")
        return InUseError(cause, "give each run a checkpoint.remote of its own")


def _pid_namespace() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:  # not Linux
        return ""
