"""Kills a run at random while it gets `set`, new files and `finish`, and then replays its journal in peace.

Usage: python -m tools.checks.intervention_storm [--kills 20] [--seed 0] [--processes 1] [--remove-text]

The replay starts from a copy of the run's first checkpoint, with the journal that the storm left.
With --remove-text, the run is a mix that loses files and records, and changes its weights. Each record fills
one block and has a number, so the check can also say what became of every one in the first epoch.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.data.loader import Position
from lmstream.data.texts.records import Reason
from lmstream.engine.build import model_spec_for
from lmstream.engine.tasks.build import build_task
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.control import ControlRequest
from lmstream.run.journal import Journal
from lmstream.run.lock import is_locked
from lmstream.run.records import RecordFile
from lmstream.run.status import read_status
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.start.data_pipeline import DataPipeline
from lmstream.training.start.stored_plan import reopen_corpora
from tools import tiny

Start = Callable[..., Any]  # runs lmstream with these arguments, and returns something like a Popen

_SETTINGS = [
    *["train.schedule=wsd", "train.lr=1e-3", "train.precision=fp32", "train.deterministic=true"],
    *["log.every=1", "eval.blocks=4", "sample.every=off", "data.block_size=32"],
]
_FILE_BYTES = 600_000  # over half a piece, so that 33 files make two windows
_GRADES = 20


@dataclass
class Accounts:
    """What became of the first source's records in its first epoch."""

    records: int
    trained: int  # different ones
    repeated: int
    trained_after_removal: int
    held_out: int
    skipped: int  # this and the next are the run's own counts
    left_out: int

    @property
    def add_up(self) -> bool:
        counted = self.trained + self.held_out + self.skipped + self.left_out
        return counted == self.records and not (self.repeated or self.trained_after_removal)


@dataclass
class Outcome:
    """What the storm put into the journal, and whether the replay agrees with it."""

    entries: dict[str, int]
    steps: int
    same_batches: bool
    same_weights: bool
    texts: "Accounts | None" = None

    @property
    def passed(self) -> bool:
        return self.same_batches and self.same_weights and (not self.texts or self.texts.add_up)


def weather(folder: Path, start: Start, kills: int, seed: int, processes: int = 1) -> Outcome:
    run, replay = RunDirectory.at(folder / "storm"), RunDirectory.at(folder / "replay")
    corpus, chance = folder / "followed", random.Random(seed)
    deliver(corpus / "first.txt", tiny.prose(4000))
    settings = [f"model.name={tiny.write_model(folder / 'model')}", f"data.train={corpus}"]
    settings += [f"data.cache={folder / 'cache'}", "data.follow=true", "checkpoint.every=7", "eval.every=20"]
    _begin(start, run, replay, [*settings, f"train.processes={processes}"])

    for number in range(kills):
        deliver(corpus / f"{number}.txt", tiny.prose(chance.randrange(1000, 4000), number + 1))
        process = start("resume", run.path)
        _until(process, lambda: read_status(run).state in ("training", "waiting"))
        changes = {"train.lr": chance.uniform(5e-4, 2e-3), "checkpoint.every": chance.randrange(5, 30)}
        ControlRequest(changes).send(run)
        deliver(corpus / f"{number}-live.txt", tiny.prose(chance.randrange(1000, 4000), -number - 1))
        time.sleep(chance.uniform(0.1, 1.8))  # the run looks for requests and files about once a second
        _kill(process, run)
    return _finish_and_replay(start, run, replay, 60)


