import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.labelled import LabelledParser
from lmstream.data.texts.questions import QuestionParser
from lmstream.data.texts.records import BadText
from tests.kit import read_all
from tools.tiny_tasks import as_lines, questions

NAMED, NUMBERED = LabelledParser("text", "text_pair", "label"), LabelledParser("1", "2", "0")
ROWS = [("Yes, «quite».", 'He said "no"', "1"), ("two\nlines", "=1+1", "0"), ("label", "a;b\tc", "1")]
RECORDS = [{"label": int(label), "text": text, "text_pair": pair} for text, pair, label in ROWS]


def read(folder, name, content, parser, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_all(folder / name, parser=parser, **options)


def labelled(records):
    return [
        each.problem if isinstance(each, BadText) else (each.content, each.pair, each.label)
        for each in records
    ]


def table(records, header=True, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(
        [*[list(records[0])] * header, *(each.values() for each in records)]
    )
    return stream.getvalue()


def parquet(records):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), stream, row_group_size=2)
    return stream.getvalue()


@pytest.mark.parametrize("parser", [NAMED, NUMBERED])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(RECORDS)),
        ("a.csv", table(RECORDS, delimiter=";")),
        ("a.tsv", table(RECORDS, delimiter="\t")),
        ("a.tsv", table(RECORDS, delimiter="\t", quoting=csv.QUOTE_NONNUMERIC)),
        ("a.jsonl", as_lines(RECORDS)),
        ("a.json", json.dumps([each | {"label": float(each["label"])} for each in RECORDS], indent=1)),
        ("a.parquet", parquet(RECORDS)),
    ],
    ids=range(7),
)
def test_every_format_gives_the_same_labelled_pairs(tmp_path, name, content, parser):
    assert labelled(read(tmp_path, name, content, parser)) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_with_no_header_keeps_its_first_row(tmp_path, delimiter):
    content = table(RECORDS, header=False, delimiter=delimiter)
    assert labelled(read(tmp_path, "a.tsv" if delimiter == "\t" else "a.csv", content, NUMBERED)) == ROWS


def test_a_quoted_last_cell_keeps_its_paragraphs(tmp_path):
    content = table([{"label": 1, "text": "a", "text_pair": "one\n\ntwo"}], delimiter="\t")
    assert labelled(read(tmp_path, "a.tsv", content, NAMED)) == [("a", "one\n\ntwo", "1")]


def test_an_empty_text_in_a_table_of_one_column_is_a_record(tmp_path):
    content = table([{"text": text} for text in ("a", "", "b")]) + "\n"
    found = read(tmp_path, "a.csv", content, LabelledParser("text", None, None))
    assert [each.content for each in found] == ["a", "", "b"]


def test_numbered_columns_pass_over_a_header(tmp_path):
    content = "Quality\t#1 String\t#2 String\n1\ta\tb\n0\tc\td\n"
    assert labelled(read(tmp_path, "msr.txt", content, NUMBERED)) == [("a", "b", "1"), ("c", "d", "0")]


@pytest.mark.parametrize("first", ["\tFine\tgood", "NaN\tFine\tgood", "about 1\tA fine, warm film\tgood"])
def test_a_dirty_first_row_is_not_taken_for_a_header(tmp_path, first):
    assert len(read(tmp_path, "a.tsv", f"{first}\n1\ta\tb\n0\tc\td\n", LabelledParser("1", None, "0"))) == 3


CELLS = st.text('ab ",', min_size=1).filter(lambda cell: '""' not in cell)


@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from("01")), min_size=1, max_size=6))
def test_glue_rows_are_read_as_written_whatever_their_quotes(tmp_path_factory, rows):
    content = "\ufefftext\ttext_pair\tlabel\n" + "".join("\t".join(row) + "\n" for row in rows)
    assert labelled(read(tmp_path_factory.getbasetemp(), "glue.tsv", content, NAMED)) == rows


