"""Times the first step of a run with and without the retain set, in interleaved rounds.

Usage: python -m tools.benchmarks.retain_cost model.name=NAME data.train=TEXT [KEY=VALUE ...] [--rounds 3]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lmstream.run.records import RecordFile


def seconds_to_first_step(settings: list[str]) -> float:
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "lmstream", "train", *settings, f"run={name}/run", "log.every=1"]
        started, metrics = time.time(), RecordFile(Path(name, "run", "metrics.jsonl"))
        with subprocess.Popen([*command, f"data.cache={name}/cache"], stdout=subprocess.DEVNULL) as process:
            while not (steps := metrics.of_kind("train")):
                if process.poll() is not None:
                    sys.exit("the run ended before its first step")
                time.sleep(0.5)
            process.kill()
    return float(steps[0]["time"] - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    options, ratios = parser.parse_args(), []
    for _ in range(options.rounds):
        off, on = (
            seconds_to_first_step([*options.settings, f"eval.retain={each}"]) for each in ("off", "auto")
        )
        print(f"{off:.1f} s without, {on:.1f} s with", flush=True)
        ratios.append(on / off)
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
