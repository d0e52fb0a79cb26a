"""Text that is misread, damaged, rewritten or over a limit is counted truly, and said briefly."""

import gzip
import json
import os
import re

import pytest
import zstandard

from lmstream.data.formats.decoding import HEAD_BYTES
from lmstream.data.texts.records import MAX_RECORD_CHARS, BadText, Text
from tests.kit import STEADY, read_all, stored_status
from tools import samples, tiny, tiny_tasks

pytestmark = pytest.mark.usefixtures("no_export")

QUICK = [*STEADY, "train.steps=1", "sample.every=off", "eval.every=off"]


def texts(path, **options):
    return [record.content for record in read_all(path, **options) if isinstance(record, Text)]


def prepared(bench, *arguments):
    return bench.cli("prepare", *bench.settings(*arguments), "--json").json


@pytest.mark.parametrize(("word", "encoding"), [("学习", "gbk"), ("Её", "cp1251")])
def test_a_named_encoding_is_obeyed_unless_a_byte_order_mark_says_otherwise(bench, word, encoding):
    for name, content in [
        ("a.txt", word),
        ("a.jsonl", samples.json_lines([word])),
        ("a.csv", samples.table([word])),
    ]:
        assert texts(bench.write(name, content.encode(encoding)), encoding=encoding) == [word]
        for marked in ("utf-8-sig", "utf-16"):
            assert texts(bench.write(name, content.encode(marked)), encoding=encoding) == [word]
    archive = bench.write("a.tar", samples.tar_of({"1.json": f'"{word}"'.encode(encoding), "1.txt": b"text"}))
    assert texts(archive, encoding=encoding) == ["text"]


def test_utf8_among_files_in_a_code_page_is_warned_of(bench):
    text = tiny.prose(300, letters=tiny.CYRILLIC)
    bench.write("corpus/b.txt", text.encode("cp1251"))
    assert prepared(bench, "data.encoding=cp1251")["warnings"] == []
    bench.write("corpus/c.txt", text)
    report = prepared(bench, "data.encoding=cp1251")
    assert (report["texts"], report["rejected_texts"]) == (3, 0)
    assert "c.txt: valid UTF-8, but read as cp1251" in report["warnings"][0]


def test_utf8_after_a_long_english_beginning_is_warned_of(bench):
    lines = [tiny.prose(20_000), "Привет, мир"]
    assert len(lines[0]) > HEAD_BYTES
    bench.write(
        "corpus/b.jsonl", "".join(f'{{"text": {json.dumps(x, ensure_ascii=False)}}}\n' for x in lines)
    )
    [warning] = prepared(bench, "data.encoding=cp1251")["warnings"]
    assert "1 file perhaps misread:\n  b.jsonl: valid UTF-8, but read as cp1251" in warning


def test_predict_reads_a_file_as_the_run_read_its_own(bench, task_settings):
    run = bench.train(*task_settings("classify"), *QUICK, "data.encoding=cp1251")
    outcome = bench.cli("predict", run, bench.write("ask.txt", "Привет\n".encode("cp1251")))
    assert json.loads(outcome.out)["text"] == "Привет"


def test_a_warning_about_a_file_adds_no_row_to_its_predictions(bench, chat_model):
    record = {"messages": [{"role": "user", "content": "Её Её Её Её"}]}
    bench.write("ask.jsonl", json.dumps(record, ensure_ascii=False).encode("cp1251"))
    outcome = bench.cli("predict", chat_model, "ask.jsonl", "data.encoding=cp1251", "--tokens", 1)
    assert (outcome.code, len(outcome.out.splitlines()), "valid UTF-8" in outcome.err) == (0, 1, True)


@pytest.mark.parametrize("place", [0, 0.5, 0.999])
def test_one_corrupt_file_of_ten_is_a_tenth_of_the_text(bench, place):
    for number in range(10):
        lines = samples.json_lines([tiny.prose(200, 100 * number + seed) for seed in range(40)])
        content = bytearray(gzip.compress(lines.encode()))
        if number == 3:
            start = int(place * (len(content) - 8))
            content[start : start + 8] = b"\xff" * 8
        bench.write(f"packed/{number}.jsonl.gz", content)
    outcome = bench.cli("train", *bench.settings(*QUICK, "data.train=packed"))
    outcome.refused("3.jsonl.gz", "data.max_bad_fraction")
    assert float(re.search(r"([\d.]+)% of the text read", outcome.err)[1]) == pytest.approx(10, abs=0.6)


def test_a_damaged_member_of_an_archive_counts_with_its_bytes(bench):
    whole = samples.json_array([tiny.prose(100, seed) for seed in range(50)]).encode()
    bench.write("a.tar", samples.tar_of({"a.json": whole, "b.json": b"[{" + whole[2:].replace(b":", b"", 1)}))
    outcome = bench.cli("prepare", *bench.settings("data.train=a.tar"))
    outcome.refused("a.tar/b.json")
    assert float(re.search(r"([\d.]+)% of the text read", outcome.err)[1]) == pytest.approx(50, abs=2)


