"""`train.processes` on one machine: hands a request to the processes, and brings their outcome back."""

import json
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmstream import atomic, errors
from lmstream.config.schema import resolved_int
from lmstream.distributed.launcher import Launcher, count_gpus
from lmstream.errors import InputError, LmstreamError, LostProcessError
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.request import Request, ResolvedRequest, automatic_settings
from lmstream.run.signals import Signals
from lmstream.run.status import Status, read_stored_status

REQUEST = "request.json"
_REMEDY = "start the job again: it resumes by itself"


def processes_wanted(resolved: ResolvedRequest, journal: Journal) -> int:
    settings, automatic = (
        resolved.config.train,
        automatic_settings(resolved.config, journal, resolved.changed),
    )
    device = "auto" if "train.device" in automatic else settings.device
    if "train.processes" in automatic:
        return max(1, count_gpus()) if device in ("auto", "cuda") else 1
    if resolved_int(settings.processes) > 1 and device not in ("auto", "cuda", "cpu"):
        raise InputError(
            f"train.device={device} is one device, and train.processes is {settings.processes}",
            "set train.device=auto; CUDA_VISIBLE_DEVICES chooses among GPUs",
        )
    return resolved_int(settings.processes)


def leave_outcome(folder: Path, rank: int, outcome: LmstreamError | dict[str, Any]) -> None:
    """An error, or the status."""
    told = [errors.kind_of(outcome), str(outcome)] if isinstance(outcome, LmstreamError) else outcome
    with suppress(OSError):  # over weeks, a temporary folder may be cleaned away; status.json has it too
        atomic.write_file(folder / f"outcome-{rank:05d}", json.dumps(told), durable=False)


@dataclass(frozen=True)
class LocalProcesses:
    launcher: Launcher
    folder: Path

    @classmethod
    @contextmanager
    def prepared(cls, request: Request, processes: int) -> Iterator["LocalProcesses"]:
        with tempfile.TemporaryDirectory(prefix="lmstream-", ignore_cleanup_errors=True) as name:
            (Path(name) / REQUEST).write_text(request.to_json())
            yield cls(Launcher(processes, Path(name) / "logs"), Path(name))

    def run(self, run: RunDirectory, signals: Signals) -> Status:
        """Raises what the processes raised."""
        # -P keeps the working directory, which may hold anything, off the import path.
        worker = ["-P", "-m", "lmstream.launch.worker", str(self.folder), str(os.getpid())]
        codes = self.launcher.run(worker, signals)
        if killed := [
            f"process {rank} was killed by {_signal(-code)}" for rank, code in codes.items() if code < 0
        ]:
            raise LostProcessError(*killed, _REMEDY)
        outcomes = [json.loads(path.read_bytes()) for path in sorted(self.folder.glob("outcome-*"))]
        if error := next((each for each in outcomes if isinstance(each, list)), None):
            raise errors.of_kind(*error)
        if codes:
            raise LostProcessError(
                *(f"process {rank} exited with {code}" for rank, code in codes.items()), _REMEDY
            )
        status = Status(**outcomes[0]) if outcomes else read_stored_status(run)
        if status.state == "failed":
            failure = LmstreamError(status.error or "the run failed")
            failure.exit_code = status.exit_code or failure.exit_code
            raise failure
        return status


def _signal(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
