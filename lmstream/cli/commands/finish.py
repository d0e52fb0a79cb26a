"""`finish`: has a run cool down, evaluate and export. A live run is asked, and a stopped one is resumed."""

import math
import time
from dataclasses import asdict
from typing import Any

from lmstream.base.config import dotted, values
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.run.console import Console
from lmstream.run.control import ControlRequest, pending_requests
from lmstream.run.describe import describe_cooldown
from lmstream.run.events import Cooldown
from lmstream.run.journal import Journal
from lmstream.run.request import Request
from lmstream.run.status import LIVE_STATES, Status, next_status, read_status
from lmstream.training.launch.launch import launch
from lmstream.training.launch.resolve import edited_config


def finish(
    run: RunDirectory, steps: int | None, duration: str | None, wait: bool, console: Console
) -> dict[str, Any]:
    """Returns the run's status. With `wait`, it returns only when a live run has ended."""
    if steps and duration:
        raise InputError("--steps and --in both set the length of the cool-down", "give one of them")
    if duration is not None and not values.duration_seconds(duration):
        raise InputError(
            f"--in cannot be {duration}", "give a duration with its unit, such as 90s, 45m or 8h"
        )
    deadline = time.time() + values.duration_seconds(duration) if duration else None
    request = ControlRequest(steps=steps, deadline=deadline)
    if read_status(run).state in LIVE_STATES and _ask_live_run(run, request, console):
        return asdict(_wait_for_end(run, console) if wait else read_status(run)) | {"exit_code": 0}
    journal = Journal(run)
    has_ended = read_status(run).state == "finished"
    is_finished = has_ended and not dotted.differences(journal.config, edited_config(run, journal))
    if is_finished and (steps or duration):
        console.warn("the run has ended, so nothing is trained; to train on, set a greater train.steps first")
    if not is_finished and not _is_under_way(run, request):
        _replace_earlier(run, request)
    try:
        with Signals().installed(ignore_afterwards=True) as signals:
            return launch(Request(run, None), signals)
    except InputError:
        request.remove(run)  # a refused start changes nothing
        raise


def _ask_live_run(run: RunDirectory, request: ControlRequest, console: Console) -> bool:
    """Returns False if the run ended before it took the request."""
    if _is_under_way(run, request):
        console.info(f"{run.path} is cooling down already; --steps or --in changes the length")
        return True
    _replace_earlier(run, request)
    console.info(f"asking {run.path} to finish")
    if isinstance(answer := request.wait_for_answer(run), Cooldown):
        console.info(f"{describe_cooldown(answer)}; the model will be in {run.model}")
    return bool(answer)


def _is_under_way(run: RunDirectory, request: ControlRequest) -> bool:
    """Whether the run was told the same before. Repeating the command after a kill then changes nothing."""
    journal = Journal(run)
    if request.deadline or not (cooldown := journal.cooldown_after(math.inf)):
        return False
    edited = dotted.differences(journal.config, edited_config(run, journal))  # a new length cancels it
    return request.steps in (None, cooldown.steps) and edited.keys().isdisjoint(
        dotted.keys_with(Trait.LENGTH)
    )


def _replace_earlier(run: RunDirectory, request: ControlRequest) -> None:
    for earlier in pending_requests(run):
        if not earlier.settings:
            earlier.remove(run)
    request.send(run)


def _wait_for_end(run: RunDirectory, console: Console) -> Status:
    while (status := next_status(run)).state in LIVE_STATES:
        pass
    if status.state != "finished":
        cause = status.error or "it goes on cooling down when it is resumed"
        raise LmstreamError(f"{run.path} has not finished: it is {status.state}", cause)
    console.info(f"finished at step {status.step:,}; the model is in {run.model}")
    return status
