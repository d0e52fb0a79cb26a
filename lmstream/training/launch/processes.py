"""Trains in `train.processes` worker processes on this machine, and collects their outcome."""

import json
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmstream.base import atomic, errors
from lmstream.base.errors import InputError, LmstreamError, LostProcessError
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.engine.distributed.launcher import Launcher, count_gpus
from lmstream.run.console import open_console
from lmstream.run.heartbeat import BY_COMMAND
from lmstream.run.journal import Journal
from lmstream.run.request import Request, ResolvedRequest, automatic_settings
from lmstream.run.status import Status, read_stored_status
from lmstream.training.launch.lifecycle import stopped_early

REQUEST = "request.json"
_REMEDY = "start the job again: it resumes by itself"


def process_count(resolved: ResolvedRequest, journal: Journal) -> int:
    settings = resolved.config.train
    automatic = automatic_settings(resolved.config, journal, resolved.changed)
    device = "auto" if "train.device" in automatic else settings.device
    if settings.processes == "auto" or "train.processes" in automatic:
        return max(1, count_gpus()) if device in ("auto", "cuda") else 1
    if settings.processes > 1 and device not in ("auto", "cuda", "cpu"):
        raise InputError(
            f"train.device={device} is one device, and train.processes is {settings.processes}",
            "set train.device=auto; CUDA_VISIBLE_DEVICES chooses among GPUs",
        )
    return settings.processes


def train_in_workers(request: Request, count: int, signals: Signals, unlock: Callable[[], None]) -> Status:
    """Hands the request to `count` new processes. Returns their final status, or raises their error."""
    if request.callbacks:
        raise InputError(
            f"callbacks cannot be passed on to {count} new processes",
            "set train.processes=1, or start your script with torchrun",
        )
    open_console().info(f"starting {count} processes for {request.run.path}")
    with tempfile.TemporaryDirectory(prefix="lmstream-", ignore_cleanup_errors=True) as folder:
        Path(folder, REQUEST).write_text(request.to_json())
        launcher = Launcher(count, Path(folder, "logs"))
        if request.run.stop_request.exists():  # the workers would discard it as an old one
            signals.request_stop(BY_COMMAND)
            return stopped_early(request, signals)
        unlock()  # the workers' rank 0 takes the lock
        # -P keeps the working directory, which may hold anything, off the import path.
        codes = launcher.run(
            ["-P", "-m", "lmstream.training.launch.worker", folder, str(os.getpid())], signals
        )
        return _read_outcome(request.run, Path(folder), codes)


def write_outcome(folder: Path, rank: int, outcome: LmstreamError | dict[str, Any]) -> None:
    """Leaves a worker's error or final status in `folder`, for the process that launched it."""
    document = [errors.kind_of(outcome), str(outcome)] if isinstance(outcome, LmstreamError) else outcome
    with suppress(OSError):  # over weeks, a temporary folder may be cleaned away; status.json has it too
        atomic.write_file(folder / f"outcome-{rank:05d}", json.dumps(document), durable=False)


def _read_outcome(run: RunDirectory, folder: Path, codes: dict[int, int]) -> Status:
    killed = [
        f"process {rank} was killed by {_signal_name(-code)}" for rank, code in codes.items() if code < 0
    ]
    if killed:
        raise LostProcessError(*killed, _REMEDY)
    outcomes = [json.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    if error := next((each for each in outcomes if isinstance(each, list)), None):
        raise errors.of_kind(*error)
    if exited := [f"process {rank} exited with {code}" for rank, code in codes.items()]:
        raise LostProcessError(*exited, _REMEDY)
    status = Status(**outcomes[0]) if outcomes else read_stored_status(run)
    if status.state == "failed":
        failure = LmstreamError(status.error or "the run failed")
        failure.exit_code = status.exit_code or failure.exit_code
        raise failure
    return status


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
