"""`save`: asks a live run to save a checkpoint, and waits until it has."""

from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.run.console import Console
from lmstream.run.status import LIVE_STATES, next_status, read_status, send_request


def save(run: RunDirectory, console: Console) -> None:
    status = before = read_status(run)
    if status.state not in LIVE_STATES:
        raise InputError(
            f"{run.path} is not running: it is {status.state}", f"start it with {resume_command(run.path)}"
        )
    console.info(f"asking {run.path} to save when its step ends")
    send_request(run.save_request)
    while (
        status.saves_requested == before.saves_requested
        and status.state in LIVE_STATES
        and status.pid == before.pid
        and not status.write_error
    ):
        status = next_status(run)
    if status.write_error:
        raise LmstreamError(f"{run.path} cannot say whether it saved", status.write_error)
    if status.save_error or status.state in ("failed", "dead") or status.pid != before.pid:
        raise LmstreamError(
            f"{run.path} did not save", status.save_error or status.error or "its process vanished"
        )
    if not status.checkpoint:
        return console.info("there is nothing to save before the first step")
    return console.info(f"saved {status.checkpoint}")
