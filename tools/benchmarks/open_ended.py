"""Measures runs with no fixed end.

Usage: python -m tools.benchmarks.open_ended schedule TEXT [--steps 100 200] [KEY=VALUE ...]
       python -m tools.benchmarks.open_ended deadline TEXT [--seconds 600] [KEY=VALUE ...]
       python -m tools.benchmarks.open_ended looking [--files 100000]

schedule  Finishes a fork of one endless wsd run at each length, beside a cosine run of that length.
deadline  Gives a live run `finish --in`, and times it until the process has ended.
looking   Follows a folder of many files, and reads the processor time of the thread that looks for new ones.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

import lmstream
from lmstream.base.run_directory import RunDirectory
from lmstream.run.status import Status, read_status, send_request
from tools import tiny
from tools.checks.intervention_storm import deliver

LMSTREAM = [sys.executable, "-m", "lmstream"]
ENDLESS = ["train.schedule=wsd", "train.epochs=inf"]
COOLDOWN = 0.2


def schedule(folder: Path, options: argparse.Namespace) -> bool:
    common = [*_distilgpt2(folder, options), "train.warmup_steps=10", "eval.every=1000000"]
    forks = {length: round(length * (1 - COOLDOWN)) for length in options.steps}
    trunk = [*ENDLESS, f"train.cooldown={COOLDOWN}", f"checkpoint.milestones={list(forks.values())}"]
    with _live(folder / "trunk", *common, *trunk) as run:
        _await(run, lambda status: status.step > max(forks.values()))
    passed = True
    for length, step in forks.items():
        fork, cosine = folder / f"wsd-{length}", folder / f"cosine-{length}"
        _call("fork", run.path, "--to", fork, "--step", step)
        _call("finish", fork)
        _call("train", f"run={cosine}", *common, f"train.steps={length}")
        ours, theirs = (lmstream.status(each) for each in (fork, cosine))
        base = theirs["first_evaluation"]["loss"]
        loss, reference = ours["evaluation"]["loss"], theirs["evaluation"]["loss"]
        print(f"{ours['step']} steps, from {base:.4f}: wsd {loss:.4f}, cosine {reference:.4f}", end=", ")
        print(f"{loss / reference - 1:+.2%}", flush=True)
        passed &= ours["step"] == length and loss <= 1.01 * reference
    return passed


def deadline(folder: Path, options: argparse.Namespace) -> bool:
    with _live(folder / "run", *_distilgpt2(folder, options), *ENDLESS) as run:
        _await(run, lambda status: status.step > 10)
        asked = time.monotonic()
        _call("finish", run.path, "--in", f"{options.seconds}s", "--wait")
    share, status = (time.monotonic() - asked) / options.seconds, read_status(run)
    print(f"cooled down from step {status.cooldown_from} to {status.step} in {share:.1%} of the time")
    return status.model_step == status.step and 0.8 <= share <= 1


def looking(folder: Path, options: argparse.Namespace) -> bool:
    corpus, text = folder / "corpus", tiny.prose(100)
    for number in range(options.files):
        deliver(corpus / f"{number // 1000}" / f"{number}.txt", f"{number} {text}")
    settings = [f"model.name={tiny.write_model(folder / 'model')}", f"data.train={corpus}", *ENDLESS]
    settings += [f"run={folder}/run", f"data.cache={folder}/cache", "data.follow=true", "data.block_size=32"]
    run, found = RunDirectory.at(folder / "run"), []

    def watch() -> None:
        """Reads the thread's time after each look that finds a file, so that whole periods are compared."""
        try:
            _await(run, lambda status: status.step > 0)
            [thread] = (each for each in threading.enumerate() if each.name == "following")
            for number in range(3):
                deliver(corpus / f"new-{number}.txt", text)
                while f"new-{number}.txt" not in run.journal.read_text():
                    time.sleep(0.5)
                [used] = (each for each in psutil.Process().threads() if each.id == thread.native_id)
                found.append((time.monotonic(), used.user_time + used.system_time))
        finally:
            send_request(run.stop_request)

    threading.Thread(target=watch, daemon=True).start()
    lmstream.train(lmstream.load_config(None, [*settings, "log.every=5m", *options.settings]))
    period, seconds = ((last - first) / 2 for first, last in zip(found[0], found[-1], strict=True))
    print(f"{options.files:,} files: a look of {seconds:.2f} s every {period:.0f} s, {seconds / period:.2%}")
    return seconds / period < 0.01


def _distilgpt2(folder: Path, options: argparse.Namespace) -> list[str]:
    settings = [
        "model.name=distilbert/distilgpt2",
        f"data.train={options.text}",
        f"data.cache={folder}/cache",
    ]
    settings += ["data.block_size=128", "train.batch_size=4", "train.lr=1e-4", "eval.blocks=64"]
    return [*settings, "sample.every=off", "checkpoint.keep=1", *options.settings]


@contextmanager
def _live(path: Path, *settings: str) -> Iterator[RunDirectory]:
    with subprocess.Popen(
        [*LMSTREAM, "train", f"run={path}", *settings], stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield RunDirectory.at(path)
        finally:
            process.terminate()


def _await(run: RunDirectory, condition: Callable[[Status], bool]) -> None:
    while not (run.status.exists() and condition(status := read_status(run))):
        if run.status.exists() and (status := read_status(run)).state in ("failed", "dead"):
            raise RuntimeError(f"the run is {status.state}: {status.error}")
        time.sleep(0.5)


def _call(*arguments: object) -> None:
    subprocess.run([*LMSTREAM, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)


def main() -> int:
    benchmarks = {each.__name__: each for each in (schedule, deadline, looking)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("text", nargs="?")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 200])
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        passed = benchmarks[options.benchmark](Path(folder), options)
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
