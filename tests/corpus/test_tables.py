"""Every row of a table is read or counted."""

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from lmstream.data.texts.labelled import LabelledParser
from lmstream.data.texts.records import BadText, Text
from tests.kit import read_all
from tools import tiny


def read(folder, content, **options):
    (folder / "a.csv").write_text(content)
    found = read_all(folder / "a.csv", **options)
    texts = [each.content for each in found if isinstance(each, Text)]
    return texts, [each.problem for each in found if isinstance(each, BadText)]


@pytest.mark.parametrize(
    "content",
    [
        "one\ntwo\nText\nthree\nText\nfour\n",
        "one,Image\ntwo,Text\nthree,Audio\n",
        "1,Text,Hello\n2,Image,World\n",
        "1,text,Hello\n2,image,World\n",
    ],
)
def test_a_cell_that_says_text_costs_no_row_uncounted(tmp_path, content):
    texts, problems = read(tmp_path, content)
    assert len(texts) + len(problems) == content.count("\n")
    assert all("if the table has no header" in each for each in problems)


def test_a_table_that_plainly_has_no_header_is_refused_with_the_remedy(tmp_path):
    content = "1,Text,Hello\n2,Image,World\n3,Text,Again\n"
    texts, [problem] = read(tmp_path, content)
    assert (texts, "give each field as a column's number" in problem) == ([], True)
    assert read(tmp_path, content, text_field="2") == (["Hello", "World", "Again"], [])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("0,a\n1,b\n2,c\n", {"text_field": "1"}, ["a", "b", "c"]),
        ("id,2019\n1,a\n2,b\n", {"text_field": "2019"}, ["a", "b"]),
        ("a,Text\nb,Image\nc,Text\n", {"parser": LabelledParser("0", None, None)}, ["a", "b", "c"]),
        ("sentiment,1\nb,0\n0,1\n", {"parser": LabelledParser("0", None, "1")}, ["sentiment", "b", "0"]),
        ("Report\nId,Text\n1,a\nId,Text\n2,b\n", {}, ["a", "b"]),
    ],
)
def test_only_a_true_header_or_title_is_passed_over(tmp_path, content, options, expected):
    assert read(tmp_path, content, **options) == (expected, [])


def test_the_start_of_a_run_tells_of_rows_above_such_a_cell(bench):
    path = bench.write("a.csv", f"one\ntwo\nText\n{tiny.prose(600)}")
    settings = [f"data.train={path}", "data.short_texts=pack"]
    assert "3 bad texts skipped" in "".join(
        bench.cli("check", *bench.settings(*settings), "--json").json["warnings"]
    )


@pytest.mark.parametrize("name", ["a.feather", "a.parquet"])
def test_compressed_rows_over_the_limit_each_count(bench, monkeypatch, name):
    monkeypatch.setattr("lmstream.data.formats.parquet.MAX_EXPANSION", 100_000)
    write = pyarrow.feather.write_feather if name == "a.feather" else pyarrow.parquet.write_table
    write(pyarrow.table({"text": ["a" * 96] * 3000}), bench.corpus / name, compression="zstd")
    bench.write("corpus/a.txt", tiny.prose(20_000))
    bench.cli("prepare", *bench.settings()).refused("100.0% of the text", "data.max_bad_fraction")
    found = bench.cli("prepare", *bench.settings("data.max_bad_fraction=1"), "--json").json
    assert found["rejected"] == {"over a limit": 3000}
    kept = (bench.corpus / "a.txt").stat().st_size
    assert found["rejected_share"] == pytest.approx(288_000 / (288_000 + kept), abs=0.02)
