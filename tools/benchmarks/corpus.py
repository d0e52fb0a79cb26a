"""Checks memory and time to the first step on awkward corpora, and on a plan of 40 GB.

Usage: python -m tools.benchmarks.corpus [--folder DIR] [--only NAME]

Needs 6 GB of disk. The idle process is the same tiny model on 100 kB of text. Every cache is cold.
"""

import argparse
import gzip
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pyarrow
import pyarrow.parquet

from lmstream.run.records import RecordFile
from tools import tiny
from tools.benchmarks.scale import RESUME_AT, move_checkpoint, run_cold, write_corpus

SIZE = 2 * 10**9
MOST_MEGABYTES, MOST_SECONDS = 1000, 5
ROUNDS = 3


def one_line(folder: Path, text: bytes) -> None:
    write_corpus(folder / "a.txt", text.replace(b"\n", b" "), SIZE)


def gzipped(folder: Path, text: bytes) -> None:
    member = gzip.compress(text, compresslevel=1)
    write_corpus(folder / "a.txt.gz", member, (SIZE // len(member) + 1) * len(member))


def parquet(folder: Path, text: bytes) -> None:
    texts = [text[start : start + 4000].decode() for start in range(0, len(text), 4000)]
    group = pyarrow.table({"text": texts * 3})
    with pyarrow.parquet.ParquetWriter(folder / "a.parquet", group.schema, use_dictionary=False) as writer:
        while (folder / "a.parquet").stat().st_size < SIZE:
            writer.write_table(group)


def small_files(folder: Path, text: bytes) -> None:
    for number in range(500_000):
        if number % 1000 == 0:
            (folder / str(number // 1000)).mkdir()
        (folder / f"{number // 1000}/{number}.txt").write_bytes(text[number * 50 : number * 50 + 600])


CORPORA: dict[str, Callable[[Path, bytes], None]] = {
    "no line break": one_line,
    "gzip": gzipped,
    "parquet": parquet,
    "small files": small_files,
}


def train(folder: Path, corpus: Path, steps: int) -> tuple[float, float]:
    """Seconds to the first step, and peak MB."""
    shutil.rmtree(run := folder / "run", ignore_errors=True)
    settings = [
        f"run={run}",
        f"model.name={folder / 'model'}",
        f"data.cache={folder / 'cache'}",
        "log.every=1",
    ]
    launched, peak = run_cold(folder, "train", *settings, f"data.train={corpus}", f"train.steps={steps}")
    return RecordFile(run / "metrics.jsonl").of_kind("train")[0]["time"] - launched, peak


def start_and_resume(folder: Path, corpus: Path) -> tuple[float, float]:
    first, _ = train(folder, corpus, 1)
    move_checkpoint(folder / "run", corpus)
    launched, _ = run_cold(folder, "resume", str(folder / "run"), "train.steps=2")
    return first, RecordFile(folder / "run/metrics.jsonl").of_kind("train")[1]["time"] - launched


def forty_gigabytes(folder: Path, text: bytes) -> bool:
    (large := folder / "links").mkdir()
    small = write_corpus(folder / "40MB.txt", text, 40 * 10**6)
    for number in range(1000):
        os.link(small, large / f"{number}.txt")
    rounds = [(start_and_resume(folder, small), start_and_resume(folder, large)) for _ in range(ROUNDS)]
    passed = True
    for index, label in enumerate(["first step", f"resume at {RESUME_AT:.0%}"]):
        little, big = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        passed &= big - little <= MOST_SECONDS
        print(f"{label}: {little:.1f}s for 40 MB, {big:.1f}s for 40 GB", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to put the corpora")
    parser.add_argument("--only", choices=[*CORPORA, "40 GB"])
    options, passed = parser.parse_args(), True
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, text = Path(name), tiny.prose(6_000_000).encode()
        tiny.write_model(folder / "model")
        seconds, idle = train(folder, write_corpus(folder / "idle.txt", text, 10**5), 20)
        print(f"idle: first step in {seconds:.1f}s, {idle:.0f} MB", flush=True)
        for label, write in CORPORA.items():
            if options.only in (None, label):
                (corpus := folder / "corpus").mkdir()
                write(corpus, text)
                seconds, peak = train(folder, corpus, 20)
                passed &= peak - idle < MOST_MEGABYTES
                print(f"{label}: first step in {seconds:.1f}s, {peak - idle:.0f} MB above idle", flush=True)
                shutil.rmtree(corpus)
        if options.only in (None, "40 GB"):
            passed &= forty_gigabytes(folder, text)
    print("ok" if passed else "MISSED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
