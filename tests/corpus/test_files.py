import os

import pytest

from lmstream import InputError
from lmstream.data.files.listing import list_corpus
from lmstream.data.formats.decompress import ChunkStream


def names(*entries):
    return [file.name for file in list_corpus("data.train", [str(entry) for entry in entries]).files]


def test_a_folder_a_glob_and_a_list_name_the_same_corpus(bench):
    files = [bench.write(f"c/{name}", "text") for name in ("z.txt", "sub/b.JSONL", "a.txt.gz")]
    folder = bench.folder / "c"
    expected = ["a.txt.gz", "sub/b.JSONL", "z.txt"]
    assert names(folder) == names(folder / "**" / "*") == names(*files) == names(*files[::-1]) == expected


def test_a_file_reached_twice_counts_once(bench):
    (bench.corpus / "link.txt").symlink_to(bench.corpus / "a.txt")
    (bench.corpus / "loop").symlink_to(bench.corpus)
    os.link(bench.corpus / "a.txt", bench.corpus / "hard.txt")
    assert names(bench.corpus, bench.corpus / "a.txt") == ["a.txt", "hard.txt"]


def test_other_files_are_left_out_and_reported(bench):
    bench.write("corpus/picture.png", b"\x89PNG")
    bench.write("corpus/.git/notes.txt", "hidden")
    listing = list_corpus("data.train", str(bench.corpus))
    assert ([file.name for file in listing.files], listing.left_out) == (
        ["a.txt"],
        {"of no known format": ["picture.png"], "hidden": [".git"]},
    )


@pytest.mark.parametrize("name", ["pipe:x.txt", "a{1..3}.txt", "[old].txt", "what?.txt"])
def test_an_odd_name_is_the_file_that_it_is(bench, name):
    bench.write("odd [1]/o.txt", "a pattern would match this")
    assert names(bench.write(f"odd [1]/{name}", "text")) == [name]


def test_a_glob_works_below_a_folder_that_looks_like_one(bench):
    bench.write("odd [1]/a.txt", "text")
    assert names(bench.folder / "odd [1]" / "*.txt") == ["a.txt"]


def test_a_broken_link_is_named(bench):
    (bench.corpus / "gone.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"gone\.txt"):
        names(bench.corpus)


def test_a_read_without_a_size_gives_all_the_chunks():
    stream = ChunkStream(iter([b"hello", b"world"]))
    assert (stream.read(1), stream.read(), stream.tell()) == (b"h", b"elloworld", 10)
