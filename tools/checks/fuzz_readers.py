"""Feeds the readers damaged files of every format. Each must give texts or a reason, and soon.

A file with a checksum that gives other texts than it did whole must give a reason too.

Usage: python -m tools.checks.fuzz_readers [--inputs 20000] [--seed 0]
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from lmstream.base.progress import no_progress
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import BadText, ReadOptions, Reason, Record, Text
from tools import samples

SLOWEST_SECONDS = 10
WITH_A_CHECKSUM = (".gz", ".xz", ".bz2", ".zip")
TEXTS = ['one, "two"\n\nthree', "привет мир", "", "tab\there 🙂", "x" * 300, "a b c " * 40]
TOKENS = [
    b'"',
    b"\n",
    b"\r",
    b"\0",
    b"[",
    b"{",
    b"\\",
    b",",
    b"\xff\xfe",
    b"\xef\xbb\xbf",
    b"\xff" * 8,
    b"\\ud800",
]


def seeds() -> dict[str, bytes]:
    plain = "\n\n".join(TEXTS)
    encoded = {
        f"{name}.txt": plain.encode(name, "replace") for name in ("utf-8", "utf-16", "utf-32", "cp1251")
    }
    wide = {"wide.csv": samples.table(TEXTS).encode("utf-16"), "a.tokens.tar": samples.webdataset(TEXTS)}
    return {name: samples.write(name, TEXTS) for name in samples.NAMES} | encoded | wide


def mutated(content: bytes, chance: random.Random) -> bytes:
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5, 20])):
        place, length = chance.randrange(len(data) + 1), chance.choice([1, 1, 2, 8, 100])
        data[place : place + chance.choice([0, length, length, length, len(data)])] = chance.choice(
            [chance.randbytes(length), chance.choice(TOKENS) * length, b"", bytes(data[:length])]
        )
    return bytes(data) or b"\0"


def read(folder: str, name: str, content: bytes, reading: ReadOptions, piece_bytes: int) -> list[Record]:
    Path(folder, name).write_bytes(content)
    plan, records = Plan([CorpusFile(name, len(content))], piece_bytes), []
    reader = PieceReader(folder, reading, piece_bytes, no_progress)
    for piece in map(plan.piece, range(len(plan))):
        reader.stamp(piece)
        records += reader.records(piece)
    return records


def check_accounted_for(records: list[Record], whole: list[Record]) -> None:
    def text(found: list[Record]) -> str:
        return "".join(record.content for record in found if isinstance(record, Text))

    counted = any(isinstance(record, BadText) and record.reason != Reason.MAYBE_MISREAD for record in records)
    if text(records) != text(whole) and not counted:
        raise ValueError("text is lost or changed, and nothing is counted")


def fuzz(inputs: int, seed: int) -> tuple[Counter[str], list[str]]:
    """How many records came out for each reason, and a description of each failure."""
    originals, outcomes, failures = seeds(), Counter[str](), []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(inputs):
            chance = random.Random(f"{seed} {number}")
            name = chance.choice(list(originals))
            stem, dot, ending = name.rpartition(".")
            compress = samples.COMPRESSIONS.get(dot + ending)
            if compress and chance.random() < 0.5:
                content, is_checked = compress(mutated(originals[stem], chance)), False
            else:
                content, is_checked = mutated(originals[name], chance), name.endswith(WITH_A_CHECKSUM)
            reading = ReadOptions(
                split=chance.choice(["file", "paragraph", "line"]),
                encoding=chance.choice([None, None, "cp1251", "gbk", "utf-16"]),
            )
            piece_bytes, started = chance.choice([256, 1024, 1 << 20]), time.monotonic()
            try:
                records = read(folder, name, content, reading, piece_bytes)
                for record in records:
                    if isinstance(record, Text):
                        record.content.encode()  # a tokenizer takes only whole characters
                    elif isinstance(record, BadText) and name not in record.problem:
                        raise ValueError(f"names no file: {record.problem}")
                    outcomes[record.reason if isinstance(record, BadText) else "good"] += 1
                if is_checked:
                    check_accounted_for(records, read(folder, name, originals[name], reading, piece_bytes))
                if time.monotonic() - started > SLOWEST_SECONDS:
                    raise TimeoutError
            except Exception:
                failures.append(f"input {number}, {name}:\n{traceback.format_exc(limit=-3)}")
    return outcomes, failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    outcomes, failures = fuzz(options.inputs, options.seed)
    print(*failures[:10], dict(outcomes), f"{options.inputs:,} inputs, {len(failures):,} failures", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
