"""Checks that starting, resuming, memory and evaluation cost the same for 40 MB and for 4 GB.

Usage: python -m tools.benchmarks.scale [--rounds 3] [--folder DIR]

Needs 4.2 GB of disk. Every measurement is a new process with an empty shard cache.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lmstream.data.corpora import Corpus
from lmstream.data.loader import Position
from lmstream.data.order import windows_of
from lmstream.data.source import SourcePosition
from lmstream.run.checkpoint_store import MANIFEST, STATE, CheckpointStore
from lmstream.run.records import RecordFile
from tools import tiny

SIZES = {"40 MB": 40 * 10**6, "4 GB": 4 * 10**9}
LIMIT = 1.5
RESUME_AT = 0.9


def write_corpus(path: Path, text: bytes, size: int) -> Path:
    with path.open("wb") as stream:
        while stream.tell() < size:
            stream.write(text[: size - stream.tell()])
    return path


def run_cold(folder: Path, *arguments: str) -> tuple[float, float]:
    """Runs lmstream; returns when it was launched, and its peak memory in MB."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    launched = time.time()
    process = subprocess.Popen([sys.executable, "-m", "lmstream", *arguments], stdout=subprocess.DEVNULL)
    _, outcome, usage = os.wait4(process.pid, 0)
    if outcome:
        sys.exit(f"lmstream {' '.join(arguments)} failed")
    return launched, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def move_checkpoint(run: Path, corpus: Path) -> None:
    """Puts the checkpoint at 90% of the epoch; training up to there would take a day."""
    windows = len(windows_of(Corpus.find_all("data.train", str(corpus))[0].plan, 0, 0))
    store = CheckpointStore(run / "checkpoints")
    state = json.loads((store.path(1) / STATE).read_text())
    window, share = divmod(RESUME_AT * windows, 1)
    offset = int(share * state["stream"]["sources"][0]["counts"]["blocks"])
    state["learner"]["position"] = Position(places=(SourcePosition(0, int(window), offset),))
    with store.writing(1) as folder:
        shutil.copytree(store.path(1), folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(MANIFEST))
        (folder / STATE).write_text(json.dumps(state))


def measure(folder: Path, model: Path, corpus: Path, small: Path) -> dict[str, float]:
    run = folder / "run"
    metrics = RecordFile(run / "metrics.jsonl")
    settings = [f"run={run}", f"model.name={model}", f"data.cache={folder / 'cache'}", "train.steps=1"]
    shutil.rmtree(run, ignore_errors=True)
    started, start_memory = run_cold(folder, "train", *settings, f"data.train={corpus}")
    move_checkpoint(run, corpus)
    resumed, resume_memory = run_cold(folder, "resume", str(run), "train.steps=2")
    first, second = metrics.of_kind("train")
    if abs(second["epoch"] - RESUME_AT) > 0.02:
        sys.exit(f"resumed at epoch {second['epoch']}, not at {RESUME_AT}")
    shutil.rmtree(run)
    run_cold(folder, "train", *settings, f"data.train={small}", f"data.eval={corpus}", "eval.blocks=256")
    return {
        "seconds to the first step": first["time"] - started,
        "seconds to resume at 90%": second["time"] - resumed,
        "peak MB": max(start_memory, resume_memory),
        "seconds an evaluation": metrics.of_kind("eval")[-1]["seconds"],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to put the corpora")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, text = Path(name), tiny.prose(8_000_000).encode()
        model, small = tiny.write_model(folder / "model"), write_corpus(folder / "small.txt", text, 10**5)
        corpora = [write_corpus(folder / f"{size}.txt", text, size) for size in SIZES.values()]
        rounds = [
            [measure(folder, model, corpus, small) for corpus in corpora] for _ in range(options.rounds)
        ]
    print(f"{'':28}{''.join(f'{size:>10}' for size in SIZES)}  ratio (lowest to highest)")
    worst = 0.0
    for figure in rounds[0][0]:
        medians = [statistics.median(pair[side][figure] for pair in rounds) for side in (0, 1)]
        ratios = [large[figure] / little[figure] for little, large in rounds]
        worst = max(worst, ratio := statistics.median(ratios))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{figure:28}{medians[0]:10.2f}{medians[1]:10.2f}  {ratio:.2f} ({spread})")
    print("ok" if worst <= LIMIT else f"MISSED: a ratio is above {LIMIT}")
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
