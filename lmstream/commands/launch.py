"""`train.processes` on one machine: hands a request to the processes, and brings their outcome back.

All passes through files in a private folder, which a process finds however late it comes up.
"""

import json
import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lmstream import atomic, errors
from lmstream.cluster.launcher import Launcher, count_gpus
from lmstream.commands.changes import Orders, Request, left_to_lmstream
from lmstream.config.schema import settled
from lmstream.errors import InputError, LmstreamError, LostProcessError
from lmstream.run.journal import Journal
from lmstream.run.signals import Signals

REQUEST, STOP, SAVE = "request.json", "stop", "save"


def processes_wanted(orders: Orders, journal: Journal) -> int:
    settings, automatic = orders.config.train, left_to_lmstream(orders.config, journal, orders.changed)
    device = "auto" if "train.device" in automatic else settings.device
    if "train.processes" in automatic:
        return max(1, count_gpus()) if device in ("auto", "cuda") else 1
    if settled(settings.processes) > 1 and device not in ("auto", "cuda", "cpu"):
        raise InputError(
            f"train.device={device} is one device, and train.processes is {settings.processes}",
            "set train.device=auto; CUDA_VISIBLE_DEVICES chooses among GPUs",
        )
    return settled(settings.processes)


def leave_outcome(folder: Path, rank: int, error: LmstreamError) -> None:
    atomic.write_file(folder / f"outcome-{rank:05d}", json.dumps([errors.kind_of(error), str(error)]), False)


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    folder: Path

    @classmethod
    @contextmanager
    def prepared(cls, request: Request, processes: int) -> Iterator["Launch"]:
        with tempfile.TemporaryDirectory(prefix="lmstream-", ignore_cleanup_errors=True) as name:
            (Path(name) / REQUEST).write_text(request.to_json())
            yield cls(Launcher(processes, Path(name) / "logs"), Path(name))

    def run(self, signals: Signals) -> None:
        """Raises what the processes raised."""

        def pass_on_signals() -> None:
            if signals.stop_reason and not (self.folder / STOP).exists():
                atomic.write_file(self.folder / STOP, signals.stop_reason, durable=False)
            if signals.save_wanted:
                signals.save_wanted = False
                (self.folder / SAVE).touch()

        # -P keeps the working directory, which may hold anything, off the import path.
        worker = ["-P", "-m", "lmstream.commands.worker", str(self.folder), str(os.getpid())]
        codes = self.launcher.run(worker, pass_on_signals)
        remedy = "start the job again: it resumes by itself"
        if killed := [
            f"process {rank} was killed by {_signal(-code)}" for rank, code in codes.items() if code < 0
        ]:
            raise LostProcessError(*killed, remedy)
        for outcome in sorted(self.folder.glob("outcome-*"))[:1]:
            raise errors.of_kind(*json.loads(outcome.read_bytes()))
        if codes:
            raise LostProcessError(
                *(f"process {rank} exited with {code}" for rank, code in codes.items()), remedy
            )


def _signal(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
