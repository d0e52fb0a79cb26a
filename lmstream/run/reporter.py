"""Reports a live run's progress: on the console, in train.log, in status.json and to `notify.command`."""

import copy
import errno
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

from lmstream.base.formats import to_json
from lmstream.base.run_directory import RunDirectory
from lmstream.base.secrets import Secret
from lmstream.run.console import Console, timestamped
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.status import Status, StatusMarker, status_text

_RECENT_WARNINGS = 5
_TIMEOUT_SECONDS = 60
# Kills its process group when its stdin closes, which also happens if this process dies, even by SIGKILL.
_GROUP_KILLER = ["/bin/sh", "-c", "read _; kill -s KILL 0"]


class Alerts:
    """Sends events to `notify.command` one at a time, each with the run's status as JSON on stdin."""

    def __init__(self, command: Secret | None, warn: Callable[[str], None]) -> None:
        self._command = command
        self._warn = warn
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="alerts")

    def send(self, event: str, status: Status) -> None:
        if self._command:
            message = to_json({"event": event, **asdict(status)})
            self._executor.submit(self._deliver, self._command, event, message)

    def wait(self) -> None:
        self._executor.shutdown()

    def _deliver(self, command: Secret, event: str, message: str) -> None:
        try:
            failure = _run_command(command, event, message)
        except subprocess.TimeoutExpired:
            failure = f"it took over {_TIMEOUT_SECONDS} seconds"
        except (OSError, ValueError) as error:
            failure = str(error)
        if failure:
            self._warn(f"notify.command failed at the {event}: {failure}")


class StatusReporter:
    """Owns a live run's Status, and passes messages, warnings and progress on to the user."""

    def __init__(
        self,
        run: RunDirectory,
        status: Status,
        console: Console,
        check_stop: Callable[[], None],
        notify: Secret | None,
        log_writer: BufferedLogWriter,
    ) -> None:
        self.status = console.status = status
        self.console = console
        self.work_count = 0  # rises whenever work makes progress; the heartbeat uses it to detect a stall
        self.on_write_error: Callable[[OSError], None] = lambda error: None
        self._run, self._check_stop, self._log_writer = run, check_stop, log_writer
        self._alerts = Alerts(notify, partial(self.warn, topic="notify"))
        self._warnings: dict[str, str] = {}
        self._write_lock = threading.Lock()
        self._warning_lock = threading.RLock()
        self._may_have_marker = True
        self._status_lock = threading.RLock()
        status.begin_process(os.getpid())
        status.save_error = None
        status.warnings = []

    @contextmanager
    def updating(self) -> Iterator[Status]:
        """For fields that belong together, so that status.json never has some of them without the others."""
        with self._status_lock:
            yield self.status

    def set_state(self, state: str, activity: str | None = None) -> None:
        """Sets the run's state, and writes status.json immediately."""
        self.work_count += 1
        with self.updating() as status:
            status.state = state
            status.activity = activity
            status.activity_progress = None
        self.console.progress(activity or state, None)
        self.write_status()

    @contextmanager
    def in_state(self, state: str, spent_on: str) -> Iterator[None]:
        """Sets the state for the duration of the block, and adds the time to `status.seconds[spent_on]`."""
        before = self.status.state
        self.set_state(state)
        try:
            with self.timing(spent_on):
                yield
        finally:
            self.set_state(before)

    @contextmanager
    def timing(self, kind: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.status.seconds[kind] += time.monotonic() - started

    def progress(self, activity: str, fraction: float) -> None:
        """Shows how far the current activity has got. Raises StopRequested if a stop was requested."""
        self._check_stop()
        self.work_count += (activity, fraction) != (self.status.activity, self.status.activity_progress)
        with self.updating() as status:
            status.activity = activity
            status.activity_progress = fraction
        self.console.progress(activity, fraction)

    def info(self, text: str) -> None:
        """Writes a message to train.log and the console."""
        self.log_to_file(text)
        self.console.info(text)

    def routine(self, text: str) -> None:
        """Like `info`, but a terminal omits the message, because its progress bars show the same."""
        self.log_to_file(text)
        self.console.routine(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """Logs and prints a warning. The status keeps the latest on each topic, and the run's last few."""
        with self._warning_lock:
            earlier = [each for each in self.status.recent_warnings if each["text"] != text]
            self.status.recent_warnings = [*earlier, {"time": time.time(), "text": text}][-_RECENT_WARNINGS:]
            self.store_warning(topic or text, text)
        self.log_to_file(f"warning: {text}")
        self.console.warn(text)

    def set_warning(self, topic: str, text: str | None, alert: str | None = None) -> None:
        """Warns once when a lasting condition begins, and keeps it in the status until `text` is None."""
        if text and topic not in self._warnings:
            self.warn(text, topic)
            if alert:
                self.alert(alert)
        self.store_warning(topic, text)

    def alert(self, event: str) -> None:
        """Sends the event and the current status to `notify.command`, in the background."""
        self._alerts.send(event, self._snapshot())

    def log_to_file(self, text: str) -> None:
        self._log_writer.append(self._run.log, timestamped(text).encode())

    def keep_alive(self) -> None:
        """Tells the stall check that work is advancing. Unlike `progress`, it never raises for a stop."""
        self.work_count += 1

    def write_status(self, durable: bool = True) -> None:
        """Writes status.json. If that fails, leaves a StatusMarker instead."""
        with self._write_lock:
            self.status.time = time.time()
            now, folder = self._snapshot(), self._run.path
            if error := self._log_writer.replace(self._run.status, status_text(now), durable):
                progressed = now.progress_time or time.time()
                marker = StatusMarker(now.state, now.step, os.getpid(), error.errno or errno.EIO, progressed)
                marker.leave(folder)
            elif self._may_have_marker:
                StatusMarker.clear(folder)
            self._may_have_marker = bool(error)

    def flush(self) -> None:
        """Retries failed log writes, writes status.json, and warns while any write is still failing."""
        self._log_writer.retry()
        self.write_status(durable=False)  # an fsync would queue behind a checkpoint's
        failure = self._log_writer.failure
        if failure and "log" not in self._warnings:
            self.on_write_error(failure.error)
        cause = f"cannot write {failure.path}: {failure.error.strerror}; trying again" if failure else None
        self.set_warning("log", cause)

    def close(self) -> None:
        self._alerts.wait()
        self.flush()
        self.write_status()

    def store_warning(self, topic: str, text: str | None) -> None:
        """Sets the topic's warning in the status, or removes it if `text` is None. It prints nothing."""
        with self._warning_lock:
            self._warnings = {key: value for key, value in (self._warnings | {topic: text}).items() if value}
            self.status.warnings = list(self._warnings.values())

    def _snapshot(self) -> Status:
        with self._status_lock:
            return copy.copy(self.status)


def _run_command(command: Secret, event: str, message: str) -> str | None:
    """Runs the command. Returns a description of its failure, or None if it succeeded."""
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    # stderr goes to a file, because a process that the command leaves behind would hold a pipe open.
    with (
        subprocess.Popen(_GROUP_KILLER, stdin=subprocess.PIPE, process_group=0) as group_killer,
        tempfile.TemporaryFile() as errors,
    ):
        code = subprocess.run(
            command.reveal(),
            shell=True,
            input=f"{message}\n".encode(),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=environment | {"LMSTREAM_EVENT": event},
            process_group=group_killer.pid,
            timeout=_TIMEOUT_SECONDS,
        ).returncode
        errors.seek(0)
        stderr = command.redact_from(errors.read(1 << 16).decode(errors="replace"))[:300].strip()
    return f"exit code {code}. {stderr}".strip() if code else None
