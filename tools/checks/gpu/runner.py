"""Runs checks, each in a process of its own and within a time limit, and keeps their report up to date."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from lmstream.base import atomic
from tools.checks.gpu.check import Check, Machine, Trial
from tools.checks.gpu.child import SHOW_STACK, CheckFailedError, Child, SkippedError

PART_SECONDS = 465  # leaves time to install the wheels and to clean up, within 8 minutes
MOST_DISK_BYTES = 50 * 10**9

_POLL_SECONDS = 0.1
_STACK_SECONDS = 0.5
_KEPT_CHARACTERS = 8000
_SHOWN_CHARACTERS = 400


@dataclass
class Result:
    """A check's entry in the report."""

    outcome: Literal["not run", "running", "ok", "failed", "skipped"] = "not run"
    summary: str = ""
    seconds: float = 0
    disk_gigabytes: float = 0  # the most that its folder was seen to hold
    figures: dict[str, object] = field(default_factory=dict)
    traceback: str = ""
    output: str = ""  # the end of what a failed check printed


@dataclass(frozen=True)
class Report:
    """The results so far. The file always holds a whole report."""

    path: Path
    machine: Machine
    versions: Mapping[str, str | None]
    checks: dict[str, Result] = field(default_factory=dict)

    def write(self) -> None:
        checks = {name: asdict(result) for name, result in self.checks.items()}
        document = {"machine": asdict(self.machine), "versions": self.versions, "checks": checks}
        atomic.write_file(self.path, json.dumps(document, indent=2) + "\n", durable=False)

    def update(self, name: str, result: Result) -> None:
        self.checks[name] = result
        self.write()
        if result.outcome != "running":
            summary = " ".join(result.summary.split())[:_SHOWN_CHARACTERS]
            print(f"{name} ({result.seconds:.0f}s) {result.outcome}: {summary}", flush=True)

    def names(self, outcome: str) -> list[str]:
        return [name for name, result in self.checks.items() if result.outcome == outcome]


class _Running:
    """A check's process and folder."""

    def __init__(self, check: Check, machine: Machine, scratch: Path, deadline: float) -> None:
        self.check = check
        self._started = time.monotonic()
        self._trial = Trial(machine, Path(tempfile.mkdtemp(dir=scratch)), deadline)
        self._output = self._trial.folder / "output.txt"
        self._output.touch()
        self._disk_bytes = 0
        work = partial(_work, check, self._trial, self._output)
        self._child = Child(work, self._trial.folder, machine.start_method)

    def poll(self) -> Result | None:
        """Returns the result once there is one. By then the processes and the folder are gone."""
        self._disk_bytes = max(self._disk_bytes, _bytes_in(self._trial.folder))
        if self._disk_bytes >= MOST_DISK_BYTES:
            return self.stop(f"it took {MOST_DISK_BYTES / 1e9:g} GB of disk")
        if self._child.process.is_alive():
            return self.stop("it did not end in time") if time.monotonic() > self._trial.deadline else None
        try:
            return self._finish(Result("ok", self._child.result()))
        except SkippedError as reason:
            return self._finish(Result("skipped", str(reason)))
        except CheckFailedError as failure:
            details = failure.details[-_KEPT_CHARACTERS:]
            return self._finish(Result("failed", failure.summary[:_KEPT_CHARACTERS], traceback=details))

    def stop(self, cause: str) -> Result:
        with suppress(ProcessLookupError):
            os.killpg(self._child.process.pid, SHOW_STACK)
        time.sleep(_STACK_SECONDS)
        return self._finish(Result("failed", cause))

    def _finish(self, result: Result) -> Result:
        self._kill()
        result.seconds = round(time.monotonic() - self._started, 1)
        result.disk_gigabytes = round(self._disk_bytes / 1e9, 2)
        result.figures = self._trial.figures()
        if result.outcome == "failed":
            result.output = self._output.read_text(errors="replace")[-_KEPT_CHARACTERS:]
        shutil.rmtree(self._trial.folder, ignore_errors=True)
        return result

    def _kill(self) -> None:
        """The group holds the orphans too. torchrun's workers leave it, and are found as descendants."""
        process = self._child.process
        descendants = psutil.Process(process.pid).children(recursive=True) if process.is_alive() else []
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        for each in [process, *descendants]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.join(10)  # the next check needs its GPU memory
        psutil.wait_procs(descendants, 3)


def run_part(checks: Sequence[Check], report: Report, deadline: float, jobs: int, time_factor: float) -> None:
    """Starts the checks in order, side by side where they allow it. At the deadline, none is left running."""
    machine = report.machine
    waiting = list(checks)
    running: list[_Running] = []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        try:
            while running or (waiting and time.monotonic() < deadline):
                others = [each.check for each in running]
                if waiting and time.monotonic() < deadline and _may_start(waiting[0], others, machine, jobs):
                    check = waiting.pop(0)
                    limit = min(deadline, time.monotonic() + check.seconds * time_factor)
                    running.append(_Running(check, machine, Path(scratch), limit))
                    report.update(check.name, Result("running"))
                    continue
                time.sleep(_POLL_SECONDS)
                for each in list(running):
                    if result := each.poll():
                        running.remove(each)
                        report.update(each.check.name, result)
        finally:
            for each in running:
                report.update(each.check.name, each.stop("it was stopped"))
    for check in waiting:
        report.update(check.name, Result("not run", "the part's time was up"))


def _may_start(check: Check, others: Sequence[Check], machine: Machine, jobs: int) -> bool:
    together = [check, *others]
    fits = machine.small or sum(each.gigabytes for each in together) <= machine.gigabytes
    return not others or (fits and len(together) <= jobs and not any(each.alone for each in together))


def _work(check: Check, trial: Trial, output: Path) -> str:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.stdout = sys.stderr = output.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    if not trial.machine.small and check.gigabytes > trial.machine.gigabytes:
        raise SkippedError(f"it needs a GPU of {check.gigabytes:g} GB")
    if not check.alone:
        _use_one_core()
    return check.function(trial)


def _use_one_core() -> None:
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    # A forked process has read those variables already.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if inductor := sys.modules.get("torch._inductor.config"):
        inductor.compile_threads = 1  # type: ignore[attr-defined]


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
