"""Trains for question answering on the CPU, on windows of every length, and watches the memory.

Usage: python -m tools.benchmarks.qa_memory [--steps 600] [--width 256] [--layers 2] [SETTING=VALUE ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tools import tiny_tasks

PARTS = 10
MOST_GROWTH = 0.1  # from the peak of the first fifth of the steps to that of the whole run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny_tasks.write_bert(
            folder / "model",
            hidden_size=options.width,
            intermediate_size=4 * options.width,
            num_hidden_layers=options.layers,
            max_position_embeddings=384,
        )
        (folder / "qa.jsonl").write_text(tiny_tasks.as_lines(tiny_tasks.questions(4000, words=180)))
        settings = [
            *(f"run={folder / 'run'}", f"model.name={model}", f"data.train={folder / 'qa.jsonl'}"),
            *(
                f"data.cache={folder / 'cache'}",
                "task=qa",
                "train.device=cpu",
                f"train.steps={options.steps}",
            ),
            *("train.batch_size=8", "train.micro_batch=4", "eval.blocks=16", "log.every=1"),
        ]
        command = [sys.executable, "-m", "lmstream", "train", *settings, *options.settings]
        process, looks = psutil.Popen(command, stdout=subprocess.DEVNULL), []
        while process.poll() is None:
            with suppress(psutil.Error):
                looks.append((time.time(), process.memory_info().rss / 1e6))
            time.sleep(0.05)
        if process.returncode:
            sys.exit("MISSED: the run failed")
        records = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
        times = [record["time"] for record in records if record["kind"] == "train"]
    ends = [len(times) * part // PARTS for part in range(1, PARTS + 1)]
    peaks = [max(size for moment, size in looks if moment <= times[end - 1]) for end in ends]
    for end, peak in zip(ends, peaks, strict=True):
        print(f"up to step {end:>6,}: {peak:,.0f} MB")
    growth = peaks[-1] / peaks[PARTS // 5 - 1] - 1
    print(f"{growth:+.1%} after the first fifth; {(times[-1] - times[0]) / (len(times) - 1):.3f} s a step")
    print("ok" if growth < MOST_GROWTH else "MISSED")
    return int(growth >= MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
