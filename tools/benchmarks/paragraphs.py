"""Plants a header in real texts, and measures what `lmstream dedup` removes with it, and in how much memory.

Usage: python -m tools.benchmarks.paragraphs FOLDER [--ending .txt] [--group 60] [--size 1GB ...]

Without --size, each group of neighbouring files is a corpus, and then all files together are one. With it,
the files are written as JSON Lines again and again, each time with their letters exchanged in another way.
"""

import argparse
import io
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lmstream.base.config.values import size_bytes
from lmstream.cli.commands.dedup import dedup
from lmstream.data.texts.records import Text
from lmstream.run.console import Console
from tools.benchmarks.dedup import measure, records_with

HEADER = """\
Harbour Archive, third edition

This text is part of the Harbour Archive. You may copy it, give it away and change it, so long
as every copy carries this notice, and no copy is sold for more than it cost to make.

The archive gives no warranty of any kind. Its keepers are not liable for any damage that comes
of using this text, even if they were told that such damage was possible.

"""
_EXCHANGED = b"ghijklmopqsvwyz"  # JSON's escapes and the word "text" have none of these
_MARK = "\ue000"


def judge(texts: Sequence[str]) -> Counter[str]:
    """Counts the headers that are left, and the bytes that are lost.

    Texts that are dropped as copies even without a header do not count. Any other loss does, even that of
    paragraphs that the texts themselves repeat. What is `gone` is lost, and in no kept text either.
    """
    kept = _kept([HEADER + text for text in texts])
    found = Counter(texts=len(kept), copies=len(texts) - len(kept))
    found["headers"] = sum(
        any(line and line in text for line in HEADER.split("\n")) for text in kept.values()
    )
    left = {line for text in kept.values() for line in text.split("\n")}
    for number in _kept(texts) if found["copies"] else kept:
        found["bytes"] += len(texts[number].encode())
        lost = Counter(texts[number].split("\n")) - Counter(kept.get(number, "").split("\n"))
        for line in lost.elements():
            found["lost"] += len(line.encode()) + 1
            found["gone"] += (len(line.encode()) + 1) * (line not in left)
    return found


def _kept(texts: Sequence[str]) -> dict[int, str]:
    """What a run reads of each text that it keeps."""
    with tempfile.TemporaryDirectory() as name:
        corpus, drop = Path(name, "corpus"), Path(name, "drop.txt")
        corpus.mkdir()
        for number, text in enumerate(texts):
            (corpus / f"{number:06d}.txt").write_text(text)
        dedup({"data.train": str(corpus)}, drop, None, False, Console(io.StringIO()))
        kept = (each for each in records_with(corpus, drop) if isinstance(each, Text))
        return {int(Path(text.file).stem): text.content for text in kept}


def _variants(texts: Sequence[str]) -> Iterator[bytes]:
    """Yields the texts as JSON Lines for ever. Only their header is ever the same."""
    lines = "".join(json.dumps({"text": _MARK + text}, ensure_ascii=False) + "\n" for text in texts).encode()
    header = json.dumps(HEADER)[1:-1].encode()
    chance = random.Random(0)
    while True:
        exchange = bytes.maketrans(_EXCHANGED, bytes(chance.sample(_EXCHANGED, len(_EXCHANGED))))
        yield lines.translate(exchange).replace(_MARK.encode(), header)


def _measure_size(texts: Sequence[str], size: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        corpus, drop = Path(name, "corpus.jsonl"), Path(name, "drop.txt")
        with corpus.open("wb") as file:
            for variant in _variants(texts):
                if file.write(variant) and file.tell() >= size:
                    break
        size = corpus.stat().st_size
        seconds, peak = measure(
            sys.executable, "-m", "lmstream", "dedup", f"data.train={corpus}", "--to", drop
        )
        listed = [line for line in drop.read_text().split("\n") if line.startswith("paragraph")]
    speed = f"{size / 1e9:.1f} GB: {seconds:.0f} s, {size / seconds / 1e6:.1f} MB/s, peak {peak / 1e6:.0f} MB"
    return f"{speed}; {len(listed):,} paragraphs, and first:\n  {listed[0][:110]}"


def _describe(title: str, results: Sequence[Counter[str]]) -> str:
    total = sum(results, Counter())
    shares = sorted(each["lost"] / each["bytes"] for each in results)
    return (
        f"{title}: {total['texts']:,} texts kept and {total['copies']:,} copies dropped;"
        f" at most {max(each['headers'] for each in results)} with the header in a corpus;"
        f" {total['lost'] / total['bytes']:.3%} of other text lost"
        f" ({total['gone'] / total['bytes']:.3%} with no copy left),"
        f" over 0.1% in {sum(share > 0.001 for share in shares)} of {len(shares)}, at worst {shares[-1]:.3%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ending", default=".txt")
    parser.add_argument("--group", type=int, default=60)
    parser.add_argument("--size", type=size_bytes, nargs="+", default=[])
    options = parser.parse_args()
    texts = [path.read_text(errors="replace") for path in sorted(options.folder.rglob(f"*{options.ending}"))]
    for size in options.size:
        print(_measure_size(texts, size), flush=True)
    if not options.size:
        starts = range(0, len(texts) - options.group + 1, options.group)
        groups = [judge(texts[start : start + options.group]) for start in starts]
        print(_describe(f"groups of {options.group}", groups))
        print(_describe("all files", [judge(texts)]))


if __name__ == "__main__":
    main()
