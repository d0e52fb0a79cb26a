"""Measures what a long journal costs a real `lmstream resume`: its start, its peak memory, and a step.

Usage: python -m tools.benchmarks.long_history [--entries 1000 100000] [--repeats 3] [--steps 300]
       [--apart] [--uncached]

The run follows an inbox with a tiny model. Of every 20 entries, one is a `set` of train.lr. Each of the
others is one look of the watcher, which finds that a file has arrived and that the one before it was removed.
With --apart, an arrival and a removal are an entry each, so that half as many files come and go.

The files are real, and the watcher and the journal are lmstream's own. But no step is trained on them: the
checkpoint is moved on to the last file, which is long enough for the steps that are timed. The history is
cached as in a following run, and is as far behind as it can be. With --uncached it is deleted before each
resume, as an upgrade or a restore from the mirror would in effect do.

The resumes of the journals take turns. Times are processor times, which other programs disturb less, and the
least of the repeats counts. It needs Linux.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import lmstream
from lmstream.base.progress import no_progress
from lmstream.base.run_directory import RunDirectory
from lmstream.data.files.listing import list_corpus
from lmstream.data.following.watcher import FileWatcher
from lmstream.data.texts.records import ReadOptions
from lmstream.run.checkpoint_store import StoredPart
from lmstream.run.events import FilesChanged, SettingsChanged
from lmstream.run.journal import Journal
from lmstream.training.corpus_record import ENTRIES_A_SAVE, cache_history
from lmstream.training.start.stored_plan import reopen_corpora
from tools import tiny
from tools.benchmarks.moved_checkpoint import moved_checkpoint
from tools.checks.intervention_storm import deliver

SETTINGS = [
    *["data.follow=true", "train.schedule=wsd", "train.epochs=inf", "train.warmup_steps=0", "train.lr=1e-4"],
    *["data.block_size=32", "train.batch_size=4", "train.device=cpu", "eval.blocks=2", "eval.retain=off"],
    *["log.every=10", "sample.every=off", "eval.every=off"],
]
ENTRIES_A_SET = 20
WARM_STEPS = 20
MOST_GROWTH, MOST_SECONDS = 0.1, 2.0


class Cost(NamedTuple):
    start: float  # seconds until the first record of a step
    step: float  # seconds
    peak: int  # bytes


def write_history(folder: Path, model: Path, entries: int, apart: bool) -> None:
    """Makes the run `folder`/run. It has an entry after each step, and a checkpoint after the last."""
    inbox, run = folder / "inbox", RunDirectory.at(folder / "run")
    deliver(last := inbox / "first.txt", tiny.prose(2000))
    places = [f"run={run.path}", f"model.name={model}", f"data.train={inbox}", f"data.cache={folder}/cache"]
    lmstream.train(lmstream.load_config(None, [*places, *SETTINGS, "train.steps=1"]))
    journal = Journal(run)
    journal.append(SettingsChanged(step=1, settings={"train.steps": None}))
    [corpus] = reopen_corpora(run, journal, journal.config.data).train
    watcher = FileWatcher(corpus.root, corpus.history.known, ReadOptions(), 0, no_progress)
    text, window = tiny.prose(100), 0
    for step in range(3, entries + 1):
        if journal.entries == entries - (ENTRIES_A_SAVE - 1):
            cache_history(run, journal)
        if step % ENTRIES_A_SET == ENTRIES_A_SET // 2:
            rate = {"train.lr": 1e-4 + step * 1e-10}
            journal.append(SettingsChanged(step=step, settings=rate, request=f"{time.time_ns()}-0000"))
            continue
        only_removes = apart and last.exists() and step < entries
        last.unlink(missing_ok=True)
        if not only_removes:
            last = inbox / f"text-{step:08d}.txt"
            deliver(last, f"{step} {text}" if step < entries else tiny.prose(100_000))
        listing = list_corpus("data.train", str(inbox), may_be_empty=True)
        changes = watcher.look(listing.files, time.time())
        assert len(changes.added) == (not only_removes) and not changes.back
        at = (0, window + 1, True)  # the run has used all its text, and waits
        journal.append(FilesChanged(step=step, plan=0, source=0, at=at, **changes.stored()))
        window += len(changes.added)
    with moved_checkpoint(run, entries) as state:
        state[StoredPart.STATE]["position"][1][0][1:3] = [window, 0]


def measure(run: RunDirectory, from_step: int, steps: int) -> Cost:
    """Kills the run at the end, so that the next resume finds the same checkpoint."""
    command = [sys.executable, "-m", "lmstream", "resume", str(run.path)]
    marks: list[tuple[int, float]] = []  # a step, and the processor time until it was logged
    with run.log.open() as log, subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            log.seek(0, os.SEEK_END)
            while not marks or marks[-1][0] < WARM_STEPS + steps:
                time.sleep(0.01)
                if process.poll() is not None:
                    sys.exit("the resume has ended early")
                if logged := re.findall(r" step ([\d,]+)  epoch", log.read()):
                    seconds = sum(psutil.Process(process.pid).cpu_times()[:2])
                    marks.append((int(logged[-1].replace(",", "")) - from_step, seconds))
            [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        finally:
            process.kill()
    first, last = next(mark for mark in marks if mark[0] >= WARM_STEPS), marks[-1]
    return Cost(marks[0][1], (last[1] - first[1]) / (last[0] - first[0]), 1024 * int(peak))


def describe(entries: int, cost: Cost) -> str:
    times = f"start {cost.start:.2f} s, step {1000 * cost.step:.2f} ms"
    return f"{entries:>7,} entries: {times}, peak {cost.peak / 1e6:.0f} MB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs=2, default=[1000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--apart", action="store_true")
    parser.add_argument("--uncached", action="store_true")
    options = parser.parse_args()
    costs: dict[int, list[Cost]] = {entries: [] for entries in options.entries}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = tiny.write_model(folder / "model")
        for entries in costs:
            write_history(folder / str(entries), model, entries, options.apart)
        for _ in range(options.repeats):
            for entries, own in costs.items():
                run = RunDirectory.at(folder / str(entries) / "run")
                if options.uncached:
                    shutil.rmtree(run.start_cache, ignore_errors=True)
                own.append(measure(run, entries, options.steps))
                print(describe(entries, own[-1]), flush=True)
    short, long = (Cost(*map(min, zip(*own, strict=True))) for own in costs.values())
    start, step, peak = long.start - short.start, long.step / short.step - 1, long.peak / short.peak - 1
    passed = start < MOST_SECONDS and step < MOST_GROWTH and peak < MOST_GROWTH
    print(f"start {start:+.2f} s, step {step:+.1%}, peak {peak:+.1%}: {'ok' if passed else 'MISSED'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
