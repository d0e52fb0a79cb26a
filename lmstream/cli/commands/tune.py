"""`tune`: tries settings within a budget, and writes the best of them to a settings file."""

import hashlib
import math
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lmstream.base import atomic, phrases
from lmstream.base.config import dotted
from lmstream.base.config.load import config_from
from lmstream.base.errors import InputError, LmstreamError, RunBusyError, StopRequested
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.locks import LockResult, locked
from lmstream.base.run_directory import RunDirectory, find_runs
from lmstream.base.signals import Signals
from lmstream.data.files.not_text import mark_folder_as_output
from lmstream.run.console import Console
from lmstream.training.launch.lifecycle import disk_errors_explained
from lmstream.training.tuning.budget import Budget, StepBudget, TimeBudget
from lmstream.training.tuning.question import Question
from lmstream.training.tuning.report import (
    describe_candidate,
    describe_ceilings,
    describe_doubts,
    describe_trials,
    trial_records,
)
from lmstream.training.tuning.search import Search
from lmstream.training.tuning.settings_file import check_target, write_choice
from lmstream.training.tuning.trial import RATE, RealRun, Result, Trial, step_size, stretch
from lmstream.training.tuning.workers import TrialRunner, delete_weights, finished, started_workers


def tune(
    given: dotted.Settings,
    name: str | None,
    to: Path,
    budget: str,
    tries: Sequence[str],
    forget: str | None,
    console: Console,
    signals: Signals,
) -> tuple[dict[str, Any], str]:
    """Returns the report's fields, and its text. `name` is that of the settings file, if there is one."""
    started = time.monotonic()
    question = Question.parse(config_from(given, name), tries, budget, forget)
    check_target(to)
    try:
        with disk_errors_explained(), _own_folder(Path(f"{question.config.run}-trials")) as parent:
            search, real, folder = _search(question, parent, started, console, signals)
    except StopRequested:
        raise LmstreamError("tune has stopped, and chose nothing", "run the same command to go on") from None
    records = trial_records(search)
    table = describe_trials(records, "bits per byte" if question.keys_that_change_blocks else "loss")
    best = search.choice
    if search.rounds[-1][0].result.failure:
        remedy = f"give tune a larger --budget, or other values to --try; the trials' logs are in {folder}"
        raise InputError("every trial has failed", *table.splitlines(), remedy)
    with disk_errors_explained():
        write_choice(to, given, question.config, best, real)
    doubts = describe_doubts(search, records)
    report: dict[str, Any] = {
        "best": dict(best),
        "trials": [each | {"run": str(folder / each["name"])} for each in records],
        "ceilings": [{RATE: each.rate, **each.others} for each in search.ceilings],
        "doubts": doubts,
        "run_steps": real.steps,
        "steps": sum(trial.steps for trial in search.trials),
        "seconds": time.monotonic() - started,
    }
    spent = f"{report['steps']:,} steps, {report['steps'] / real.steps:.1%} of the run's {real.steps:,}"
    trials = phrases.count(len(search.trials), "trial")
    lines = [
        f"{trials} took {phrases.duration(report['seconds'])} and {spent}",
        *describe_ceilings(search),
        f"the best is {describe_candidate(best)}",
        *doubts,
        f"train with it: lmstream train {shlex.quote(str(to))}",
    ]
    return report, "\n".join([table, "", *lines])


def _search(
    question: Question, parent: Path, started: float, console: Console, signals: Signals
) -> tuple[Search, RealRun, Path]:
    config = question.config
    with started_workers(config, signals) as workers:
        console.info("measuring the run")
        measuring = workers[0].call("measure_run", question, workers[0].settings)
        real = finished([measuring], signals, lambda: None).result()
        folder = parent / _digest(question, real)
        real, seconds = _as_first_measured(folder, real, time.monotonic() - started)
        console.info(f"the run has {phrases.count(real.steps, 'step')}; its trials are in {folder}")
        budget: Budget = StepBudget(int((question.share or 0) * real.steps + 1e-9))
        if question.seconds:
            budget = TimeBudget(question.seconds - seconds, len(workers), real)
        deadline, on_result = started + (question.seconds or math.inf), partial(_show_result, console)
        runner = TrialRunner(question, real, folder, workers, deadline, signals, console, on_result)
        lowest_rate = max(each.train.min_lr for each in question.configs)
        step_unit = math.lcm(*(step_size(each, real).numerator for each in question.configs))
        limits = (lowest_rate, real.steps, step_unit, question.most_rise)
        search = Search(question.axes, real.rate, *limits, budget, runner.run, partial(stretch, config, real))
        search.search()
    for run in find_runs(folder):  # a kill or the clock may have left some
        delete_weights(RunDirectory.at(run))
    if not search.first_candidates:
        remedy = f"raise --forget, or lower train.min_lr; the trials' logs are in {folder}"
        raise InputError("no rate keeps to --forget", *describe_ceilings(search), remedy)
    if not search.rounds:
        raise InputError(
            f"the budget is too small for {phrases.count(len(search.first_candidates), 'candidate')}",
            f"the run has {phrases.count(real.steps, 'step')} of about {real.step_seconds:.2g} s,"
            f" and a trial takes about {phrases.duration(real.start_seconds)} to start and to score",
            *describe_ceilings(search),
            "raise --budget, or try fewer values",
        )
    return search, real, folder


@contextmanager
def _own_folder(folder: Path) -> Iterator[Path]:
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with locked(folder, wait=False) as lock:
            if lock is LockResult.BUSY:
                raise RunBusyError(f"another tune is using {folder}", "wait for it, or set another `run`")
            mark_folder_as_output(folder)
            yield folder
    except InputError:
        if is_new and not any(find_runs(folder)):
            shutil.rmtree(folder)
        raise


def _digest(question: Question, real: RealRun) -> str:
    """Names the trials' folder, so that only the same question about the same files finds them again."""
    asked = [dotted.settings_of(question.config) | {"run": None}, question.axes, question.most_rise]
    facts = [real.steps, real.batch_size, real.inputs]
    return hashlib.sha256(to_json([*asked, *facts]).encode()).hexdigest()[:12]


def _as_first_measured(folder: Path, real: RealRun, seconds: float) -> tuple[RealRun, float]:
    """The timings decide how long trials are, so a restart keeps the first ones."""
    path = folder / "tune.json"
    if not path.exists():
        folder.mkdir(exist_ok=True)
        atomic.write_file(path, to_json({"format": RUN_FORMAT, "run": asdict(real), "seconds": seconds}))
    stored = read_document(path, RUN_FORMAT)
    return RealRun(**stored["run"]), stored["seconds"]


def _show_result(console: Console, trial: Trial, result: Result) -> None:
    outcome = result.failure or (
        phrases.decimal(result.loss) if result.rise is None else f"forgetting {result.rise:+.1%}"
    )
    console.info(f"{describe_candidate(trial.candidate)}, {phrases.count(trial.steps, 'step')}: {outcome}")
