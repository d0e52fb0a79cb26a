"""What a following run takes from files that are being written."""

import gzip
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.base.progress import no_progress
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import FileLostError
from lmstream.data.following.known_files import Changes, KnownFiles
from lmstream.data.following.watcher import FileWatcher
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import FilePlace, ReadOptions, Text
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
        self.journal = []
        self.restart()

    def restart(self):
        known = KnownFiles({})
        for entry in self.journal:
            known.apply(Changes.parse(**json.loads(entry)))
        self.watcher = FileWatcher(str(self.path), known, self.options, 0, no_progress)

    def write(self, name, content):
        (self.path / name).write_bytes(content)
        os.utime(self.path / name, (self.now, self.now))

    def look(self, after):
        self.now += after
        listing = list_corpus("data.train", str(self.path), may_be_empty=True)
        changes = self.watcher.look(listing.files, self.now)
        self.journal.append(json.dumps(changes.stored()))
        self.parts += changes.added
        return changes

    def texts(self, piece_bytes=1 << 20):
        known = self.watcher.known
        plan = Plan([part for part in self.parts if part.name not in known.gone], piece_bytes)
        options = replace(self.options, places=known.places)
        reader = PieceReader(str(self.path), options, piece_bytes, no_progress)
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
    assert folder.look(1)[:3] == ([], lost, [])
    folder.write("a.jsonl", GROWING["a.jsonl"])
    assert folder.look(1)[:3] == ([], {}, ["a.jsonl"])
    folder.look(1000)
    assert folder.watcher.stuck(folder.now) == ["cut.jsonl.gz"]


@pytest.mark.parametrize("split", ["file", "paragraph", "line"])
@pytest.mark.parametrize(
    ("encoding", "named"), [("utf-8", None), ("utf-16", None), ("gbk", "gbk"), ("shift_jis", "shift_jis")]
)
def test_a_copy_that_pauses_inside_a_character_waits(tmp_path, split, encoding, named):
    folder, content = (
        Folder(tmp_path, split=split, encoding=named),
        "一行\n\n日本 人\n\n中山".encode(encoding),
    )
    folder.write("a.txt", content[:-1])
    for pause in (0, 8, 1000):
        folder.look(pause)
    assert folder.watcher.stuck(folder.now) == ["a.txt"]
    folder.write("a.txt", content)
    folder.look(0), folder.look(1000)
    assert folder.texts() == [text.content for text in read_all(tmp_path, split=split, encoding=named)]


def test_a_page_waits_for_its_end(tmp_path):
    folder, page = Folder(tmp_path), b"<html><body><p>one</p><p>two</p></body></html>\n"
    folder.write("a.html", page[:22])
    assert not folder.look(8).added
    folder.write("a.html", page)
    folder.look(0)
    assert [file.size for file in folder.look(8).added] == [len(page)]


def record(number):
    return f"record {number}: {tiny.prose(150, number)}"


ROTATIONS = ["append", "rename", "copytruncate", "compress", "rsync", "replace", "slow cp", "look", "restart"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(ROTATIONS), max_size=12))
def test_a_log_that_is_rotated_or_replaced_in_any_way_gives_each_text_once(actions):
    with tempfile.TemporaryDirectory() as path:
        folder, log = Folder(path), Path(path, "log.jsonl")
        written, deleted = [], []

        def more(number):
            written.extend(map(record, range(len(written), len(written) + number)))
            return samples.json_lines(written[-number:]).encode()

        def rotate():
            for old in sorted(
                folder.path.glob("log.jsonl.*"), key=lambda each: -int(each.name.split(".")[2])
            ):
                _, _, number, *ending = old.name.split(".")
                old.rename(log.with_name(".".join([log.name, str(int(number) + 1), *ending])))

        folder.write(log.name, more(6))
        folder.look(6)
        for action in [*actions, "look"]:
            content = log.read_bytes()
            if action in ("append", "rsync"):
                folder.write(".part" if action == "rsync" else log.name, content + more(2))
                if action == "rsync":
                    os.replace(folder.path / ".part", log)
            elif action == "slow cp":
                folder.look(0), folder.look(6)
                folder.write(log.name, content[:4100])
                folder.look(0), folder.look(8)
                folder.write(log.name, content + more(1))
            elif action == "replace":
                deleted += [json.loads(line)["text"] for line in content.splitlines()]
                folder.write(log.name, more(len(content.splitlines()) + 1))
            elif action == "restart":
                folder.restart()
            elif action == "look":
                folder.look(0), folder.look(6)
            else:
                rotate()
                if action == "rename":
                    log.rename(folder.path / "log.jsonl.1")
                elif action == "compress":
                    folder.write("log.jsonl.1.gz", gzip.compress(content))
                else:
                    folder.write("log.jsonl.1", content)
                folder.write(log.name, more(6))
            folder.now += 0.1
        assert sorted(folder.texts()) == sorted(set(written) - set(deleted))
        assert len(folder.watcher.known.gone) <= actions.count("replace")