@pytest.mark.parametrize("times", [1.01, 2.2], ids=["parsed", "never-held"])
def test_a_record_over_the_limit_in_an_array_is_skipped_alone(bench, times):
    filler = ("a" * 993 + '\\"]}\\\\ ') * int(times * MAX_RECORD_CHARS / 1000)
    path = bench.write("a.json", f'[{{"text": "first"}},\n{{"text": "{filler}",\n"a": [{{}}]}},\n7, "last"]')
    first, long, number, last = read_all(path, 1 << 27)
    assert (first.content, last.content) == ("first", "last")
    assert isinstance(long, BadText)
    assert (long.reason, long.problem[:14], number.problem[:14]) == (
        "over a limit",
        "a.json, line 2",
        "a.json, line 4",
    )


def test_a_zstd_window_over_the_limit_is_not_called_damage(bench):
    compressor = zstandard.ZstdCompressor().compressobj()
    frame = bytearray(compressor.compress(b"text") + compressor.flush())
    assert texts(bench.write("a.txt.zst", frame)) == ["text"]
    frame[5] = (32 - 10) << 3  # the window descriptor: 4 GiB
    [bad] = read_all(bench.write("a.txt.zst", frame))
    assert (bad.reason, "2 GiB" in bad.problem) == ("over a limit", True)


def test_files_that_are_rewritten_at_the_same_size_stop_a_resume(bench):
    for number in range(20):
        bench.write(f"corpus/b{number:02}.txt", tiny.prose(50, number))
    run = bench.train(*QUICK)
    for name in ("a.txt", "b00.txt"):
        original = (bench.corpus / name).read_bytes()
        bench.write(f"corpus/{name}", original[::-1])
        bench.cli("resume", "train.steps=2").refused(
            f"{name} has the same size, but other content", "--replan"
        )
        bench.write(f"corpus/{name}", original)
    outcome = bench.cli("resume", "train.steps=2")
    assert (outcome.code, "may have been edited since this run began: a.txt, b00.txt" in outcome.err) == (
        0,
        True,
    )

    # As the release wrote it: one digest, and no times.
    plan = json.loads((run / "plan.json").read_text())
    released = ("name", "weight", "piece_bytes", "window_pieces", "sample", "files")
    plan["data.train"] = [{key: plan["data.train"][0][key] for key in released}]
    (run / "plan.json").write_text(json.dumps(plan))
    bench.write("corpus/a.txt", tiny.prose(3000)[::-1])
    bench.cli("resume", "train.steps=3").refused("the same names and sizes, but other content")


def test_a_copied_corpus_resumes_without_a_warning(bench):
    run = bench.train(*QUICK, "sample.tokens=64")
    os.utime(bench.corpus.rename("copy") / "a.txt", (1, 1))
    assert bench.cli("resume", "train.steps=2", "data.train=copy").code == 0
    assert stored_status(run)["warnings"] == []


@pytest.mark.parametrize("command", ["prepare", "train", "check", "eval", "tokenizer"])
def test_thousands_of_records_with_one_cause_give_a_few_examples_and_a_count(bench, command):
    bench.write("corpus/b.jsonl", tiny_tasks.as_lines([{"body": "x"}] * 3000) + "{broken\n")
    settings = bench.settings(*QUICK, "data.max_bad_fraction=1")
    arguments = {
        "eval": ["eval", bench.model, "data.eval=corpus", "data.block_size=32", "eval.blocks=2"],
        "tokenizer": ["tokenizer", "train", *settings, "--to", "learned", "--size", 300],
    }
    outcome = bench.cli(*arguments.get(command, [command, *settings]))
    assert outcome.code == 0, outcome.err
    said = outcome.out + outcome.err
    assert 3 <= said.count('no field "text"') <= 6
    assert "and 2,997 more with that cause" in said
    assert "b.jsonl, line 3001: not JSON" in said, "a rare cause is not crowded out"
    if command == "train":
        assert (bench.run / "train.log").read_text().count("skipped b.jsonl") == 10 + 1


def test_the_start_of_a_run_says_when_a_tenth_of_the_text_is_lost(bench):
    short = [tiny.prose(5, seed) for seed in range(70)]
    bench.write("corpus/b.jsonl", samples.json_lines(short))
    lost = sum(map(len, short)) / (sum(map(len, short)) + len(tiny.prose(3000)))
    assert 0.08 < lost < 0.15
    start = (bench.train(*QUICK) / "train.log").read_text().partition("step 1 ")[0]
    assert f"{lost:.0%} of the text is rejected, most as shorter than a block" in start
    bench.write("tail.txt", "~" * 199)
    [warning] = prepared(bench, "data.train=tail.txt", "data.block_size=128")["warnings"]
    assert "36% of the tokens are left over" in warning


def test_a_sphinx_site_is_read_without_the_data_of_its_scripts(bench):
    bench.write("corpus/_static/glossary.json", json.dumps({"term": {"body": tiny.prose(2000)}}))
    refused = bench.cli("prepare", *bench.settings())
    refused.refused("_static/glossary.json")
    assert "1 text kept, 1 rejected" in refused.out + refused.err
    bench.write("corpus/searchindex.js", "Search.setIndex({})")
    report = prepared(bench)
    assert report["left_out_names"]["data for a web site's scripts"] == ["_static/glossary.json"]