@pytest.mark.parametrize(
    ("name", "content", "parser", "words"),
    [
        (
            "a.csv",
            "text,stars\na,1\n",
            LabelledParser("text", None, "label"),
            "data.label_field can be one of: text, stars",
        ),
        ("a.tsv", "1\tgood\n", LabelledParser("text", None, "label"), "give each field as a column's number"),
        (
            "a.tsv",
            "1\tgood\n",
            LabelledParser("2", None, "1"),
            "data.text_field is 2, but its columns are numbered from 0 to 1",
        ),
        ("a.csv", "text,text_pair,label\na,b,\n", NAMED, 'a.csv, line 2: "label" is empty'),
        ("a.jsonl", '\n{"text": "a", "text_pair": "b", "label": [1]}', NAMED, 'line 2: "label" holds list'),
        ("a.jsonl", '{"messages": []}', None, "or set task=chat"),
        ("a.txt", "only words\n", NAMED, "plain text has no fields"),
        ("a.jsonl", '{"question": "a", "context": "b"}', QuestionParser(), 'no field "answers"'),
        ("a.jsonl", '{"question": "a", "context": "0", "answer": 0}', QuestionParser(), "int, not text"),
        ("a.jsonl", '{"text": "a"}', ConversationParser(), 'no field "messages" or "prompt"'),
        ("a.jsonl", '{"messages": ["a"]}', ConversationParser(), "write each message as"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(tmp_path, name, content, parser, words):
    [bad] = read(tmp_path, name, content, parser)
    assert words in bad.problem


def squad(flat):
    def paragraph(each):
        answers = [{"text": each["answers"]["text"][0], "answer_start": each["answers"]["answer_start"][0]}]
        return {
            "qas": [{"id": each["id"], "question": each["question"], "answers": answers}],
            "context": each["context"],
        }

    return [{"title": "A", "paragraphs": [paragraph(each)]} for each in flat]


@pytest.mark.parametrize("form", ["version first", "version last", "gzip", "lines", "parquet"])
def test_squad_in_many_pieces_gives_each_question_once(tmp_path, form):
    flat = questions(40)
    name, content = {
        "version first": ("a.json", json.dumps({"version": "v2.0", "data": squad(flat)})),
        "version last": ("a.json", json.dumps({"data": squad(flat), "version": 1.1}, indent=2)),
        "gzip": ("a.json.gz", gzip.compress(json.dumps({"data": squad(flat)}).encode())),
        "lines": ("a.jsonl", as_lines(flat)),
        "parquet": ("a.parquet", parquet(flat)),
    }[form]
    found = read(tmp_path, name, content, QuestionParser(), piece_bytes=1024, shuffle=True)
    assert [(each.id, each.content, *each.answers[0]) for each in found] == [
        (each["id"], each["context"], *each["answers"]["text"], *each["answers"]["answer_start"])
        for each in flat
    ]


def test_a_squad_file_may_be_larger_than_any_record(tmp_path, monkeypatch):
    monkeypatch.setattr("lmstream.data.formats.json_files.MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr("lmstream.data.formats.plain_text.MAX_RECORD_CHARS", 1000)
    found = read(
        tmp_path, "a.json", json.dumps({"data": squad(questions(40))}), QuestionParser(), piece_bytes=256
    )
    assert [each.id for each in found] == [f"q{number}" for number in range(40)]


@pytest.mark.parametrize("cut", [1, 2, 50])
def test_a_squad_file_cut_short_is_reported(tmp_path, cut):
    *good, bad = read(tmp_path, "a.json", json.dumps({"data": squad(questions(3))})[:-cut], QuestionParser())
    assert (len(good) >= 2, "cut short" in bad.problem) == (True, True)


@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": "Ho", "tool_calls": None},
            ]
        },
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
        {"prompt": "Hi", "completion": "Ho"},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "completion": "Ho"},
    ],
)
def test_every_form_of_conversation_gives_the_same_messages(tmp_path, record):
    for name, content in [("a.jsonl", as_lines([record])), ("a.parquet", parquet([record]))]:
        [found] = read(tmp_path, name, content, ConversationParser())
        assert found.messages == [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]


def test_messages_may_have_another_name(tmp_path):
    messages, parser = [{"role": "user", "content": "Hi"}], ConversationParser(list_field="talk")
    assert read(tmp_path, "a.parquet", parquet([{"talk": messages}]), parser)[0].messages == messages
    assert read(tmp_path, "a.txt", "Hi\n", ConversationParser(False, "talk"))[0].messages == messages


FIELDS = (
    "text text_pair label data paragraphs qas question context answers answer answer_start messages prompt"
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "a", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from([*FIELDS.split(), "completion", "role", "content"]), inner, max_size=4
        )
    ),
    max_leaves=8,
)


@given(VALUES)
def test_any_json_gives_examples_or_a_named_reason(tmp_path_factory, value):
    for parser in (NAMED, NUMBERED, QuestionParser(), ConversationParser()):
        for each in read(tmp_path_factory.getbasetemp(), "any.jsonl", as_lines([{}, value]), parser):
            assert (each.problem if isinstance(each, BadText) else each.place).startswith("any.jsonl, line ")


@given(st.lists(st.sampled_from([*'\t\n\r,;" 01a\0', "text", "label", "text_pair", "prompt", "completion"])))
def test_any_table_gives_examples_or_a_named_reason(tmp_path_factory, parts):
    for name in ("any.csv", "any.tsv", "any.txt"):
        for parser in (NAMED, NUMBERED, LabelledParser("0", None, None), ConversationParser()):
            for each in read(tmp_path_factory.getbasetemp(), name, "".join(parts) or " ", parser):
                assert (each.problem if isinstance(each, BadText) else each.place).startswith(name)