@pytest.mark.parametrize("rotated", ["log.jsonl-20270102", "log.jsonl-2027-01-02.gz", "done/log.jsonl"])
def test_a_log_is_known_under_a_dated_name_or_in_another_folder(tmp_path, rotated):
    folder, content = Folder(tmp_path), samples.json_lines(TEXTS).encode()
    (tmp_path / "done").mkdir()
    folder.write("log.jsonl", samples.json_lines(TEXTS[:5]).encode())
    folder.look(6)
    (tmp_path / "log.jsonl").unlink()
    folder.write(rotated, gzip.compress(content) if rotated.endswith(".gz") else content)
    assert not folder.look(6).gone
    assert folder.texts() == TEXTS


def test_a_file_without_a_fingerprint_is_known_by_its_name_size_and_time(tmp_path):
    folder = Folder(tmp_path)
    folder.watcher.known = KnownFiles({"old/a.txt": FilePlace("old/a.txt", 4, str(10**18))})
    (tmp_path / "later").mkdir()
    folder.write("b.txt", b"text")
    folder.now += 1
    folder.write("later/a.txt", b"more")
    assert [file.name for file in folder.look(6).added] == ["b.txt", "later/a.txt"]
    folder.now = 1e9
    folder.write("a.txt", b"mine")
    assert folder.look(60)[:3] == ([], {}, ["old/a.txt"])


def test_a_file_of_the_same_size_under_the_same_name_is_new_and_never_read_as_the_old_one(tmp_path):
    folder = Folder(tmp_path)
    folder.write("a.txt", b"the first text")
    folder.look(6)
    folder.write("a.txt", b"another  text!")
    with pytest.raises(FileLostError):
        folder.texts()
    assert folder.look(6).gone == {"a.txt": "has been rewritten"}
    assert folder.texts() == ["another  text!"]


def test_an_arrival_reads_no_more_after_many_others_have_come_and_gone(tmp_path, monkeypatch):
    folder, reads, pread = Folder(tmp_path), [], os.pread

    def counting(*arguments):
        reads[-1] += 1
        return pread(*arguments)

    monkeypatch.setattr(os, "pread", counting)
    for number in range(200):
        reads.append(0)
        folder.write("next.jsonl", samples.json_lines([f"{'the same beginning ' * 5}{number:04d}"]).encode())
        assert len(folder.look(6).added) == 1
    assert reads[-1] == reads[2]


def test_a_stray_quote_holds_back_no_row(tmp_path):
    folder = Folder(tmp_path)
    folder.write("a.csv", b'id,text\n1,a 5" nail\n2,plain\n3,"not\nyet')
    folder.look(6)
    assert folder.texts() == ['a 5" nail', "plain"]


def test_a_file_that_is_empty_at_the_start_joins_when_it_is_written(tmp_path):
    folder = Folder(tmp_path)
    folder.watcher.known = KnownFiles({"a.json": FilePlace("a.json", 0)})
    folder.write("a.json", GROWING["a.json"])
    folder.look(6)
    assert folder.texts() == TEXTS
