"""Runs `notify.command` in the background, so that a slow or failing command cannot stop training."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from lmstream.formats import to_json
from lmstream.run.status import Status

_TIMEOUT_SECONDS = 60
# Kills its process group when its stdin closes, which also happens if this process dies, even by SIGKILL.
_GROUP_KILLER = ["/bin/sh", "-c", "read _; kill -s KILL 0"]


class Alerts:
    """Sends events to `notify.command` one at a time, each with the run's status as JSON on stdin."""

    def __init__(self, command: str | None, warn: Callable[[str], None]) -> None:
        self._command = command
        self._warn = warn
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="alerts")

    def send(self, event: str, status: Status) -> None:
        if self._command:
            message = to_json({"event": event, **asdict(status)})
            self._executor.submit(self._deliver, self._command, event, message)

    def wait(self) -> None:
        self._executor.shutdown()

    def _deliver(self, command: str, event: str, message: str) -> None:
        try:
            failure = _run_command(command, event, message)
        except subprocess.TimeoutExpired:
            failure = f"it took over {_TIMEOUT_SECONDS} seconds"
        except (OSError, ValueError) as error:
            failure = str(error)
        if failure:
            self._warn(f"notify.command failed at the {event}: {failure}")


def _run_command(command: str, event: str, message: str) -> str | None:
    """Runs the command. Returns a description of its failure, or None if it succeeded."""
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    # stderr goes to a file, because a process that the command leaves behind would hold a pipe open.
    with (
        subprocess.Popen(_GROUP_KILLER, stdin=subprocess.PIPE, process_group=0) as group_killer,
        tempfile.TemporaryFile() as errors,
    ):
        code = subprocess.run(
            command,
            shell=True,
            input=f"{message}\n".encode(),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=environment | {"LMSTREAM_EVENT": event},
            process_group=group_killer.pid,
            timeout=_TIMEOUT_SECONDS,
        ).returncode
        errors.seek(0)
        stderr = errors.read(300).decode(errors="replace").strip()
    return f"exit code {code}. {stderr}".strip() if code else None
