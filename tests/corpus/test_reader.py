import csv
import gzip
import io
import json
import random
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.base.progress import no_progress
from lmstream.data.files.plan import Plan
from lmstream.data.files.storage import CorpusFile, StoredFile
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.records import MAX_RECORD_CHARS, BadText, ReadOptions, Reason, Text
from tests.kit import read_all
from tools import samples, tiny
from tools.checks import fuzz_readers

ANY_TEXT = st.text(st.sampled_from('ab я語🙂\n\t",;\\\u2028.'), max_size=200)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
VERSE = "Роза, «и» всё;\n    вторая строка\n\n\tтретья. " * 3


def read(name, content, *how, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_all(Path(folder, name), *how, **options)


def contents(*arguments, **options):
    return [record.content if isinstance(record, Text) else record for record in read(*arguments, **options)]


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


@pytest.mark.parametrize("name", samples.NAMES)
@settings(max_examples=12)
@given(
    texts=st.lists(ANY_TEXT, min_size=1, max_size=8), piece_bytes=st.integers(40, 3000), shuffle=st.booleans()
)
def test_any_cut_of_any_format_gives_the_same_texts(name, texts, piece_bytes, shuffle):
    assert contents(name, samples.write(name, texts), piece_bytes, shuffle) == texts


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.zst", "a.json", "a.csv.gz", "a.tar", "lines.zip", "a.parquet"]
)
def test_a_file_larger_than_any_buffer_is_spread_over_its_pieces(name):
    texts = [tiny.prose(30_000 if seed == 200 else 300, seed) for seed in range(400)]
    content = samples.write(name, texts)
    assert contents(name, content, 30_000) == contents(name, content, 70_000, True) == texts


@given(ANY_TEXT.filter(bool), ENCODINGS, st.integers(1, 80), st.booleans(), st.booleans())
def test_any_cut_of_a_plain_file_gives_one_text_cut_only_between_words(
    text, encoding, piece_bytes, crlf, shuffle
):
    parts = read(
        "a.txt", (text.replace("\n", "\r\n") if crlf else text).encode(encoding), piece_bytes, shuffle
    )
    assert "".join(part.content for part in parts) == text
    assert [part.begins for part in parts] == [True] + [False] * (len(parts) - 1)
    assert [part.ends for part in parts] == [False] * (len(parts) - 1) + [True]
    assert all(part.content[0] == " " and part.content[1].isalpha() for part in parts[1:])


@given(st.text("aя \n", min_size=1), ENCODINGS, st.integers(1, 30), st.sampled_from(["\n", "\r\n"]))
def test_any_cut_gives_the_same_lines_and_paragraphs(text, encoding, piece_bytes, newline):
    lines = [line if line.strip() else "" for line in text.split("\n")]
    paragraphs = [each.strip("\n") for each in "\n".join(lines).split("\n\n") if each.strip()]
    stored = text.replace("\n", newline).encode(encoding)
    for name, content in [("a.txt", stored), ("a.txt.gz", gzip.compress(stored))]:
        assert contents(name, content, piece_bytes, split="line") == list(filter(None, lines))
        assert contents(name, content, piece_bytes, split="paragraph") == paragraphs


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("alphabet", ["語🙂я", "語句。\n", "ab cd"])
def test_text_with_no_line_break_or_no_space_is_cut_into_bounded_parts(alphabet, ending):
    text = "".join(alphabet[ord(letter) % len(alphabet)] for letter in tiny.prose(200_000))
    parts = read(f"a.txt{ending}", gzip.compress(text.encode(), 1) if ending else text.encode(), 100_001)
    assert "".join(part.content for part in parts) == text
    assert max(len(part.content) for part in parts) < len(text) / 1.4


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1251", "koi8-r"]
)
def test_every_encoding_gives_the_same_text_or_names_the_setting(name, encoding):
    verse = VERSE.replace("«", "").replace("»", "")
    content = (verse if name == "a.txt" else samples.TEXT_FORMATS[name]([verse])).encode(encoding)
    if encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert contents(name, content) == contents(name, content, encoding=encoding) == [verse]
    else:
        [bad] = read(name, content)
        assert name in bad.problem and "data.encoding" in bad.problem
        assert ("UTF-16 without a byte-order mark" in bad.problem) == encoding.startswith("utf-16")
        assert contents(name, content, encoding=encoding) == [verse]


