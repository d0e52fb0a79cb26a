"""The thread that keeps a mirror level while the run trains, and the wait for it at the end."""

import threading
import time
from collections.abc import Callable

from lmstream.mirror.upload import Uploader

_LOOK_SECONDS = 0.25
_LONGEST_PAUSE = 60.0
_LAST_TRIES = 3


class MirrorThread:
    def __init__(self, uploader: Uploader, on_outcome: Callable[[Exception | None], None]) -> None:
        self._uploader = uploader
        self._on_outcome = on_outcome
        self._ending = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._follow, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, on_progress: Callable[[], None], patience: float) -> Exception | None:
        """Catches up for the last time. Returns what kept it from that, if anything did."""
        self._ending.set()
        traffic, moved, since = self._uploader.remote.folder.traffic, None, time.monotonic()
        while self._thread.is_alive():
            if traffic.value != moved:
                moved, since = traffic.value, time.monotonic()
                on_progress()
            elif time.monotonic() - since > patience:
                return TimeoutError("nothing has moved for train.stall_after")
            self._thread.join(_LOOK_SECONDS)
        return self._failure

    def _follow(self) -> None:
        pause = _LOOK_SECONDS
        while not self._ending.wait(pause):
            self._try(self._catch_up_if_due)
            pause = min(2 * pause, _LONGEST_PAUSE) if self._failure else _LOOK_SECONDS
        for tries in range(_LAST_TRIES):
            time.sleep(tries * 2 * _LOOK_SECONDS)
            self._try(self._uploader.catch_up)
            if not self._failure:
                return

    def _catch_up_if_due(self) -> None:
        if self._failure or self._uploader.is_due:
            self._uploader.catch_up()

    def _try(self, work: Callable[[], None]) -> None:
        try:
            if self._failure:
                self._uploader.remote.folder.reconnect()
            work()
            self._failure = None
        except Exception as error:  # each remote library has its own
            self._failure = error
        self._on_outcome(self._failure)
