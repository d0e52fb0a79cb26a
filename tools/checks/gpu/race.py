"""Times lmstream and the Trainer in the middle of a long run, each in a process of its own.

Compiling takes far longer than the timed steps, so contenders may warm up side by side. They share a lock
while they do, and each holds it alone for its timed steps.
"""

import faulthandler
import fcntl
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

import torch

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.device.device import Device
from lmstream.run.journal import Journal
from lmstream.run.records import Record
from tools import tiny, tiny_tasks
from tools.benchmarks import contenders
from tools.benchmarks.contenders import Recipe
from tools.benchmarks.speed import write_data
from tools.checks.gpu.check import Trial, expect
from tools.checks.gpu.child import CheckFailedError, Child
from tools.checks.gpu.models import Shape
from tools.checks.gpu.runs import model_folder, shrinkings, warnings_of

OURS, OURS_CHAT, TRAINER, COMPILED_TRAINER = "lmstream", "lmstream, chat", "Trainer", "Trainer, compiled"

_LAP_STEPS = 2
_TIMED_LAPS = 3  # after one that compiles, and one that allocates its memory again
_SECONDS_TO_TIME = {False: 10, True: 55}  # the end of a check that is kept for timed steps, by `together`


@dataclass(frozen=True)
class Race:
    """A model, how it is trained, and who trains it."""

    shape: Shape
    method: str  # a key of contenders.METHODS
    block_size: int
    batch_size: int
    micro_batches: Mapping[str, int | None]  # by contender, in the order of their starts; None is `auto`
    together: bool = False  # whether the contenders warm up side by side


@dataclass(frozen=True)
class Timing:
    """A contender's figures. Only lmstream has the last four."""

    tokens_per_second: float  # the median of the laps
    laps: list[float]
    warm_up_seconds: float
    peak_gigabytes: float
    mfu: float | None = None  # of the card's data sheet
    compiled: bool | None = None
    micro_batch: int | str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Standings:
    """The timing of each contender that finished, and the failure of each that did not."""

    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, CheckFailedError] = field(default_factory=dict)

    def speed(self, name: str) -> float:
        if failure := self.failures.get(name):
            raise CheckFailedError(f"{name} failed: {failure.summary}", failure.details)
        return self.timings[name].tokens_per_second


def run_race(trial: Trial, race: Race) -> Standings:
    if trial.machine.small:
        micro_batches = {name: each and 1 for name, each in race.micro_batches.items()}
        race = replace(
            race, shape=race.shape.small(), block_size=128, batch_size=2, micro_batches=micro_batches
        )
    with trial.timing("write the model and the data"):
        recipe = trial.in_child(partial(_prepare, trial, race))
    standings = Standings()
    started: dict[str, Child[Timing]] = {}
    for name in race.micro_batches:
        started[name] = trial.start(partial(_contend, trial, race, recipe, name))
        if not race.together:
            _collect(trial, name, started.pop(name), standings)
    for name, child in started.items():
        _collect(trial, name, child, standings)
    return standings


def _collect(trial: Trial, name: str, child: Child[Timing], standings: Standings) -> None:
    try:
        standings.timings[name] = child.result()
    except CheckFailedError as error:
        is_late = child.process.exitcode == -signal.SIGALRM
        failure = CheckFailedError("it did not warm up in time") if is_late else error
        standings.failures[name] = failure
        trial.record(name, {"failed": failure.summary[:1000], "traceback": failure.details[-4000:]})


def _prepare(trial: Trial, race: Race) -> Recipe:
    machine = trial.machine
    with _shared_lock(trial):
        model = str(race.shape.write(model_folder(trial), machine.device))
    text, tokens = write_data(trial.folder, model, 4 * race.batch_size, race.block_size)
    return Recipe(
        model=model,
        text=text,
        tokens=tokens,
        folder="",
        block_size=race.block_size,
        batch_size=race.batch_size,
        micro_batch=race.batch_size,
        precision=machine.half,
        device=machine.device,
        steps=_LAP_STEPS * (2 + _TIMED_LAPS),
        finishes=False,
        method=race.method,
        offline=True,
    )


