"""Times the first step and a resume on many documents, or on very many small files.

Usage: python -m tools.benchmarks.many_files documents TEXT [--count 10000] [--rounds 3]
       python -m tools.benchmarks.many_files small TEXT [--count 1000000] [--rounds 3]

Each document has about 8 kB of TEXT, and is HTML, PDF, DOCX or EPUB in turn. The same texts as plain files
are timed beside them. A small file has 1 kB. Every measurement is a new process with an empty cache.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from lmstream.run.records import RecordFile
from tools import sample_documents, tiny
from tools.benchmarks.scale import run_cold

_FILES_A_FOLDER, _DIFFERENT_TEXTS = 1000, 500
_WRITERS: dict[str, Callable[[list[str]], bytes]] = {
    "html": sample_documents.page,
    "pdf": sample_documents.pdf,
    "docx": sample_documents.word,
    "epub": sample_documents.epub,
    "txt": lambda paragraphs: "\n\n".join(paragraphs).encode(),
}


def write_corpus(folder: Path, text: str, count: int, length: int, endings: list[str]) -> Path:
    """The texts repeat, as making documents is slow. A last paragraph gives each its own cache key."""
    for number in range(count):
        path = folder / f"{number // _FILES_A_FOLDER:04d}" / f"{number:07d}.{endings[number % len(endings)]}"
        if number % _FILES_A_FOLDER == 0:
            path.parent.mkdir(parents=True)
        start = number % _DIFFERENT_TEXTS * length % (len(text) - length)
        paragraphs = [line.strip() for line in text[start : start + length].splitlines() if line.strip()]
        path.write_bytes(_WRITERS[path.suffix[1:]]([*paragraphs, f"This is text {number}."]))
    return folder


def measure(folder: Path, model: Path, corpus: Path) -> tuple[float, float, float]:
    """Returns the seconds to the first step, the seconds to the first step of a resume, and the peak MB."""
    run = folder / "run"
    shutil.rmtree(run, ignore_errors=True)
    settings = [f"run={run}", f"model.name={model}", f"data.cache={folder / 'cache'}", f"data.train={corpus}"]
    started, memory = run_cold(folder, "train", *settings, "train.steps=1")
    resumed, _ = run_cold(folder, "resume", str(run), "train.steps=2")
    first, second = RecordFile(run / "metrics.jsonl").of_kind("train")
    return first["time"] - started, second["time"] - resumed, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["documents", "small"])
    parser.add_argument("text", type=Path)
    parser.add_argument("--count", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    text = options.text.read_text().encode("cp1252", "ignore").decode("cp1252")  # the PDFs' font has no more
    if options.kind == "small":
        count, length, kinds = 1_000_000, 1000, {"small files": ["txt"]}
    else:
        count, length, kinds = 10_000, 8000, {"plain": ["txt"], "documents": ["html", "pdf", "docx", "epub"]}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny.write_model(folder / "model")
        corpora = [
            write_corpus(folder / each, text, options.count or count, length, kinds[each]) for each in kinds
        ]
        rounds = [[measure(folder, model, corpus) for corpus in corpora] for _ in range(options.rounds)]
    for index, kind in enumerate(kinds):
        first, resume, memory = map(statistics.median, zip(*(each[index] for each in rounds), strict=True))
        print(f"{kind}: first step {first:.1f} s, resume {resume:.1f} s, {memory:.0f} MB")
    if len(kinds) == 2:
        ratios = sorted(documents[0] / plain[0] for plain, documents in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"first step, documents to plain: {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
