"""What `peek` prints of a text takes that text out when it is pasted into data.drop, and no other."""

import json
import math
from types import SimpleNamespace

import pytest

from lmstream.base.progress import no_progress
from lmstream.data.block_texts import LineFinder, joined
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.text_index import text_keys
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.records import ReadOptions, Text
from lmstream.data.texts.selection import Selection
from tests.kit import read_all
from tools import sample_documents, samples

TEXTS = [f"text number {number} of the file" for number in range(60)]
PIECE_BYTES = 512
WRITERS = {
    "a.txt": lambda: "\n".join(TEXTS).encode(),
    "one-line.json": lambda: json.dumps([{"text": each} for each in TEXTS]).encode(),
    "a.xlsx": lambda: sample_documents.workbook(
        *([["text"], *([each] for each in part)] for part in (TEXTS[:30], TEXTS[30:]))
    ),
    "a.warc": lambda: sample_documents.web_archive([("conversion", "text/plain", x.encode()) for x in TEXTS]),
}


def texts_in(folder, **reading):
    return [each for each in read_all(folder, PIECE_BYTES, split="line", **reading) if isinstance(each, Text)]


@pytest.mark.parametrize("counted_bytes", [math.inf, 0])
@pytest.mark.parametrize(
    "name", [*WRITERS, "a.json", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow"]
)
def test_a_pasted_name_drops_that_text_alone(tmp_path, name, counted_bytes):
    (corpus := tmp_path / "corpus").mkdir()
    (corpus / name).write_bytes(WRITERS[name]() if name in WRITERS else samples.write(name, TEXTS))
    listing = list_corpus("data.train", str(corpus))
    builder = SimpleNamespace(root=listing.root, options=ReadOptions(), plan=Plan(listing.files, PIECE_BYTES))
    finder = LineFinder(builder, no_progress, counted_bytes)
    names = [finder.name(each.file, each.location) for each in texts_in(corpus)]
    chosen = [0, 29, 30, 31, 47]
    pasted = (f"{each}: highest loss, 9.1 in: a" for each in joined([names[number] for number in chosen]))
    (drop := tmp_path / "drop.txt").write_text("\n".join(pasted))
    kept = texts_in(corpus, selection=Selection(drop=DropList.open(str(drop))))
    assert [each.content for each in kept] == [x for number, x in enumerate(TEXTS) if number not in chosen]


def test_equal_records_in_one_line_are_told_apart(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "same"}] * 3))
    assert len(set(text_keys(texts_in(tmp_path)).tolist())) == 3