@contextmanager
def _shared_lock(trial: Trial) -> Iterator[IO[str]]:
    """All checks of a part have the same lock. The system frees it if a process dies."""
    with (trial.folder.parent / "gpu.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield lock


class _Timed(BaseException):
    """Ends a contender's run. It is no Exception, so that lmstream does not save first."""


@dataclass
class _Stopwatch:
    """Is told of the end of each lap. After the first, it waits until it has the GPU to itself."""

    device: str
    lock: IO[str]
    started: float = field(default_factory=time.perf_counter)
    ends: list[tuple[float, int]] = field(default_factory=list)  # the time, and the tokens so far

    def end_lap(self, tokens: int) -> None:
        torch.get_device_module(self.device).synchronize()
        self.ends.append((time.perf_counter(), tokens))
        if len(self.ends) == 1:
            signal.alarm(0)
            torch.cuda.empty_cache()
            fcntl.flock(self.lock, fcntl.LOCK_UN)
            fcntl.flock(self.lock, fcntl.LOCK_EX)
        if len(self.ends) == 2 + _TIMED_LAPS:
            raise _Timed

    def timing(self) -> Timing:
        pairs = zip(self.ends[1:], self.ends[2:], strict=False)
        laps = [round((more - tokens) / (end - start), 1) for (start, tokens), (end, more) in pairs]
        peak = contenders.peak_bytes(self.device) / 1e9
        return Timing(statistics.median(laps), laps, round(self.ends[0][0] - self.started, 1), round(peak, 2))


def _contend(trial: Trial, race: Race, recipe: Recipe, name: str) -> Timing:
    # One that never warms up would keep all the others from their timed steps.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(max(1, int(trial.deadline - time.monotonic() - _SECONDS_TO_TIME[race.together])))
    recipe = replace(recipe, folder=str(trial.folder / name.replace(", ", "-")))
    micro_batch = race.micro_batches[name]
    with _shared_lock(trial) as lock:
        stopwatch = _Stopwatch(recipe.device, lock)
        if name in (OURS, OURS_CHAT):
            timing = _time_lmstream(recipe, micro_batch, name == OURS_CHAT, stopwatch)
        else:
            recipe = replace(recipe, micro_batch=micro_batch or recipe.batch_size)
            timing = _time_trainer(replace(recipe, compiled_trainer=name == COMPILED_TRAINER), stopwatch)
    trial.record(name, asdict(timing))
    return timing


def _time_trainer(recipe: Recipe, stopwatch: _Stopwatch) -> Timing:
    def on_step(step: int) -> None:
        if step % _LAP_STEPS == 0:
            stopwatch.end_lap(step * recipe.batch_size * recipe.block_size)

    # It would spread its batch over every GPU that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    Device.choose(recipe.device, recipe.precision).make_current()  # with lmstream's allocator settings
    backend = "inductor"
    if recipe.device == "cpu":
        backend = "eager"  # only traces the model: generating code would take minutes, and says nothing
        sys.modules["fla"] = None  # type: ignore[assignment]  # transformers 5.17 would give it CPU tensors
    with suppress(_Timed):
        contenders.run_trainer(recipe, on_step, backend)
    return stopwatch.timing()


def _time_lmstream(recipe: Recipe, micro_batch: int | None, chat: bool, stopwatch: _Stopwatch) -> Timing:
    records: list[Record] = []

    def on_record(record: Record) -> None:
        records.append(record)
        stopwatch.end_lap(record["tokens"])

    settings = contenders.lmstream_settings(recipe)
    settings |= {"train.micro_batch": micro_batch or "auto", "log.every": _LAP_STEPS, "eval.blocks": 0}
    if chat:
        settings |= {"task": "chat", "data.train": str(_write_conversations(recipe))}
    with suppress(_Timed):
        lmstream.train(lmstream.load_config(None, settings), callbacks=[on_record])
    losses = [each["loss"] for each in records]
    # A step that gives NaN can be as fast as any. Only a loss scale may make one be skipped.
    skipped = records[-1]["skipped_steps"] and recipe.precision != "fp16"
    expect(None not in losses and not skipped, f"it did not train; its losses were {losses}")
    run = RunDirectory.at(recipe.folder)
    picked = Journal(run).config.train
    timing = stopwatch.timing()
    last = records[-1]
    # By the wall clock, as the speed is, so that the time between steps counts too.
    mfu = (
        last["datasheet_mfu"] and last["datasheet_mfu"] * timing.tokens_per_second / last["tokens_per_second"]
    )
    return replace(
        timing,
        mfu=mfu,
        compiled=picked.compile is True,
        micro_batch=picked.micro_batch,
        warnings=[*warnings_of(run), *(f"out of memory: {each}" for each in shrinkings(run))],
    )


def _write_conversations(recipe: Recipe) -> Path:
    """Several share a block. The replies are most of the text, as tokens without a loss would be cheaper."""
    chance = random.Random(0)
    longest = recipe.block_size // 10  # words, of about three tokens each

    def conversation(seed: int) -> dict[str, object]:
        words = chance.randint(longest // 8, longest)
        question = {"role": "user", "content": tiny.prose(1 + words // 10, -seed)}
        return {"messages": [question, {"role": "assistant", "content": tiny.prose(words, seed)}]}

    path = Path(f"{recipe.folder}.jsonl")
    path.write_text(tiny_tasks.as_lines(map(conversation, range(10 * recipe.steps * recipe.batch_size))))
    return path