def remove_text(
    folder: Path, start: Start, kills: int, seed: int, processes: int = 1, files: int = 66, records: int = 60
) -> Outcome:
    """The first source has so many `files`, each of so many `records`."""
    run, replay = RunDirectory.at(folder / "storm"), RunDirectory.at(folder / "replay")
    chance = random.Random(seed)
    for file in range(files):
        numbers = range(file * records, (file + 1) * records)
        deliver(folder / "first" / f"{file}.jsonl", _records(numbers, _FILE_BYTES // records))
    best = range(files * records * _GRADES - 1, sys.maxsize, _GRADES)[:200]  # none of these is ever removed
    deliver(folder / "second" / "other.jsonl", _records(best, 0))

    def mix(weight: float) -> list[dict[str, Any]]:
        return [{"path": str(folder / "first"), "weight": weight}, {"path": str(folder / "second")}]

    settings = [f"model.name={tiny.write_model(folder / 'model')}", f"data.train={json.dumps(mix(1))}"]
    settings += [f"data.cache={folder / 'cache'}", "data.packing=whole", "train.epochs=inf"]
    settings += ["eval.retain=off", "train.batch_size=3", "checkpoint.every=23", "eval.every=500"]
    _begin(start, run, replay, [*settings, f"train.processes={processes}"])

    exclude: list[str] = []
    for _ in range(kills):
        exclude = [*exclude[chance.random() < 0.3 :], f"{chance.randrange(files)}.jsonl"]  # one may come back
        where = chance.choice([{}, {"grade": f">={chance.randint(1, 3)}"}])
        changes = {"data.exclude": exclude, "data.where": where, "data.train": mix(chance.uniform(0.5, 3))}
        is_live = chance.random() < 0.7
        given = [] if is_live else [f"{key}={json.dumps(value)}" for key, value in changes.items()]
        process = start("resume", run.path, *given)
        _until(process, lambda: read_status(run).state == "training")
        if is_live:
            ControlRequest(changes).send(run)
        end = _last_record(run)["step"] + chance.uniform(0.05, 0.7) * files * records / kills
        _until(process, lambda: _last_record(run)["step"] > end)  # noqa: B023
        _kill(process, run)
    process = start("resume", run.path)
    _until(process, lambda: _last_record(run)["epoch"] > 1)
    past_epoch = _last_record(run)["step"]  # without a checkpoint there, the cool-down could end within it
    _until(process, lambda: CheckpointStore(run.checkpoints).steps()[-1] >= past_epoch)
    _kill(process, run)
    return replace(_finish_and_replay(start, run, replay, 5), texts=_accounts(run, files, records))


def _records(numbers: range, padding: int) -> str:
    """Each text is over half a block, so that it has one to itself, and is no near copy of another."""
    texts = {each: f"<{each}>{random.Random(each).randrange(10**16, 10**17)}" for each in numbers}
    records = ({"text": text, "grade": x % _GRADES, "padding": " " * padding} for x, text in texts.items())
    return "".join(json.dumps(each) + "\n" for each in records)


def _last_record(run: RunDirectory) -> dict[str, Any]:
    return RecordFile(run.metrics).last_logged(sys.maxsize) or {"step": 0, "epoch": 0}


def _accounts(run: RunDirectory, files: int, records: int) -> Accounts:
    """Forms the logged batches again, and reads the numbers in them."""
    journal, eval_set = Journal(run), EvaluationSet.read(run.evaluation_set)
    config, corpora = journal.config, reopen_corpora(run, journal, journal.config.data)
    task = build_task(config, model_spec_for(config))

    def numbers_in(blocks: Any) -> list[int]:
        found = re.findall(r"<(\d+)>", task.spec.tokenizer.decode(blocks["tokens"].ravel().tolist()))
        return [number for number in map(int, found) if number < files * records]

    trained, unwanted, position = list[int](), 0, Position()
    with DataPipeline(corpora, task.encoder, config, no_progress) as pipeline:
        loader = pipeline.loader(eval_set, journal)
        for record in RecordFile(run.metrics).of_kind("train"):
            source, place = loader.source_at(0, position)
            rejected = dict(source.counts.rejected)
            batch = loader.batch_at(position, config.train.batch_size)
            if batch.digest != record["batch"]:
                raise RuntimeError(f"the batch of step {record['step']} cannot be formed again")
            data, position = journal.config_after(record["step"] - 1).data, batch.end
            numbers = numbers_in(batch.arrays)
            trained += numbers[: len(source.take(place, len(numbers)).blocks)]  # up to the epoch's end
            least = int(str(data.where.get("grade", ">=0"))[2:])
            unwanted += sum(f"{x // records}.jsonl" in data.exclude or x % _GRADES < least for x in numbers)
            if position.places[0].epoch:
                break
        else:
            raise RuntimeError("the run has ended within its first epoch")
    in_epoch = [each for each in journal.selections if not Position.parse(each.position).places[0].epoch]
    return Accounts(
        records=files * records,
        trained=len(set(trained)),
        repeated=len(trained) - len(set(trained)),
        trained_after_removal=unwanted,
        held_out=len(numbers_in(eval_set.arrays)),
        skipped=in_epoch[-1].skipped_in_all,
        left_out=records * rejected.get(Reason.EXCLUDED, 0) + rejected.get(Reason.OUTSIDE_WHERE, 0),
    )


def _begin(start: Start, run: RunDirectory, replay: RunDirectory, settings: list[str]) -> None:
    process = start("train", f"run={run.path}", *_SETTINGS, *settings)
    _until(process, lambda: any(run.checkpoints.glob("step-*")))
    _kill(process, run)
    shutil.copytree(run.path, replay.path)


def _finish_and_replay(start: Start, run: RunDirectory, replay: RunDirectory, cooldown: int) -> Outcome:
    ControlRequest(steps=cooldown).send(run)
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
    parser.add_argument("--remove-text", action="store_true")
    options = parser.parse_args()

    def start(*arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "lmstream", *map(str, arguments)]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL)

    with tempfile.TemporaryDirectory() as folder:
        storm = remove_text if options.remove_text else weather
        outcome = storm(Path(folder), start, options.kills, options.seed, options.processes)
    print(outcome, "ok" if outcome.passed else "MISSED", sep="\n")
    return int(not outcome.passed)


if __name__ == "__main__":
    sys.exit(main())
