"""An archive gives the split that the same files give in a folder."""

import gzip
import os

import pytest

from lmstream.data.files.storage import StoredFile
from lmstream.data.texts.records import Text
from tests.kit import read_all
from tools import samples, tiny

PACKERS = {
    "a.zip": samples.zip_of,
    "a.tar": samples.tar_of,
    "a.tar.gz": lambda members: gzip.compress(samples.tar_of({f"./{k}": v for k, v in members.items()})),
}


@pytest.mark.parametrize("archive", PACKERS)
@pytest.mark.parametrize(
    ("names", "trained", "evaluated"),
    [
        ("w/wiki.test.raw w/wiki.train.raw w/wiki.valid.raw", "w/wiki.train.raw", "w/wiki.valid.raw"),
        ("more.txt test/pos/1.txt train/pos/1.txt", "more.txt train/pos/1.txt", "test/pos/1.txt"),
        ("src/a.txt test/a.txt", "src/a.txt test/a.txt", "src/a.txt test/a.txt"),
    ],
)
def test_each_setting_takes_its_own_split_of_an_archive(bench, archive, names, trained, evaluated):
    path = bench.write(archive, PACKERS[archive]({name: name.encode() for name in names.split()}))
    for setting, expected in [("data.train", trained), ("data.eval", evaluated), ("", names)]:
        records = read_all(path, piece_bytes=200, shuffle=True, setting=setting)
        assert [each.content for each in records if isinstance(each, Text)] == expected.split()
        assert len(records) == len(names.split())


@pytest.mark.parametrize("archive", PACKERS)
def test_the_test_split_in_an_archive_is_counted_and_gives_no_block(bench, archive):
    members = {f"wiki.{split}.raw": tiny.prose(200, len(split)).encode() for split in ("test", "train")}
    bench.write(archive, PACKERS[archive](members))
    bench.write("alone.txt", members["wiki.train.raw"])
    found, alone = (
        bench.cli("prepare", *bench.settings(f"data.train={name}"), "--json").json
        for name in (archive, "alone.txt")
    )
    assert (found["tokens"], found["rejected"]) == (alone["tokens"], {"in another split": 1})


def test_a_tar_that_is_no_dataset_is_not_read_through_for_its_names(bench, monkeypatch):
    members = {f"{number}.txt": os.urandom(200).hex().encode() for number in range(5000)}
    path = bench.write("a.tar", samples.tar_of({"test.txt": b"A pilot."} | members))
    offsets = []
    read_at = StoredFile.read_at
    monkeypatch.setattr(StoredFile, "read_at", lambda *given: offsets.append(given[1]) or read_at(*given))
    assert all(isinstance(each, Text) for each in read_all(path, setting="data.train"))
    assert len(offsets) < 1.3 * len(set(offsets))
