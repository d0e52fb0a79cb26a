"""Adapts distilgpt2 to Russian from several starts, with the same tokens of training for each.

Usage: python -m tools.benchmarks.language [--steps 100] [--starts NAME ...] [--to FOLDER]

It needs Debian's fortunes-ru. Each start is scored on the same held-out text, in bits per byte.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from lmstream.run.records import RecordFile
from tools.benchmarks import other_starts

MODEL = "distilbert/distilgpt2"
FORTUNES = Path("/usr/share/games/fortunes/ru")
VOCABULARY = 16_000
HELD_OUT = 100  # one saying in so many
TARGET = 0.10
RECIPE = [
    *("data.block_size=128", "train.batch_size=4", "train.lr=3e-4", "train.precision=fp32"),
    *("eval.blocks=1000", "eval.every=1000000", "sample.every=off", "checkpoint.every=off", "log.every=20"),
]
STARTS = ["old", "reuse", "random", "transfer"]


def write_corpus(folder: Path) -> None:
    sayings = [
        each.strip("\n")
        for path in sorted(FORTUNES.glob("*.u8"))
        for each in path.read_text("utf-8").replace("\r\n", "\n").split("\n%\n")
    ]
    distinct = list(dict.fromkeys(filter(None, sayings)))
    (folder / "valid.txt").write_text("\n\n".join(distinct[::HELD_OUT]), "utf-8")
    del distinct[::HELD_OUT]
    (folder / "train.txt").write_text("\n\n".join(distinct), "utf-8")


def lmstream(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "lmstream", *map(str, arguments)], check=True, stdout=sys.stderr)


def settings_of(start: str, folder: Path) -> list[str]:
    if start in other_starts.STARTS:
        model = other_starts.write(start, MODEL, folder / "tokenizer", folder / "train.txt", folder / start)
        return [f"model.name={model}"]
    new = [f"model.tokenizer={folder / 'tokenizer'}", f"model.embeddings={start}"]
    return [f"model.name={MODEL}", *([] if start == "old" else new)]


def measure(start: str, steps: int, folder: Path) -> list[float]:
    run, data = (
        folder / f"run-{start}-{steps}",
        [f"data.train={folder / 'train.txt'}", f"data.eval={folder / 'valid.txt'}"],
    )
    lmstream("train", f"run={run}", *settings_of(start, folder), *data, *RECIPE, f"train.steps={steps}")
    return [record["bits_per_byte"] for record in RecordFile(run / "metrics.jsonl").of_kind("eval")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--starts", nargs="+", default=STARTS, choices=[*STARTS, *other_starts.STARTS])
    parser.add_argument("--to", type=Path, help="keeps the runs there, and goes on with them next time")
    options = parser.parse_args()
    if not FORTUNES.is_dir():
        parser.error("install Debian's fortunes-ru")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.to or Path(temporary)).absolute()
        folder.mkdir(exist_ok=True)
        if not (folder / "tokenizer").exists():
            write_corpus(folder)
            corpus = [f"model.name={MODEL}", f"data.train={folder / 'train.txt'}"]
            lmstream("tokenizer", "train", *corpus, "--size", VOCABULARY, "--to", folder / "tokenizer")
        bits = {start: measure(start, options.steps, folder) for start in options.starts}
    print(json.dumps({start: {"start": each[0], "end": each[-1]} for start, each in bits.items()}, indent=2))
    if not {"transfer", "reuse", "random"} <= bits.keys():
        return 0
    gain = 1 - bits["transfer"][-1] / min(bits["reuse"][-1], bits["random"][-1])
    print(f"transfer ends {gain:.1%} below reuse and random:", "ok" if gain >= TARGET else "MISSED")
    return int(gain < TARGET)


if __name__ == "__main__":
    sys.exit(main())
