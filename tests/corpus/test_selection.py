"""data.exclude, data.where, data.template and data.language."""

import csv
import io

import pyarrow
import pyarrow.parquet
import pytest

import lmstream
from lmstream.base.config.conditions import is_excluded, satisfies
from lmstream.data.texts.records import Reason, Text
from lmstream.data.texts.selection import Selection
from tests.kit import read_all
from tools import sample_documents, samples, tiny_tasks

ROWS = [
    {"title": "A", "body": "one", "lang": "ru", "score": 0.9},
    {"title": "B", "body": "two", "lang": "en", "score": 0.95},
    {"title": "C", "body": "three", "lang": "RU", "score": 0.5},
    {"title": None, "body": "four {x}", "lang": "ru", "score": 0.8},
    {"title": "E", "body": "five", "lang": "ru", "score": None},
]
ENGLISH = "The ferry leaves at noon, and it is back in the harbour before it gets dark. "
RUSSIAN = "Паром отходит в полдень и возвращается в гавань ещё до наступления темноты. "


def as_file(name):
    cells = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
    if name.endswith("csv"):  # as a German spreadsheet saves it
        csv.writer(stream := io.StringIO(), delimiter=";").writerows([[], *cells])
        return stream.getvalue().replace("0.", "0,").replace("score", "Score")
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), stream := io.BytesIO())
        return stream.getvalue()
    return sample_documents.workbook(cells) if name.endswith("xlsx") else tiny_tasks.as_lines(ROWS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.xlsx"])
def test_where_and_template_give_the_same_in_every_format(bench, name):
    overrides = ["data.where.lang=ru", "data.where.score=>=0.8", r"data.template={title}\n{{{body}}}"]
    data = lmstream.load_config(None, bench.settings(*overrides)).data
    found = read_all(path := bench.write(name, as_file(name)), selection=Selection(data.where, data.template))
    out = Reason.OUTSIDE_WHERE
    assert [each.content if isinstance(each, Text) else each.reason for each in found] == [
        "A\n{one}",
        out,
        out,
        "\n{four {x}}",
        out,
    ]
    [first, *_] = read_all(path, text_field="body", selection=Selection({"scor": "1"}))
    assert (first.reason, "data.where can be one of" in first.problem) == (Reason.NO_TEXT, True)


@pytest.mark.parametrize(
    ("condition", "meeting", "failing"),
    [
        (">=0.5, <0.9", [0.5, "0,7"], [0.9, "high", None, ""]),
        (["ru", "uk"], ["UK", ["en", "ru"]], ["en", None]),
        ("!=spam", ["ham", None, 3], ["Spam"]),
        ("true", [True, "TRUE"], [False, 1]),
        ("3", [3, 3.0, " 3"], [30]),
        (">2020-06-01", ["2021-01-01T10:00"], ["2019-12-31", None]),
        (">=2020, <=2021", ["2021-05-01", 2020], ["2019-12-31", "2022-01-01"]),
        ("!=en", [["ru"], []], [["en", "ru"]]),
        ("12345678901234567890", [12345678901234567890], [12345678901234567891]),
        ("salt and pepper", ["Salt and pepper"], ["salt"]),
    ],
)
def test_conditions(condition, meeting, failing):
    assert [satisfies(each, condition) for each in meeting + failing] == [True] * len(meeting) + [
        False
    ] * len(failing)


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("*.pdf", ["a.pdf", "in/b.PDF"], ["a.pdf.txt"]),
        ("drafts/", ["drafts/a.txt", "x/drafts/y/a.txt"], ["old-drafts/a.txt"]),
        ("in/*.txt", ["in/a.txt"], ["in/sub/a.txt", "x/in/a.txt"]),
        ("**/old/[!a]?.md", ["old/b1.md", "x/y/old/c2.md"], ["old/a1.md"]),
        ("_sources/**", ["_sources/a/b.txt"], ["x.txt"]),
    ],
)
def test_patterns(pattern, matching, others):
    assert [name for name in matching + others if is_excluded(name, [pattern])] == matching


def test_choices_are_counted_by_reason_and_are_no_cause_for_a_warning(bench):
    bench.write("mixed/a.jsonl", samples.json_lines([ENGLISH * 3] * 6 + [RUSSIAN * 3] * 2))
    bench.write(
        "mixed/b.zip", samples.zip_of({"old/a.txt": RUSSIAN.encode() * 3, "new/a.txt": RUSSIAN.encode() * 4})
    )
    settings = bench.settings("data.train=mixed", "data.exclude=old")
    everything = bench.cli("prepare", *settings, "--json").json
    assert everything["languages"] == {"en": pytest.approx(0.64, abs=0.1), "ru": pytest.approx(0.36, abs=0.1)}
    assert everything["copies_share"] >= 6 / 9
    russian = bench.cli("prepare", *settings, "data.language=ru", "--json").json
    assert (russian["texts"], russian["rejected"]) == (3, {Reason.OTHER_LANGUAGE: 6, Reason.EXCLUDED: 1})
    assert not [each for each in russian["warnings"] if "rejected" in each or "bad" in each]
    assert (
        "(en): The ferry"
        in bench.cli("check", *settings, "data.language=ru", "eval.blocks=1", "--show", 1).out
    )

    bench.cli("prepare", *settings, "data.language=de").refused("9 in another language")
    bench.cli("prepare", *settings, "data.language=xx").refused("data.language", " ru ")
    bench.cli("prepare", *settings, "data.exclude=*").refused("data.exclude")
    bench.cli("prepare", *settings, "data.where.score==>1").refused("data.where", ">=0.5")
    assert "matches typo" in bench.cli("prepare", *bench.settings("data.exclude=typo")).err