def test_the_error_for_a_code_page_gives_an_example_and_no_guess():
    [bad] = read("a.txt", (VERSE * 100).encode("cp1251"))
    assert bad.problem.endswith("set data.encoding to its encoding, such as cp1252, cp1251 or utf-16-le")


def test_a_large_legacy_file_is_cut_between_words():
    text = "plain English first. " * 5000 + VERSE * 2000
    parts = read("a.txt", text.encode("cp1251"), 50_000, encoding="cp1251")
    assert "".join(part.content for part in parts) == text
    assert all(part.content[0] == " " for part in parts[1:])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Export of May\r\n\r\nId; Text \r\n1;"one; ""1"""\r\n;\r\n\r\n2;two\r\n'),
        ("a.csv", 'sep=,\nid, text\n1, "one; ""1"""\nid, text\n2, two'),
        ("a.csv", 'text,,\r"one; ""1""",,\rtwo,,\r'),
        ("a.csv", 'text\none; "1"\ntwo\n'),
        ("a.tsv", 'text\tlabel\none; "1"\t0\ntwo\t1\n'),
        ("a.jsonl", '\ufeff{"text": "one; \\"1\\""},\r\n\r\n\ufeff"two"'),
        ("a.json", '{\n "text": "one; \\"1\\""\n}\n{\n "text": "two"\n}'),
    ],
)
def test_files_as_they_are_really_saved(name, content):
    assert contents(name, content) == ['one; "1"', "two"]


def test_a_stray_quote_costs_no_other_row():
    assert contents("a.tsv", 'id\ttext\n1\t"unpaired\n2\ttwo\n3\t"so" he said\n') == [
        '"unpaired',
        "two",
        '"so" he said',
    ]
    first, two, extra, three = contents("a.csv", 'id,text\n1,"unpaired\n2,two\n3,un,quoted\n4,"three"\n')
    assert (first.problem[:13], two, extra.problem[:13], three) == (
        "a.csv, line 2",
        "two",
        "a.csv, line 4",
        "three",
    )


@pytest.mark.parametrize("delimiter", [",", ";", ", ", "\t"])
@pytest.mark.parametrize("columns", ["id text", "text label", "id text label", "label id text"])
def test_the_rows_between_two_stray_quotes_are_counted_as_doubtful(columns, delimiter):
    texts = ["the first", '"opens here', "lies between", 'a nail of 5"', "the last"]
    rows = [{"id": str(id), "text": text, "label": "ab"[id % 2]} for id, text in enumerate(texts)]
    lines = [columns.split(), *([row[name] for name in columns.split()] for row in rows)]
    first, _, last, doubt = contents("a.csv", "".join(delimiter.join(line) + "\n" for line in lines))
    assert (first, last, doubt.reason) == (texts[0], texts[-1], Reason.MAYBE_MISREAD)
    assert doubt.problem.startswith("a.csv, line 3") and "2 lines" in doubt.problem


def test_a_tsv_file_that_is_seen_to_quote_nothing_keeps_the_rows_between_two_quotes():
    texts = ['he said "so"', '"opens here', "lies between", 'a nail of 5"', "the last"]
    assert contents("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)) == texts


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_what_a_csv_writer_wrote_is_read_as_csv_reader_reads_it(delimiter, quoting):
    """The cells hold small tables of the file's own form."""
    draw = random.Random(f"{delimiter} {quoting}")

    def cell(width):
        words = ["Paris", "Here it is:", "2", "3", '5"', '"so"', '"', "a b"]
        sizes = [draw.choice([1, width, width, width + 1]) for _ in range(draw.randint(1, 4))]
        return "\n".join(delimiter.join(draw.choices(words, k=size)) for size in sizes)

    for _ in range(40):
        draw.shuffle(names := ["prompt", "completion", *["id"] * draw.randint(0, 1)])
        rows = [[number if name == "id" else cell(len(names)) for name in names] for number in range(8)]
        csv.writer(content := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([names, *rows])
        expected = list(csv.DictReader(io.StringIO(content.getvalue()), delimiter=delimiter))
        plain, chats = (
            [each for each in read("a.csv", content.getvalue(), **options) if not is_doubt(each)]
            for options in [{"text_field": "completion"}, {"parser": ConversationParser()}]
        )
        assert [each.content for each in plain] == [row["completion"] for row in expected]
        said = [[message["content"] for message in each.messages] for each in chats]
        assert said == [[row["prompt"], row["completion"]] for row in expected]


def is_doubt(record):
    return isinstance(record, BadText) and record.reason == Reason.MAYBE_MISREAD


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('text,label\nfine,a\n"opens here,b\na nail of 5",a\n', "1 line "),
        ('id,text\n1,fine\n2,"cut, and never closed\n3,between\n4,a, b\n5,5"\n', "3 lines "),
    ],
)
def test_rows_that_two_stray_quotes_may_have_merged_are_counted(content, rows):
    *texts, doubt = contents("a.csv", content)
    assert texts == [row["text"] for row in csv.DictReader(io.StringIO(content))]
    assert doubt.reason == Reason.MAYBE_MISREAD
    assert doubt.problem.startswith("a.csv, line 3") and rows in doubt.problem


