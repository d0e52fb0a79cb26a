"""One writer a mirror. The writer names itself in a file there, and rewrites it as a sign of life."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from lmstream.errors import InputError, LmstreamError, RunBusyError
from lmstream.mirror.layout import RemoteRun
from lmstream.run.lock import LockHolder

LEASE = "writer.json"
_RENEW_SECONDS = 15.0
_SILENT_RENEWALS = 3  # a writer that misses so many is taken for dead
_STALE_SECONDS = 900.0  # more than two machines' clocks differ by
_POLL_SECONDS = 1.0
_SETTLE_SECONDS = 0.05


class InUseError(InputError):
    """A run of another name is writing to the mirror."""


class _Writer(NamedTuple):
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
        """None if that cannot be seen from here: containers can share a host's name and a process id."""
        return self.holder.is_alive(self.time) if self.pid_namespace == _pid_namespace() else None


class Lease:
    def __init__(self, remote: RemoteRun) -> None:
        self._remote = remote
        self._run = str(remote.run.path)
        self._token = os.urandom(8).hex()
        self._watched: tuple[_Writer, float] | None = None  # another's lease, and when it was first seen
        self._lock = threading.Lock()

    def wait_until_free(self, info: Callable[[str], None]) -> None:
        """Raises if another process is writing there. Clears the lease of one that has died."""
        if not (first := self._read()):
            return
        said = False
        while (other := self._read()) and not self._is_dead(other):
            if other != first or other.is_alive():
                raise self._refusal(other)
            if not said:
                info(f"waiting to see whether {other.holder} still writes to {self._remote.folder.url}")
                said = True
            time.sleep(min(_POLL_SECONDS, _RENEW_SECONDS))
        if other:
            self._remote.folder.remove(LEASE)

    def take(self, info: Callable[[str], None]) -> None:
        """Of two processes that take it together, the last to write keeps it, and the other raises."""
        self.wait_until_free(info)
        started = time.monotonic()
        self.renew()
        time.sleep(_SETTLE_SECONDS + time.monotonic() - started)
        self.check()

    def renew(self) -> None:
        with self._lock:
            self.check()
            writer = _Writer(
                *LockHolder.this_process(), self._run, _pid_namespace(), self._token, time.time()
            )
            self._remote.folder.write(LEASE, json.dumps(writer._asdict()).encode())

    def check(self) -> None:
        """Raises if another process has it, as after this one was cut off for long."""
        if (writer := self._read()) and writer.token != self._token and not self._is_dead(writer):
            raise self._refusal(writer)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Renews it on a thread of its own, since one upload may take many minutes."""
        ended = threading.Event()

        def keep() -> None:
            while not ended.wait(_RENEW_SECONDS):
                with suppress(Exception):  # the uploader meets the same trouble, and reports it
                    # Once replaced, only the uploader may take it again: it first checks whose run is there.
                    if self._is_ours():
                        self.renew()
            with suppress(Exception):  # a lease that stays costs the next start only a wait
                if self._is_ours():
                    self._remote.folder.remove(LEASE)

        thread = threading.Thread(target=keep, name="lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join(_RENEW_SECONDS)  # a mirror that hangs must not keep the process from ending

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
        return silence > _SILENT_RENEWALS * _RENEW_SECONDS or time.time() - other.time > _STALE_SECONDS

    def _refusal(self, other: _Writer) -> LmstreamError:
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
