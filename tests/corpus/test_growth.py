"""What a following run takes from files that are being written."""

import gzip
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.corpus.listing import list_corpus
from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import ReadOptions, Text
from lmstream.corpus.watcher import FileWatcher, KnownFiles
from lmstream.progress import no_progress
from tests.kit import read_all
from tools import samples, tiny

TEXTS = [f'{tiny.prose(15, seed, tiny.CYRILLIC)}"quoted", {seed}' for seed in range(12)]
LINES = "".join(text.replace("\n", " ") + "\n" for text in TEXTS)
TITLE = "Export\r\n\r\n"
GROWING = {
    "a.jsonl": samples.json_lines(TEXTS).encode(),
    "bom.jsonl": samples.json_lines(TEXTS).replace("\n", "\r\n").encode("utf-8-sig"),
    "a.csv": samples.table(TEXTS).encode(),
    "titled.csv": (TITLE + samples.table(TEXTS, ";")).encode("utf-8-sig"),
    "inches.csv": b"id,text\n" + b'1,a 5" nail\n2,"two\nlines"\n' * 6,
    "wide.tsv": samples.table(TEXTS, "\t").encode("utf-16"),
    "lines.txt": LINES.encode(),
    "wide.txt": LINES.rstrip().encode("utf-16"),
    "a.jsonl.gz": b"".join(gzip.compress(samples.json_lines([text]).encode()) for text in TEXTS),
    **{
        name: samples.write(name, TEXTS)
        for name in ("a.json", "a.parquet", "a.tar", "files.zip", "a.csv.zst")
    },
}


class Folder:
    """A followed folder, on a clock of the test's own."""

    def __init__(self, path, **reading):
        self.path, self.now, self.parts, self.options = Path(path), 1e9, [], ReadOptions(**reading)
        self.watcher = FileWatcher(str(path), KnownFiles({}), self.options, 0, no_progress)

    def write(self, name, content):
        (self.path / name).write_bytes(content)
        os.utime(self.path / name, (self.now, self.now))

    def look(self, after):
        self.now += after
        changes = self.watcher.look(list_corpus("data.train", str(self.path)).files, self.now)
        self.parts += changes.added
        return changes

    def texts(self, piece_bytes=1 << 20):
        plan = Plan(self.parts, piece_bytes)
        reader = PieceReader(str(self.path), self.options, piece_bytes, no_progress)
        records = [record for piece in range(len(plan)) for record in reader.records(plan.piece(piece))]
        # A table that has only its title so far is counted as a bad file. None of its rows is lost by that.
        return [each.content for each in records if isinstance(each, Text) or each.size > len(TITLE) + 30]


@pytest.mark.parametrize("name", GROWING)
@settings(max_examples=15)
@given(st.lists(st.tuples(st.floats(0.01, 1), st.sampled_from([1, 6, 25])), max_size=6))
def test_a_file_written_in_any_portions_gives_each_record_once_and_whole(name, portions):
    content = GROWING[name]
    with tempfile.TemporaryDirectory() as path:
        folder = Folder(path, split="line")
        for share, pause in [*sorted(portions), (1, 1000)]:
            folder.write(name, content[: int(share * len(content))])
            folder.look(0), folder.look(pause)
        expected = [text.content for text in read_all(path, split="line")]
        assert len(expected) >= len(TEXTS)
        assert folder.texts() == folder.texts(piece_bytes=700) == expected


def test_a_file_waits_while_it_is_written_and_one_that_never_rests_gives_its_records(tmp_path):
    folder = Folder(tmp_path)
    for number in range(1, 8):
        folder.write("book.txt", "".join(TEXTS[:number]).encode())
        folder.write("log.jsonl", samples.json_lines(TEXTS[:number]).encode()[:-9])
        folder.look(4)
    assert folder.texts() == TEXTS[:5]
    folder.look(6)
    assert folder.texts() == [*TEXTS[:5], "".join(TEXTS[:7]), TEXTS[5]]


def test_lost_files_are_named_with_the_cause_and_may_come_back(tmp_path):
    folder = Folder(tmp_path)
    for name in ("a.jsonl", "a.csv", "a.parquet", "lines.txt"):
        folder.write(name, GROWING[name])
    folder.write("cut.jsonl.gz", GROWING["a.jsonl.gz"][:-5])
    assert len(folder.look(10).added) == 4
    (tmp_path / "a.jsonl").unlink()
    folder.write("a.csv", GROWING["a.csv"][:50])
    folder.write("a.parquet", samples.parquet(TEXTS * 2))
    lost = {"a.jsonl": "has vanished", "a.csv": "has shrunk", "a.parquet": "has been rewritten"}
    assert folder.look(10) == ([], lost, [])
    folder.write("a.jsonl", GROWING["a.jsonl"])
    assert folder.look(1000) == ([], {}, ["a.jsonl"])
    assert folder.watcher.stuck(folder.now) == ["cut.jsonl.gz"]
    (tmp_path / "a.jsonl").unlink()
    folder.look(1)
    folder.write("a.jsonl", GROWING["a.jsonl"] * 2)
    assert "needs a new name" in folder.look(10).gone["a.jsonl"]


def test_a_stray_quote_holds_back_no_row(tmp_path):
    folder = Folder(tmp_path)
    folder.write("a.csv", b'id,text\n1,a 5" nail\n2,plain\n3,"not\nyet')
    folder.look(6)
    assert folder.texts() == ['a 5" nail', "plain"]


def test_a_file_that_is_empty_at_the_start_joins_when_it_is_written(tmp_path):
    folder = Folder(tmp_path)
    folder.watcher.known.sizes["a.json"] = 0
    folder.write("a.json", GROWING["a.json"])
    folder.look(6)
    assert folder.texts() == TEXTS
