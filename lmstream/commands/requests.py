"""`stop` and `save`: ask a live run, and wait for its answer."""

import time
from pathlib import Path

from lmstream.errors import InputError, LmstreamError
from lmstream.run.console import Console
from lmstream.run.directory import RunDirectory
from lmstream.run.lock import is_locked
from lmstream.run.report import describe_checkpoint, describe_death, describe_stop, resume_command
from lmstream.run.status import LIVE_STATES, Status, read_status

_POLL_SECONDS = 0.1


def stop(run: RunDirectory, console: Console) -> None:
    status = asked = read_status(run)
    if status.state not in LIVE_STATES:
        return console.info(f"{run.path} is not running: it is {status.state}")
    console.info(f"asking {run.path} to save and stop")
    _ask(run.stop_request)
    while (status := _await(run)).pid == asked.pid and (status.state in LIVE_STATES or is_locked(run)):
        pass
    if status.pid != asked.pid and status.state not in LIVE_STATES:  # it never wrote a status of its own
        return console.info(f"ended during start-up, so nothing was lost; {describe_checkpoint(status)}")
    if status.state in ("failed", "dead"):
        raise LmstreamError(
            f"{run.path} did not stop cleanly", status.error or f"its process {describe_death(status)}"
        )
    how = describe_stop(status) if status.state == "stopped" else f"{status.state} at step {status.step:,}"
    return console.info(f"{how}; {describe_checkpoint(status)}")


def save(run: RunDirectory, console: Console) -> None:
    status = asked = read_status(run)
    if status.state not in LIVE_STATES:
        raise InputError(
            f"{run.path} is not running: it is {status.state}", f"start it with {resume_command(run.path)}"
        )
    console.info(f"asking {run.path} to save when its step ends")
    _ask(run.save_request)
    while (
        status.saves_requested == asked.saves_requested
        and status.state in LIVE_STATES
        and status.pid == asked.pid
        and not status.write_error
    ):
        status = _await(run)
    if status.write_error:
        raise LmstreamError(f"{run.path} cannot say whether it saved", status.write_error)
    if status.save_error or status.state in ("failed", "dead") or status.pid != asked.pid:
        raise LmstreamError(
            f"{run.path} did not save", status.save_error or status.error or "its process vanished"
        )
    console.info(
        f"saved {status.checkpoint}"
        if status.checkpoint
        else "there is nothing to save before the first step"
    )


def _ask(request: Path) -> None:
    try:
        request.touch()
    except OSError as error:
        raise InputError(
            f"cannot write {request}: {error.strerror}",
            "send the process SIGTERM to stop, or SIGUSR1 to save",
        ) from None


def _await(run: RunDirectory) -> Status:
    time.sleep(_POLL_SECONDS)
    status = read_status(run)
    if status.stalled:
        raise LmstreamError(
            f"{run.path} is stalled, and does not answer", f"end it with: kill -KILL {status.pid}"
        )
    return status
