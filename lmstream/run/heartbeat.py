"""A background thread that supervises a live run, even while the training thread is stuck."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Empty

import psutil

from lmstream.base import phrases
from lmstream.run.control import has_requests
from lmstream.run.describe import describe_briefly, describe_stopping
from lmstream.run.live import FOLDER_GONE, MAX_TIME, LiveRun
from lmstream.run.systemd import notify_systemd

BY_COMMAND = "lmstream stop"
_BEAT_SECONDS = 0.5
_MIN_TRANSFER_BYTES = 1 << 15  # per beat; well above what the status and the progress bars write
_STOP_EXTENSION = "EXTEND_TIMEOUT_USEC=300000000"


class Heartbeat:
    """Twice a second, picks up requests, checks for a stall, and writes status.json."""

    def __init__(self, live: LiveRun, stall_seconds: float) -> None:
        self._live, self._run, self._reporter = live, live.directory, live.reporter
        self._process = psutil.Process()
        self._stall_seconds = stall_seconds
        self._last_progress = time.monotonic()
        self._counters = (0, self._io_bytes())  # the work count and the I/O total at the last beat
        self._stopping = False
        self._ended = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._reporter.updating() as status:
            status.stall_seconds = self._stall_seconds
            status.progress_time = time.time()
            status.stalled = False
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
            with suppress(OSError, MemoryError):  # both can be temporary, and this thread must survive them
                self._take_requests()
                self._check_for_stall()
                self._reporter.flush()
                notify_systemd(f"STATUS={describe_briefly(self._reporter.status)}")

    def _wait(self) -> bool:
        """Waits for the next beat or for a stop signal. Returns whether the thread should continue."""
        with suppress(Empty):
            self._live.signals.wake_ups.get(timeout=_BEAT_SECONDS)
        return not self._ended.is_set()

    def _take_stop_request(self) -> None:
        # Requests are files because, unlike signals, files reach a run on another machine or in a container.
        if self._run.stop_request.exists():
            self._live.signals.request_stop(BY_COMMAND)

    def _take_requests(self) -> None:
        reporter, signals = self._reporter, self._live.signals
        self._take_stop_request()
        if self._run.save_request.exists():
            signals.save_wanted = True
            self._run.save_request.unlink()
        signals.has_requests = has_requests(self._run)
        if self._live.time_limit.must_stop(reporter.status):
            signals.request_stop(MAX_TIME)
        if self._live.folder.is_gone():
            signals.request_stop(FOLDER_GONE)
        if signals.stop_reason and not self._stopping:
            self._stopping = True
            reporter.status.stop_reason = signals.stop_reason
            reporter.write_status(durable=False)
            notify_systemd("STOPPING=1")
            reporter.info(describe_stopping(reporter.status))

    def _check_for_stall(self) -> None:
        reporter, now = self._reporter, time.monotonic()
        old_work, old_bytes = self._counters
        new_work, new_bytes = self._counters = (reporter.work_count, self._io_bytes())
        # A save or a download is a single library call, so only its I/O shows that it is making progress.
        may_transfer = reporter.status.state in ("starting", "saving")
        if new_work != old_work or (may_transfer and new_bytes - old_bytes > _MIN_TRANSFER_BYTES):
            self._last_progress = now
            with reporter.updating() as status:
                status.progress_time = time.time()
                status.stalled = False
            reporter.set_warning("stall", None)
            notify_systemd("WATCHDOG=1", *([_STOP_EXTENSION] if self._stopping else []))
        elif now - self._last_progress > self._stall_seconds and not reporter.status.stalled:
            reporter.status.stalled = True
            reporter.alert("stall")
            doing = reporter.status.activity or reporter.status.state
            stalled_for = phrases.duration(now - self._last_progress)
            reporter.set_warning("stall", f"no progress for {stalled_for}, in: {doing}")

    def _io_bytes(self) -> int:
        if not psutil.LINUX:
            return 0
        try:
            counters = self._process.io_counters()
        except (psutil.Error, AttributeError, OSError):  # a kernel may be built without I/O counters
            return 0
        return counters.read_chars + counters.write_chars + counters.read_bytes
