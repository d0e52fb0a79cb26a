"""Runs trials in one long-lived process for each device, and stores their results."""

import gc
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
from lmstream.base.errors import InputError, LmstreamError, LostProcessError, kind_of, of_kind
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.imports import gc_is_frozen, gc_paused, import_transformers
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
        # The first call starts the process, in which an early Ctrl-C would print a traceback.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            return self.process.submit(_call, function, *arguments)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def started_workers(config: Config, signals: Signals) -> Iterator[list[Worker]]:
    """One for each process of the real run."""
    count = process_count(ResolvedRequest(config), Journal.in_memory())
    shared: dotted.Settings = {"train.batch_size": config.train.batch_size_on(count)}
    shared |= {"train.processes": 1, "train.parallel": "auto"}
    devices: list[dotted.Settings] = [{}] * count
    if count > 1 and config.train.device != "cpu" and count_gpus():
        devices = [{"train.device": f"cuda:{index}"} for index in range(count)]
    os.environ["PYTHONSAFEPATH"] = "1"  # keeps the working directory off the workers' import path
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
            child.terminate() if signals.stop_reason else child.kill()  # a stopped trial saves first
        for worker in workers:
            worker.process.shutdown()


def _begin(parent: int, workers: int, logins: Sequence[secrets.Secret]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # between trials, Ctrl-C would print a traceback
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    os.dup2(2, 1)  # standard output is for the result
    if workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // workers)))
    secrets.use(logins)
    _LIFETIME.enter_context(exit_with_parent(parent))


def _call(function: str, *arguments: Any) -> Any:
    with gc_paused():
        import_transformers()
        found = resolve_name(f"lmstream.training.tuning.worker:{function}")
    if not gc_is_frozen():  # each trial ends with collections, which would pass over all of torch
        gc.freeze()
    try:
        return found(*arguments)
    except LmstreamError as error:  # some of its subclasses cannot be pickled
        raise of_kind(kind_of(error), str(error)) from None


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
    _text: str = ""  # what the first trial was scored on

    def run(self, trials: Sequence[Trial]) -> list[Result]:
        waiting = [trial for trial in trials if not self._result_file(trial).exists()]
        idle, running = list(self.workers), dict[Future[Any], tuple[Trial, Worker]]()

        def show() -> None:
            if time.monotonic() > self.deadline:
                raise OutOfTimeError
            under_way = sum(self._progress(trial) for trial, _ in running.values())
            done = len(trials) - len(waiting) - len(running) + under_way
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
        return list(map(self._read, trials))

    def directory(self, trial: Trial) -> RunDirectory:
        return RunDirectory.at(self.folder / trial.name)

    def _settings(self, trial: Trial, worker: Worker) -> dotted.Settings:
        config = miniature(dotted.with_changes(self.question.config, worker.settings), trial, self.real)
        return dotted.settings_of(config) | {"run": str(self.directory(trial).path)}

    def _progress(self, trial: Trial) -> float:
        return read_stored_status(self.directory(trial)).progress or 0

    def _result_file(self, trial: Trial) -> Path:
        return self.folder / f"{trial.name}.json"

    def _store(self, trial: Trial, result: Result | None) -> None:
        if not result:  # `lmstream stop` has stopped the trial
            self.signals.request_stop("a stop of a trial")
            return self.signals.check()
        self._check_text(result)
        document = {"format": RUN_FORMAT, "settings": trial.candidate, "result": asdict(result)}
        atomic.write_file(self._result_file(trial), to_json(document) + "\n")
        delete_weights(self.directory(trial))
        return self.on_result(trial, result)

    def _read(self, trial: Trial) -> Result:
        result = Result.parse(read_document(self._result_file(trial), RUN_FORMAT)["result"])
        self._check_text(result)
        return result

    def _check_text(self, result: Result) -> None:
        self._text = self._text or result.text
        if result.text not in ("", self._text):
            raise InputError(
                "the corpus has changed since the first trial, so the trials cannot be compared",
                f"delete {self.folder}, and tune on files that stay as they are",
            )


def delete_weights(run: RunDirectory) -> None:
    for weights in (run.checkpoints, run.base):
        with suppress(FileNotFoundError):
            atomic.remove_folder(weights)
