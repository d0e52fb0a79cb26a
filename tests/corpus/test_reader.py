import gzip
import json
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.corpus.files import CorpusFile, list_corpus
from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.texts import BadText, Text
from tests.kit import unwatched
from tools import tiny

ANY_TEXT = st.text(st.sampled_from('ab я語🙂\n\t"\\\u2028.'), max_size=300)


def read(name, content, piece_bytes=1 << 20, shuffle=False):
    """The texts of each piece."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        plan = Plan(list_corpus("data.train", folder).files, piece_bytes)
        reader, order = PieceReader(Path(folder), "text", unwatched), list(range(len(plan)))
        if shuffle:
            random.Random(0).shuffle(order)
        pieces = {index: list(reader.texts(plan.piece(index))) for index in order}
        return [text for index in sorted(pieces) for text in pieces[index]]


def stored(name, content, zipped):
    return (f"{name}.gz", gzip.compress(content)) if zipped else (name, content)


@given(st.lists(st.integers(0, 50), min_size=1), st.integers(1, 20))
def test_pieces_cover_every_byte_once(sizes, piece_bytes):
    files = [CorpusFile(f"{index}.txt", size) for index, size in enumerate(sizes)]
    plan = Plan(files, piece_bytes)
    pieces = [plan.piece(index) for index in range(len(plan))]
    covered = [
        (span.file, byte) for piece in pieces for span in piece for byte in range(span.start, span.stop)
    ]
    assert covered == [(file, byte) for file in files for byte in range(file.size)]
    for index, piece in enumerate(pieces):
        assert plan.size_of([index]) == sum(span.stop - span.start for span in piece) <= piece_bytes


@given(ANY_TEXT.filter(bool), st.integers(1, 80), st.booleans(), st.booleans())
def test_any_cut_of_a_plain_file_gives_one_text_cut_only_between_words(text, piece_bytes, zipped, shuffle):
    parts = read(*stored("a.txt", text.encode(), zipped), piece_bytes, shuffle)
    assert "".join(part.content for part in parts) == text
    assert [part.begins for part in parts] == [True] + [False] * (len(parts) - 1)
    assert [part.ends for part in parts] == [False] * (len(parts) - 1) + [True]
    assert all(part.content[0] == " " and part.content[1].isalpha() for part in parts[1:])


@given(st.lists(ANY_TEXT, min_size=1, max_size=8), st.integers(1, 200), st.booleans(), st.booleans())
def test_any_cut_of_json_lines_gives_the_same_texts(texts, piece_bytes, zipped, shuffle):
    content = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts).encode()
    assert [text.content for text in read(*stored("a.jsonl", content, zipped), piece_bytes, shuffle)] == texts


@given(st.binary(min_size=1), st.sampled_from(["a.txt", "a.jsonl"]), st.integers(1, 50))
def test_any_bytes_give_texts_or_a_reason(content, name, piece_bytes):
    for text in read(name, content, piece_bytes):
        assert text.content.encode() is not None if isinstance(text, Text) else name in text.problem


@pytest.mark.parametrize("text", ["語🙂я" * 60_000, "語句。\n" * 60_000], ids=["no breaks", "lines"])
def test_text_with_no_spaces_is_still_cut_into_bounded_parts(text):
    parts = read("a.txt", text.encode(), 100_001)
    assert "".join(part.content for part in parts) == text
    assert max(len(part.content.encode()) for part in parts) < 170_000


@pytest.mark.parametrize("zipped", [False, True])
def test_a_record_longer_than_many_pieces_is_read_once(zipped):
    texts = ["first", tiny.prose(150_000), "last"]
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    assert [text.content for text in read(*stored("a.jsonl", content, zipped), 20_000)] == texts


def test_a_byte_order_mark_and_crlf_change_nothing():
    assert read("a.txt", b"\xef\xbb\xbfone\r\n  two\r\n") == [Text("a.txt", "one\n  two\n")]
    assert read("a.jsonl", b'\xef\xbb\xbf{"text": "one"}\r\n\r\n') == [Text("a.jsonl", "one")]


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16", "utf-16-le"])
def test_other_encodings_are_rejected_and_never_misread(encoding):
    [bad] = read("a.txt", "привет, добрый мир".encode(encoding))
    assert (bad.reason, bad.problem[:5]) == ("not UTF-8", "a.txt")


def test_bad_records_are_rejected_with_file_and_line():
    lines = [
        '{"text": "ok"}',
        '{"text": null}',
        '{"body": "x"}',
        "{broken",
        '{"text": "\\ud800"}',
        "[" * 10**5,
    ]
    good, *bad = read("a.jsonl", "\n".join(lines).encode())
    assert good.content == "ok"
    assert all(isinstance(text, BadText) for text in bad)
    assert [text.problem.partition(":")[0] for text in bad] == [f"a.jsonl, line {n}" for n in range(2, 7)]
    assert "body" in bad[1].problem


def test_gzip_members_and_padding_are_one_file():
    content = gzip.compress(b"one two ") + gzip.compress(b"three four") + bytes(30)
    assert "".join(part.content for part in read("a.txt.gz", content, 7)) == "one two three four"


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-8] + bytes(8), lambda data: b"plain" + data]
)
def test_a_damaged_gzip_is_never_taken_for_a_clean_end(damage):
    content = damage(gzip.compress(tiny.prose(60_000).encode()))
    texts = read("a.txt.gz", content, 3000)
    assert "a.txt.gz is not a whole gzip file" in texts[-1].problem
    assert not any(text.ends for text in texts if isinstance(text, Text))
    assert read("a.txt.gz", content, 3000, shuffle=True) == texts
