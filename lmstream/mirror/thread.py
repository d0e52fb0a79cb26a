"""Runs the uploader in the background while the run trains."""

import threading
import time
from collections.abc import Callable

from lmstream.mirror.upload import Uploader

_POLL_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 60.0
_FINAL_TRIES = 3


class MirrorThread:
    """Uploads whenever the run has changed, backing off after failures. Each try calls `on_outcome`."""

    def __init__(self, uploader: Uploader, on_outcome: Callable[[Exception | None], None]) -> None:
        self._uploader = uploader
        self._on_outcome = on_outcome
        self._ending = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._upload_until_ended, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, on_progress: Callable[[], None], patience: float) -> Exception | None:
        """Waits for a final upload, and returns any error. Gives up after `patience` idle seconds."""
        self._ending.set()
        traffic, moved, since = self._uploader.remote.folder.traffic, None, time.monotonic()
        while self._thread.is_alive():
            if traffic.value != moved:
                moved, since = traffic.value, time.monotonic()
                on_progress()
            elif time.monotonic() - since > patience:
                return TimeoutError("nothing has moved for train.stall_after")
            self._thread.join(_POLL_SECONDS)
        return self._failure

    def _upload_until_ended(self) -> None:
        pause = _POLL_SECONDS
        while not self._ending.wait(pause):
            self._try(self._upload_if_due)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS) if self._failure else _POLL_SECONDS
        for tries in range(_FINAL_TRIES):
            time.sleep(tries * 2 * _POLL_SECONDS)
            self._try(self._uploader.upload_changes)
            if not self._failure:
                return

    def _upload_if_due(self) -> None:
        if self._failure or self._uploader.is_due:
            self._uploader.upload_changes()

    def _try(self, work: Callable[[], None]) -> None:
        try:
            if self._failure:
                self._uploader.remote.folder.reconnect()
            work()
            self._failure = None
        except Exception as error:  # each remote library has its own
            self._failure = error
        self._on_outcome(self._failure)
