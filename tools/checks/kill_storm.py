"""Kills a run with SIGKILL again and again, and compares it with one that was left alone.

Usage: python -m tools.checks.kill_storm [--kills 100] [--seed 0] [--precision fp32] [--processes 1]
           [--simulated-gpu] [--mixed] [KEY=VALUE ...]

Kills fall in turn within a save, at any moment of training, and now and then during the start. With several
processes, they fall in turn on each of them and on their launcher, and none may be left behind.
With --mixed, a chat model trains on documents and conversations together.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from lmstream.run.records import RecordFile
from tools import tiny, tiny_tasks

STEPS_A_KILL = 16


@dataclass
class Storm:
    kills: int = 0
    during_saves: int = 0
    during_starts: int = 0
    orphans: int = 0
    same_weights: bool = False
    same_batches: bool = False


def weather(
    folder: Path,
    kills: int,
    seed: int,
    precision: str = "fp32",
    processes: int = 1,
    settings: Sequence[str] = (),
    simulated_gpu: bool = False,
    mixed: bool = False,
) -> Storm:
    (folder / "corpus.txt").write_text(tiny.prose(6000))
    modules = ["tests.simulated_cuda", "lmstream"] if simulated_gpu else ["lmstream"]
    command = [
        *(sys.executable, "-m", *modules, "train"),
        f"model.name={tiny.write_model(folder / 'model')}",
        f"data.train={folder / 'corpus.txt'}",
        f"data.cache={folder / 'cache'}",
        f"train.steps={STEPS_A_KILL * (kills + 3)}",
        f"train.precision={precision}",
        *("data.block_size=32", "train.lr=1e-3", "train.micro_batch=3", "train.deterministic=true"),
        *("log.every=1", "checkpoint.every=3", "checkpoint.keep=2", "eval.every=10", "sample.every=25"),
        f"train.processes={processes}",
        *(_mixed_recipe(folder) if mixed else ()),
        *settings,
    ]
    calm, run, storm, chance = folder / "calm", folder / "storm", Storm(), random.Random(seed)
    log = folder / "output.txt"
    with log.open("w") as output:
        launched = time.time()
        subprocess.run([*command, f"run={calm}"], stdout=output, stderr=output, check=True)
        start_seconds = RecordFile(calm / "metrics.jsonl").of_kind("train")[0]["time"] - launched
        for number in range(kills):
            process = subprocess.Popen([*command, f"run={run}"], stdout=output, stderr=output)
            try:
                _await_moment(number, process, run, chance, start_seconds, storm)
            finally:
                family = _kill_one_of(process, number % (processes + 1))
            if process.wait(300) != (1 if family[0].pid != process.pid else -signal.SIGKILL):
                raise RuntimeError(
                    f"start {number + 1} exited {process.returncode}:\n{log.read_text()[-3000:]}"
                )
            storm.orphans += _end_survivors(family)
            storm.kills += 1
            storm.during_saves += _is_saving(run)
        subprocess.run([*command, f"run={run}"], stdout=output, stderr=output, check=True)
    weights = [(each / "model/model.safetensors").read_bytes() for each in (calm, run)]
    steps = [RecordFile(each / "metrics.jsonl").of_kind("train") for each in (calm, run)]
    batches = [[(record["step"], record["batch"], record["loss"]) for record in each] for each in steps]
    storm.same_weights, storm.same_batches = weights[0] == weights[1], batches[0] == batches[1]
    return storm


def _mixed_recipe(folder: Path) -> list[str]:
    chats = folder / "chats.jsonl"
    chats.write_text(tiny_tasks.as_lines(tiny_tasks.conversations(200)))
    return [
        f"model.name={tiny_tasks.write_chat_model(folder / 'chat-model')}",
        f"data.train=[{{path: {folder / 'corpus.txt'}}}, {{path: {chats}, weight: 0.3}}]",
        "data.block_size=128",
    ]


def _kill_one_of(process: subprocess.Popen[bytes], turn: int) -> list[psutil.Process]:
    """Returns the process and its children, the victim first."""
    if process.poll() is not None:
        raise RuntimeError(f"a start exited {process.returncode} by itself")
    launcher = psutil.Process(process.pid)
    family = [launcher, *launcher.children()]
    family.insert(0, family.pop(turn % len(family)))
    family[0].kill()
    return family


def _end_survivors(family: list[psutil.Process]) -> int:
    deadline = time.monotonic() + 10
    while (living := [each for each in family if is_alive(each)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    for each in living:
        each.kill()
    return len(living)


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _await_moment(
    number: int,
    process: subprocess.Popen[bytes],
    run: Path,
    chance: random.Random,
    start_seconds: float,
    storm: Storm,
) -> None:
    launched = time.time()

    def until(condition: Callable[[], bool]) -> None:
        while process.poll() is None and not condition():
            if time.time() > launched + 300:
                raise RuntimeError(f"start {number + 1} hangs")
            time.sleep(0.001)

    def latest() -> int:
        return next((int(record["step"]) for record, _ in RecordFile(run / "metrics.jsonl").backwards()), 0)

    def recording() -> bool:
        return (run / "train.log").exists() and b"tokens/s" in (run / "train.log").read_bytes()[logged:]

    logged = (run / "train.log").stat().st_size if (run / "train.log").exists() else 0
    if number % 5 == 4:
        moment = launched + chance.uniform(0, start_seconds)
        until(lambda: time.time() > moment or recording())
        storm.during_starts += not recording()
        return
    until(recording)
    target = latest() + chance.randrange(STEPS_A_KILL // 2)
    until(lambda: latest() >= target)
    if number % 2 == 0:
        until(lambda: _is_saving(run))
    time.sleep(chance.uniform(0, 0.005 if number % 2 == 0 else 0.03))


def _is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".step-*"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--simulated-gpu", action="store_true", help="train on the tests' simulated device")
    parser.add_argument("--mixed", action="store_true", help="train on documents and conversations")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        storm = weather(
            Path(folder),
            options.kills,
            options.seed,
            options.precision,
            options.processes,
            options.settings,
            options.simulated_gpu,
            options.mixed,
        )
    passed = storm.same_weights and storm.same_batches and not storm.orphans
    print(storm, "ok" if passed else "MISSED", sep="\n")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