@pytest.mark.parametrize("columns", [["text"], ["id", "text"], ["text", "label"], ["id", "text", "label"]])
def test_a_text_of_several_lines_is_not_taken_for_rows(columns):
    texts = ["Dear Sir,\nthank you,\nAnn", "Well, yes\nWell, no\nperhaps", "one\n\ntwo", "a, b\nc, d\ne, f"]
    writer = csv.DictWriter(content := io.StringIO(), columns, extrasaction="ignore")
    writer.writeheader()
    writer.writerows({"id": id, "text": text, "label": "good"} for id, text in enumerate(texts))
    assert contents("a.csv", content.getvalue()) == texts


@pytest.mark.parametrize(("name", "piece_bytes"), [("a.jsonl", 1 << 20), ("a.jsonl", 20), ("a.jsonl.gz", 20)])
def test_bad_records_are_skipped_with_file_and_line(name, piece_bytes):
    lines = [
        '{"text": "ok"}',
        '{"text": null}',
        '{"text": 7}',
        '{"body": "x"}',
        "{broken",
        '{"text": "\\ud800"}',
    ]
    content = "\n".join([*lines, '{"a":' * 300 + "1" + "}" * 300, "[" * 2000, '{"text": "last"}']).encode()
    first, *bad, last = contents(
        name, gzip.compress(content) if name.endswith("gz") else content, piece_bytes
    )
    assert (first, last) == ("ok", "last")
    assert [text.problem.partition(":")[0] for text in bad] == [f"{name}, line {n}" for n in range(2, 9)]
    assert [text.reason for text in bad[-2:]] == ["over a limit"] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow"])
def test_a_wrong_field_lists_those_that_exist(name):
    [bad] = read(name, samples.write(name, ["one"]), text_field="body")
    assert "data.text_field can be one of: id, text" in bad.problem


def test_a_field_may_be_nested():
    assert contents("a.jsonl", '{"doc": {"body": "one"}}', text_field="doc.body") == ["one"]


