"""Kills a run at random while it gets `set`, new files and `finish`, and then replays its journal in peace.

Usage: python -m tools.checks.intervention_storm [--kills 20] [--seed 0] [--processes 1]

The replay starts from a copy of the run's first checkpoint, with the journal that the storm left.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmstream.base.run_directory import RunDirectory
from lmstream.run.control import ControlRequest
from lmstream.run.journal import Journal
from lmstream.run.lock import is_locked
from lmstream.run.records import RecordFile
from lmstream.run.status import read_status
from tools import tiny

Start = Callable[..., Any]  # runs lmstream with these arguments, and returns something like a Popen


@dataclass
class Outcome:
    """What the storm put into the journal, and whether the replay agrees with it."""

    entries: dict[str, int]
    steps: int
    same_batches: bool
    same_weights: bool


def weather(folder: Path, start: Start, kills: int, seed: int, processes: int = 1) -> Outcome:
    run, replay = RunDirectory.at(folder / "storm"), RunDirectory.at(folder / "replay")
    corpus, chance = folder / "followed", random.Random(seed)
    deliver(corpus / "first.txt", tiny.prose(4000))
    settings = [f"model.name={tiny.write_model(folder / 'model')}", f"data.train={corpus}"]
    settings += [f"data.cache={folder / 'cache'}", "data.follow=true", "data.block_size=32"]
    settings += ["train.schedule=wsd", "train.lr=1e-3", "train.precision=fp32", "train.deterministic=true"]
    settings += ["log.every=1", "checkpoint.every=7", "eval.every=20", "eval.blocks=4", "sample.every=off"]
    process = start("train", f"run={run.path}", f"train.processes={processes}", *settings)
    _until(process, lambda: any(run.checkpoints.glob("step-*")))
    _kill(process, run)
    shutil.copytree(run.path, replay.path)

    for number in range(kills):
        deliver(corpus / f"{number}.txt", tiny.prose(chance.randrange(1000, 4000), number + 1))
        process = start("resume", run.path)
        _until(process, lambda: read_status(run).state in ("training", "waiting"))
        changes = {"train.lr": chance.uniform(5e-4, 2e-3), "checkpoint.every": chance.randrange(5, 30)}
        ControlRequest(changes).send(run)
        deliver(corpus / f"{number}-live.txt", tiny.prose(chance.randrange(1000, 4000), -number - 1))
        time.sleep(chance.uniform(0.1, 1.8))  # the run looks for requests and files about once a second
        _kill(process, run)
    ControlRequest(steps=60).send(run)
    process = start("resume", run.path)
    _until(process, lambda: Journal(run).cooldown_after(sys.maxsize) is not None)
    _kill(process, run)
    _complete(start("resume", run.path))

    for name in (run.journal.name, run.config.name):
        shutil.copy(run.path / name, replay.path / name)
    _complete(start("resume", replay.path))
    steps = [RecordFile(each.metrics).of_kind("train") for each in (run, replay)]
    batches = [[(record["batch"], record["lr"], record["loss"]) for record in each] for each in steps]
    weights = [(each.model / "model.safetensors").read_bytes() for each in (run, replay)]
    kinds = Counter[str](event.kind for event in Journal(run).events())
    return Outcome(dict(kinds), len(steps[0]), batches[0] == batches[1], weights[0] == weights[1])


def deliver(path: Path, content: str | bytes) -> None:
    """Adds a file as `rsync -t` does: whole, and with an old time, so that it may join at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent.with_name("partial")
    partial.write_bytes(content.encode() if isinstance(content, str) else content)
    os.utime(partial, (time.time() - 600,) * 2)
    partial.rename(path)


def _until(process: Any, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the run hangs, or has exited: {process.poll()}")
        time.sleep(0.01)


def _kill(process: Any, run: RunDirectory) -> None:
    process.kill()
    process.wait()
    while is_locked(run):  # by the launcher's workers, for a moment
        time.sleep(0.01)


def _complete(process: Any) -> None:
    if code := process.wait():
        raise RuntimeError(f"the run exited {code}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()

    def start(*arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "lmstream", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as folder:
        outcome = weather(Path(folder), start, options.kills, options.seed, options.processes)
    passed = outcome.same_batches and outcome.same_weights
    print(outcome, "ok" if passed else "MISSED", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
