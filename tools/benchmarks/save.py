"""What a save costs training, in the background and blocking.

Usage: python -m tools.benchmarks.save [--model NAME] [--pairs 5]

The stall is the time that the training thread spends on it, or waits.
 The whole cost adds what the next steps lose to the
thread that writes, which matters only where that thread has no core of its own.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from lmstream.run.records import RecordFile
from tools import tiny
from tools.benchmarks.scale import run_cold
from tools.benchmarks.spread import spread

TARGET = 0.2
SAVE_AFTER, STEPS = 5, 11


def measure(folder: Path, model: str, background: bool, number: int) -> dict[str, float]:
    run = folder / f"run-{number}-{background}"
    _, peak = run_cold(
        folder,
        *(
            "train",
            f"run={run}",
            f"model.name={model}",
            f"data.train={folder / 'text.txt'}",
            f"train.steps={STEPS}",
        ),
        *(
            "data.block_size=256",
            "train.batch_size=1",
            "train.precision=fp32",
            "log.every=1",
            "eval.every=off",
            "sample.every=off",
        ),
        *(
            "checkpoint.every=off",
            f"checkpoint.milestones=[{SAVE_AFTER}]",
            f"checkpoint.background={background}",
        ),
    )
    steps = RecordFile(run / "metrics.jsonl").of_kind("train")
    shutil.rmtree(run)
    apart = [later["time"] - earlier["time"] for earlier, later in pairwise(steps)]
    before, after = apart[: SAVE_AFTER - 1], apart[SAVE_AFTER - 1 :]
    shares = steps[-1]["time_shares"]  # from before the last save, which always blocks
    stall = shares["saving"] / shares["compute"] * sum(256 / each["tokens_per_second"] for each in steps)
    return {
        "stall, seconds": stall,
        "whole cost, seconds": sum(after) - len(after) * statistics.median(before),
        "peak MB": peak,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        Path(name, "text.txt").write_text(tiny.prose(5000))
        pairs = [
            [measure(Path(name), options.model, each, number) for each in (False, True)]
            for number in range(options.pairs)
        ]
    print(f"{'':22}{'blocking':>12}{'background':>12}  ratio (lowest to highest)")
    medians = []
    for figure in pairs[0][0]:
        ratios = [background[figure] / blocking[figure] for blocking, background in pairs]
        sides = "".join(f"{statistics.median(pair[side][figure] for pair in pairs):12.2f}" for side in (0, 1))
        medians.append(statistics.median(ratios))
        print(f"{figure:22}{sides}  {spread(ratios)}")
    print("ok" if medians[0] < TARGET else "MISSED")
    return int(medians[0] >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
