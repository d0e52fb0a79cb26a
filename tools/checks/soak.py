"""Trains a tiny model with a save and an evaluation every few steps, and watches for leaks.

Usage: python -m tools.checks.soak [--minutes 30]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tools import tiny

WARM_UP_SHARE = 0.1
MOST_GROWTH = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "corpus.txt").write_text(tiny.prose(30_000))  # small, so that windows turn over often
        settings = [
            f"run={folder / 'run'}",
            f"model.name={tiny.write_model(folder / 'model')}",
            f"data.train={folder / 'corpus.txt'}",
            f"data.cache={folder / 'cache'}",
            *("data.block_size=32", "train.steps=1e9", "train.precision=fp32", "train.lr=1e-4"),
            *("log.every=1", "checkpoint.every=5", "eval.every=5", "sample.every=100", "sample.tokens=16"),
        ]
        process = psutil.Popen(
            [sys.executable, "-m", "lmstream", "train", *settings], stdout=subprocess.DEVNULL
        )
        looks, end = [], time.monotonic() + 60 * minutes
        try:
            while time.monotonic() < end and process.poll() is None:
                looks.append((process.memory_info().rss, process.num_fds(), process.num_threads()))
                time.sleep(0.5)
        finally:
            ended_early = process.poll() is not None
            process.terminate()
        if process.wait() or ended_early:
            sys.exit("MISSED: the run did not last")
        log = (folder / "run/train.log").read_text()
    span = int(len(looks) * WARM_UP_SHARE)
    early, late = looks[span : 2 * span], looks[-span:]
    memory = [statistics.median(look[0] for look in part) / 1e6 for part in (early, late)]
    # The least of many looks, since any one may catch a file that is being written.
    files, threads = ([min(look[kind] for look in part) for part in (early, late)] for kind in (1, 2))
    growth = memory[1] / memory[0] - 1
    print(f"{log.count(': saved '):,} saves and {log.count(': evaluation '):,} evaluations")
    print(f"memory {memory[0]:.1f} MB after warm-up, {memory[1]:.1f} MB at the end: {growth:+.2%}")
    print(f"open files {files[0]}, then {files[1]}; threads {threads[0]}, then {threads[1]}")
    passed = growth < MOST_GROWTH and files[1] <= files[0] and threads[1] <= threads[0]
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
