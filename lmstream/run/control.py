"""Sends a request to a live run from another process, and follows the run's status for the answer."""

import time
from pathlib import Path

from lmstream.errors import InputError, LmstreamError
from lmstream.run.directory import RunDirectory
from lmstream.run.status import Status, read_status

_POLL_SECONDS = 0.1


def send_request(request: Path) -> None:
    try:
        request.touch()
    except OSError as error:
        raise InputError(
            f"cannot write {request}: {error.strerror}",
            "send the process SIGTERM to stop, or SIGUSR1 to save",
        ) from None


def next_status(run: RunDirectory) -> Status:
    """Waits briefly, then reads the run's status. Raises if the run is stalled."""
    time.sleep(_POLL_SECONDS)
    status = read_status(run)
    if status.stalled:
        raise LmstreamError(
            f"{run.path} is stalled, and does not answer", f"end it with: kill -KILL {status.pid}"
        )
    return status
