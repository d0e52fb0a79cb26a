"""`stop`: asks a live run to save and stop, and waits until it has."""

from lmstream.base.errors import LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.console import Console
from lmstream.run.describe import describe_checkpoint, describe_death, describe_stop
from lmstream.run.lock import is_locked
from lmstream.run.status import LIVE_STATES, next_status, read_status, send_request


def stop(run: RunDirectory, console: Console) -> None:
    status = before = read_status(run)
    if status.state not in LIVE_STATES:
        return console.info(f"{run.path} is not running: it is {status.state}")
    console.info(f"asking {run.path} to save and stop")
    send_request(run.stop_request)
    while (status := next_status(run)).pid == before.pid and (status.state in LIVE_STATES or is_locked(run)):
        pass
    if status.pid != before.pid and status.state not in LIVE_STATES:  # it ended before writing a status
        return console.info(f"ended during start-up, so nothing was lost; {describe_checkpoint(status)}")
    if status.state in ("failed", "dead"):
        raise LmstreamError(
            f"{run.path} did not stop cleanly", status.error or f"its process {describe_death(status)}"
        )
    how = describe_stop(status) if status.state == "stopped" else f"{status.state} at step {status.step:,}"
    return console.info(f"{how}; {describe_checkpoint(status)}")
