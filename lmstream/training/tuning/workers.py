"""Runs trials in one long-lived process for each device, and stores their results."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from lmstream.base import atomic, secrets
from lmstream.base.cgroups import usable_cores
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import LostProcessError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.imports import gc_paused, import_transformers
from lmstream.base.run_directory import RunDirectory
from lmstream.base.signals import Signals
from lmstream.engine.distributed.launcher import count_gpus, exit_with_parent
from lmstream.run.console import Console
from lmstream.run.journal import Journal
from lmstream.run.request import ResolvedRequest
from lmstream.run.status import read_stored_status
from lmstream.training.launch.processes import process_count
from lmstream.training.tuning.question import Question
from lmstream.training.tuning.search import OutOfTimeError
from lmstream.training.tuning.trial import RealRun, Result, Trial, miniature

_POLL_SECONDS = 0.25
_LIFETIME = ExitStack()  # of a worker


class Worker(NamedTuple):
    """A process, and the settings that keep its trials on its device."""

    process: ProcessPoolExecutor
    settings: dotted.Settings

    def call(self, function: str, *arguments: Any) -> Future[Any]:
        """By name, so that only the workers import torch."""
        return self.process.submit(_call, function, *arguments)


@contextmanager
def started_workers(config: Config) -> Iterator[list[Worker]]:
    """One for each process of the real run. With train.parallel=fsdp, each trial needs them all."""
    count = process_count(ResolvedRequest(config), Journal.in_memory())
    shared = {"train.batch_size": config.train.batch_size_on(count)}
    devices: list[dotted.Settings] = [{}]
    if count > 1 and config.train.parallel != "fsdp":
        on_gpus = config.train.device != "cpu" and count_gpus()
        names = [f"cuda:{index}" if on_gpus else "cpu" for index in range(count)]
        devices = [{"train.device": name, "train.processes": 1} for name in names]
    context, arguments = multiprocessing.get_context("spawn"), (os.getpid(), len(devices), secrets.in_use())
    workers = [Worker(ProcessPoolExecutor(1, context, _begin, arguments), shared | each) for each in devices]
    try:
        yield workers
    except BrokenProcessPool:
        raise LostProcessError(
            "a trial's process was killed, perhaps for lack of memory", "run the same command again to go on"
        ) from None
    finally:
        for child in multiprocessing.active_children():
            child.terminate()  # a trial saves first
        for worker in workers:
            worker.process.shutdown()


def _begin(parent: int, workers: int, logins: Sequence[secrets.Secret]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # between trials, Ctrl-C would print a traceback
    os.dup2(2, 1)  # standard output is for the result
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))
    secrets.use(logins)
    _LIFETIME.enter_context(exit_with_parent(parent))


def _call(function: str, *arguments: Any) -> Any:
    with gc_paused():
        import_transformers()
        found = resolve_name(f"lmstream.training.tuning.worker:{function}")
    return found(*arguments)


def finished(futures: Sequence[Future[Any]], signals: Signals, meanwhile: Callable[[], None]) -> Future[Any]:
    """Waits for the first to finish. A stop comes before any error that it has caused in a worker."""
    while True:
        done = wait(futures, _POLL_SECONDS, FIRST_COMPLETED).done
        signals.check()
        if done:
            return done.pop()
        meanwhile()


@dataclass
class TrialRunner:
    """Gives each trial a run directory under `folder`, and keeps its result in place of its weights."""

    question: Question
    real: RealRun
    folder: Path
    workers: Sequence[Worker]
    deadline: float  # by time.monotonic
    signals: Signals
    console: Console
    on_result: Callable[[Trial, Result], None]

    def run(self, trials: Sequence[Trial]) -> list[Result]:
        waiting = [trial for trial in trials if not self._result_file(trial).exists()]
        idle, running = list(self.workers), dict[Future[Any], tuple[Trial, Worker]]()

        def show() -> None:
            if time.monotonic() > self.deadline:
                raise OutOfTimeError
            done = len(trials) - len(waiting) - len(running)
            done += sum(self._progress(trial) for trial, _ in running.values())
            self.console.progress(f"trials of {trials[0].steps:,} steps", done / len(trials))

        while waiting or running:
            while waiting and idle:
                trial, worker = waiting.pop(0), idle.pop(0)
                settings = self._settings(trial, worker)
                running[worker.call("run_trial", self.question, self.real, trial, settings)] = trial, worker
            future = finished(list(running), self.signals, show)
            trial, worker = running.pop(future)
            idle.append(worker)
            self._store(trial, future.result())
        return list(map(self._collect, trials))

    def directory(self, trial: Trial) -> RunDirectory:
        return RunDirectory.at(self.folder / trial.name)

    def _settings(self, trial: Trial, worker: Worker) -> dotted.Settings:
        config = miniature(dotted.with_changes(self.question.config, worker.settings), trial, self.real)
        return dotted.settings_of(config) | {"run": str(self.directory(trial).path)}

    def _progress(self, trial: Trial) -> Any:
        return read_stored_status(self.directory(trial)).progress or 0

    def _result_file(self, trial: Trial) -> Path:
        return self.folder / f"{trial.name}.json"

    def _store(self, trial: Trial, result: Result | None) -> None:
        if not result:  # `lmstream stop` has stopped the trial
            self.signals.request_stop("a stop of a trial")
            return self.signals.check()
        document = {"format": RUN_FORMAT, "settings": trial.candidate, "result": asdict(result)}
        atomic.write_file(self._result_file(trial), to_json(document) + "\n")
        self._collect(trial)
        return self.on_result(trial, result)

    def _collect(self, trial: Trial) -> Result:
        """Reads a result, and deletes the trial's weights, as a kill may have prevented that."""
        result = Result.parse(read_document(self._result_file(trial), RUN_FORMAT)["result"])
        run = self.directory(trial)
        for weights in (run.checkpoints, run.base):
            with suppress(FileNotFoundError):
                atomic.remove_folder(weights)
        return result
