"""Times `lmstream dedup` on a corpus with planted copies, judges what it drops, and runs datatrove beside it.

Usage: python -m tools.benchmarks.dedup TEXT [--size 1GB] [--exact] [--judge] [--datatrove PYTHON]

The corpus is made of runs of TEXT's words. A tenth of its texts are exact copies of earlier ones, and another
tenth have 2% of their words changed. PYTHON is an interpreter that has `datatrove[processing]` and spaCy.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil

import lmstream
from lmstream.base.config.values import size_bytes
from lmstream.base.progress import no_progress
from lmstream.data.corpora import Corpora
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import ReadOptions, Reason, Record, Text

_RUN_WORDS, _REMEMBERED = 6, 20_000
# datatrove's stages up to its list of texts to drop, with its default MinHash settings, on two cores.
_DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor as Run
from datatrove.pipeline.dedup import minhash as m
from datatrove.pipeline.readers import JsonlReader
if __name__ == "__main__":
    (corpus, work), buckets = sys.argv[1:], m.MinhashConfig().num_buckets
    for name, steps, tasks in [
        ("a", [JsonlReader(corpus), m.MinhashDedupSignature(f"{work}/signatures")], 2),
        ("b", [m.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")], buckets),
        ("c", [m.MinhashDedupCluster(f"{work}/buckets", f"{work}/drop")], 1),
    ]:
        Run(steps, tasks, min(2, tasks), f"{work}/logs-{name}", start_method="fork").run()
"""


@dataclass
class Planted:
    """A corpus in JSON Lines, with the numbers of the texts that are copies."""

    texts: int = 0
    exact: set[int] = field(default_factory=set)
    near: set[int] = field(default_factory=set)

    @classmethod
    def write(cls, folder: Path, words: Sequence[str], size: int, file_bytes: int) -> Self:
        planted, chance, originals = cls(), random.Random(0), list[str]()
        runs = [" ".join(words[first : first + _RUN_WORDS]) for first in range(0, len(words), _RUN_WORDS)]
        folder.mkdir()
        for number in range(-(-size // file_bytes)):
            with (folder / f"{number:04d}.jsonl").open("wb") as file:
                while file.tell() < min(file_bytes, size - number * file_bytes):
                    if (kind := chance.random() if originals else 1) < 0.1:
                        text = chance.choice(originals)
                        planted.exact.add(planted.texts)
                    elif kind < 0.2:
                        own = chance.choice(originals).split()
                        for place in chance.sample(range(len(own)), round(0.02 * len(own))):
                            own[place] = f"x{chance.getrandbits(20)}"
                        text = " ".join(own)
                        planted.near.add(planted.texts)
                    else:
                        originals.append(text := " ".join(chance.choices(runs, k=chance.randint(15, 150))))
                        del originals[: _REMEMBERED * (len(originals) == 2 * _REMEMBERED)]
                    file.write(json.dumps({"id": str(planted.texts), "text": text}).encode() + b"\n")
                    planted.texts += 1
        return planted

    def judge(self, kept: Collection[int]) -> dict[str, float]:
        """The share of each kind of text that was dropped."""
        kinds = {
            "exact": self.exact,
            "near": self.near,
            "others": set(range(self.texts)) - self.exact - self.near,
        }
        return {
            name: sum(each not in kept for each in numbers) / len(numbers) for name, numbers in kinds.items()
        }


def kept_ids(folder: Path, drop: Path) -> set[int]:
    """The numbers of the texts that a run with this data.drop would read."""
    whole = (each for each in records_with(folder, drop) if getattr(each, "reason", "") != Reason.REPEATED)
    return {number for number, record in enumerate(whole) if isinstance(record, Text)}


def records_with(folder: Path, drop: Path) -> Iterator[Record]:
    data = lmstream.load_config(None, {"model.name": "none", "data.train": folder, "data.drop": drop}).data
    [corpus] = Corpora.find(data).train
    reader = PieceReader(
        corpus.root, corpus.reading(ReadOptions(), data), corpus.plan.piece_bytes, no_progress
    )
    for index in range(len(corpus.plan)):
        yield from reader.records(corpus.plan.piece(index))


def measure(*command: object) -> tuple[float, int]:
    """Returns a command's seconds, and the peak memory of all its processes together."""
    started, peak = time.monotonic(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(
                peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
            )
        time.sleep(0.1)
    if process.returncode:
        raise RuntimeError(f"{command} exited {process.returncode}")
    return time.monotonic() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--size", type=size_bytes, default="1GB")
    parser.add_argument("--exact", action="store_true", help="also time `dedup --exact`")
    parser.add_argument("--judge", action="store_true")
    parser.add_argument("--datatrove")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        corpus, drop, size = Path(name, "corpus"), Path(name, "drop.txt"), options.size
        planted = Planted.write(corpus, options.text.read_text().split(), size, min(10**8, size // 2))
        ours = [sys.executable, "-m", "lmstream", "dedup", f"data.train={corpus}", "--to", drop]
        commands = {"exact": [*ours, "--exact"]} if options.exact else {}
        commands["near"] = ours
        if options.datatrove:
            (script := Path(name, "peer.py")).write_text(_DATATROVE)
            commands |= {
                "datatrove": [options.datatrove, script, corpus, Path(name, "peer")],
                "near, again": ours,
            }
        for title, command in commands.items():
            seconds, peak = measure(*command)
            print(
                f"{title:12}{seconds:8.1f} s{size / seconds / 1e6:8.1f} MB/s{peak / 1e6:8.0f} MB", flush=True
            )
        if options.judge:
            shares = planted.judge(kept_ids(corpus, drop))
            print(
                f"{planted.texts:,} texts; dropped:",
                *(f"{kind} {share:.3%}" for kind, share in shares.items()),
            )


if __name__ == "__main__":
    main()