@pytest.mark.parametrize("ending", samples.COMPRESSIONS)
def test_joined_streams_and_padding_are_one_file(ending):
    compress = samples.COMPRESSIONS[ending]
    assert contents(f"a.txt{ending}", compress(b"one ") + compress(b"two") + bytes(8), 7) == ["one two"]


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in samples.NAMES
        if name not in ("a.jsonl", "lines.json", "a.csv", "semicolons.CSV", "a.tsv")
    ],
)
def test_a_file_cut_short_is_never_taken_for_a_clean_end(name):
    content = samples.write(name, [tiny.prose(300, seed) for seed in range(60)])
    for length in (len(content) // 2, len(content) // 2 // 512 * 512):
        records = read(name, content[:length], 4096)
        assert any(name in record.problem for record in records if isinstance(record, BadText))
        assert read(name, content[:length], 4096, True) == records


def test_a_wrong_checksum_taints_the_text_before_it():
    [bad] = read("a.txt.gz", gzip.compress(b"some text")[:-8] + bytes(8))
    assert "not a whole gzip file" in bad.problem


@pytest.mark.parametrize("ending", [".gz", ".zst"])
def test_a_decompression_bomb_is_refused(ending):
    [bad] = read(f"a.txt{ending}", samples.COMPRESSIONS[ending](b"a" * 10**7) * 30)
    assert (bad.reason, "128 MiB" in bad.problem) == ("over a limit", True)


def test_a_record_over_the_limit_is_skipped_alone():
    content = samples.json_lines(["first", "a" * MAX_RECORD_CHARS, "last"])
    first, bad, last = contents("a.jsonl", content, 1 << 23)
    assert (first, bad.reason, "line 2" in bad.problem, last) == ("first", "over a limit", True, "last")


def test_binaries_and_hidden_members_are_no_text():
    image = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 9
    members = {
        "a.md": b"one",
        "b.png": image,
        "LICENSE": image,
        "__MACOSX/._a.md": b"junk",
        "c.jsonl.gz": gzip.compress(b'"two"'),
    }
    for name, content in [("a.zip", samples.zip_of(members)), ("a.tar", samples.tar_of(members))]:
        records = read(name, content)
        assert [record.content for record in records if isinstance(record, Text)] == ["one", "two"]
        assert [record.reason for record in records if isinstance(record, BadText)] == [
            "left out as binary"
        ] * 2


def test_a_webdataset_sample_without_plain_text_gives_its_json():
    assert contents("a.tar", samples.tar_of({"1.json": json.dumps({"text": "one"}).encode()})) == ["one"]


def test_of_a_parquet_file_only_a_part_of_the_text_column_is_read(tmp_path, monkeypatch):
    texts = [tiny.prose(100, seed) for seed in range(2000)]
    columns = pyarrow.table({"html": [text * 9 for text in texts], "text": texts})
    pyarrow.parquet.write_table(columns, tmp_path / "a.parquet", row_group_size=50, compression="none")
    plan, fetched, fetch = (
        Plan([CorpusFile("a.parquet", (tmp_path / "a.parquet").stat().st_size)]),
        [],
        StoredFile._fetch,
    )
    monkeypatch.setattr(
        StoredFile,
        "_fetch",
        lambda self, start, stop: fetched.append(stop - start) or fetch(self, start, stop),
    )
    found = PieceReader(str(tmp_path), ReadOptions(), plan.piece_bytes, no_progress).records(plan.piece(5))
    first = texts.index(found[0].content)
    assert [text.content for text in found] == texts[first : first + len(found)]
    assert sum(fetched) < plan.piece_bytes / 3


def test_a_short_fuzz_finds_nothing():
    outcomes, failures = fuzz_readers.fuzz(1000, seed=1)
    assert (failures, len(outcomes) > 4) == ([], True)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("gbk", ["今天天气很好", "谢谢", "学校", "什么时候"]),
        ("cp1251", ["Добрий день", "Ні", "Він"]),
        ("cp932", ["日本語です", "表"]),
    ],
)
def test_short_records_in_a_code_page_never_pass_for_utf8(encoding, words):
    assert contents("a.txt", "\n".join(words).encode(encoding), 7, split="line", encoding=encoding) == words
    assert contents("a.json", samples.json_array(words).encode(encoding), encoding=encoding) == words
    text = words[0] * 30_000
    assert "".join(contents("a.txt", text.encode(encoding), 100_001, encoding=encoding)) == text


def test_neither_a_title_nor_a_row_of_data_is_taken_for_the_header():
    [bad] = read("a.csv", "id,type,body\n1,text,Hello\n2,image,World\n")
    assert "id, type, body" in bad.problem
    for content in (
        "Text,,\nid,label,text\n1,0,one\n",
        "Text\nid,text\n1,one\n",
        "\n" * 60 + "id,text\n1,one",
    ):
        assert contents("a.csv", content) == ["one"]


def test_rows_are_neither_merged_nor_cut():
    assert contents("a.tsv", 'id\ttext\n0\t5" long\n1\t"It began\n2\tmiddle\n3\tit ended"\n') == [
        '5" long',
        '"It began',
        "middle",
        'it ended"',
    ]
    assert contents("a.csv", 'id,text,note\n1,"one\nfoo, bar\nend"\n') == ["one\nfoo, bar\nend"]
    assert contents("a.csv", 'id,text\r1,"a\nb"\r2,c\r') == ["a\nb", "c"]
    assert read("a.csv", "text,note\nHello, world,\n")[0].reason == "malformed"


def test_a_gzip_that_runs_into_zeros_gives_no_invented_text():
    content = samples.write("a.jsonl.gz", [tiny.prose(300, seed) for seed in range(50)])
    [bad] = read("a.jsonl.gz", content[: len(content) // 2] + bytes(200_000))
    assert bad.reason == "in a damaged file"
