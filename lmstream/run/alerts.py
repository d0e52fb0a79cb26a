"""Runs `notify.command`, in the background, so that neither its delay nor its failure stops training."""

import os
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from lmstream.formats import to_json
from lmstream.run.status import Status

_TIMEOUT_SECONDS = 60
# Kills its process group when its input closes: when we say so, or when we die, even by SIGKILL.
_LIFELINE = ["/bin/sh", "-c", "read _; kill -s KILL 0"]


class Alerts:
    def __init__(self, command: str | None, warn: Callable[[str], None]) -> None:
        self._command = command
        self._warn = warn
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="alerts")

    def send(self, event: str, status: Status) -> None:
        if self._command:
            self._thread.submit(
                self._deliver, self._command, event, to_json({"event": event, **asdict(status)})
            )

    def wait(self) -> None:
        self._thread.shutdown()

    def _deliver(self, command: str, event: str, message: str) -> None:
        try:
            failure = _run(command, event, message)
        except subprocess.TimeoutExpired:
            failure = f"it took over {_TIMEOUT_SECONDS} seconds"
        except (OSError, ValueError) as error:
            failure = str(error)
        if failure:
            self._warn(f"notify.command failed at the {event}: {failure}")


def _run(command: str, event: str, message: str) -> str | None:
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    # Not a pipe for its errors: a process that it leaves behind would hold that open.
    with (
        subprocess.Popen(_LIFELINE, stdin=subprocess.PIPE, process_group=0) as lifeline,
        tempfile.TemporaryFile() as errors,
    ):
        code = subprocess.run(
            command,
            shell=True,
            input=f"{message}\n".encode(),
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=environment | {"LMSTREAM_EVENT": event},
            process_group=lifeline.pid,
            timeout=_TIMEOUT_SECONDS,
        ).returncode
        errors.seek(0)
        said = errors.read(300).decode(errors="replace").strip()
    return f"exit code {code}. {said}".strip() if code else None
