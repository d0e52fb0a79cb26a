"""The thread that keeps watch over a live run, whatever the training thread is stuck in."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty

import psutil

from lmstream import phrases
from lmstream.run.folder_watcher import FOLDER_GONE
from lmstream.run.live import LiveRun
from lmstream.run.report import describe_briefly, describe_stopping
from lmstream.run.systemd import notify_systemd
from lmstream.run.time_limit import MAX_TIME

BY_COMMAND = "lmstream stop"
_BEAT_SECONDS = 0.5
_REAL_TRANSFER = 1 << 15  # bytes a beat; well above what the status and the bars come to
_STOP_EXTENSION = "EXTEND_TIMEOUT_USEC=300000000"


class Heartbeat:
    def __init__(self, live: LiveRun, stall_seconds: float) -> None:
        self._live, self._run, self._reporter = live, live.directory, live.reporter
        self._process = psutil.Process()
        self._stall_seconds = stall_seconds
        self._advanced = time.monotonic()
        self._signs = (0, self._transferred())
        self._stopping = False
        self._ended = threading.Event()

    @contextmanager
    def beating(self) -> Iterator[None]:
        self._reporter.update(stall_seconds=self._stall_seconds, progress_time=time.time(), stalled=False)
        self._take_stop_request()  # it may have come while the run was being opened
        thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._ended.set()
            self._live.signals.wake_ups.put(None)
            thread.join()
            self._run.stop_request.unlink(missing_ok=True)

    def _beat(self) -> None:
        while self._wait():
            with suppress(OSError, MemoryError):  # both pass, and the watch must outlast them
                self._take_requests()
                self._look_for_progress()
                self._reporter.flush()
                notify_systemd(f"STATUS={describe_briefly(self._reporter.status)}")

    def _wait(self) -> bool:
        """For the next beat, or a signal to stop. Returns whether to go on."""
        with suppress(Empty):
            self._live.signals.wake_ups.get(timeout=_BEAT_SECONDS)
        return not self._ended.is_set()

    def _take_stop_request(self) -> None:
        # Files, not signals: they also reach a run on another machine, or in a container.
        if self._run.stop_request.exists():
            self._live.signals.request_stop(BY_COMMAND)

    def _take_requests(self) -> None:
        reporter, signals = self._reporter, self._live.signals
        self._take_stop_request()
        if self._run.save_request.exists():
            signals.save_wanted = True
            self._run.save_request.unlink()
        if self._live.time_limit.must_stop(reporter.status):
            signals.request_stop(MAX_TIME)
        if self._live.folder.is_gone():
            signals.request_stop(FOLDER_GONE)
        if signals.stop_reason and not self._stopping:
            self._stopping = True
            reporter.update(stop_reason=signals.stop_reason)
            reporter.write_status(durable=False)
            notify_systemd("STOPPING=1")
            reporter.info(describe_stopping(reporter.status))

    def _look_for_progress(self) -> None:
        reporter, now = self._reporter, time.monotonic()
        (work_count, transferred), self._signs = self._signs, (reporter.work_count, self._transferred())
        # Saves and downloads are single library calls; moving bytes is how they show that they are alive.
        transferring = (
            reporter.status.state in ("starting", "saving") and self._signs[1] - transferred > _REAL_TRANSFER
        )
        if self._signs[0] != work_count or transferring:
            self._advanced = now
            reporter.update(progress_time=time.time(), stalled=False)
            reporter.set_warning("stall", None)
            notify_systemd("WATCHDOG=1", *([_STOP_EXTENSION] if self._stopping else []))
        elif now - self._advanced > self._stall_seconds and not reporter.status.stalled:
            reporter.update(stalled=True)
            reporter.alert("stall")
            doing = reporter.status.activity or reporter.status.state
            reporter.set_warning(
                "stall", f"no progress for {phrases.duration(now - self._advanced)}, in: {doing}"
            )

    def _transferred(self) -> int:
        if not psutil.LINUX:
            return 0
        try:
            counters = self._process.io_counters()
        except (psutil.Error, AttributeError, OSError):  # a kernel may be built without them
            return 0
        return counters.read_chars + counters.write_chars + counters.read_bytes
