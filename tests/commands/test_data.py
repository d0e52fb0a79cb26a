"""`prepare`, `peek`, and what a run does with its text."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import transformers
import webdataset

from lmstream.data.shard import unpack
from tests.kit import column, last_step, stored_status
from tools import tiny

pytestmark = pytest.mark.usefixtures("no_export")


def json_lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def stock_blocks(shards):
    samples = webdataset.WebDataset(shards, shardshuffle=False).decode()
    return [tuple(block) for sample in samples for block in sample["tokens.npy"].tolist()]


def blocks_by_step(bench):
    steps = range(1, last_step(bench.run) + 1)
    return [bench.cli("peek", "--step", step, "--json").json["blocks"] for step in steps]


def test_stock_webdataset_reads_the_ids_that_plain_transformers_gives(bench):
    texts = [tiny.prose(3000), tiny.prose(100, 1), tiny.prose(90, 2, tiny.CYRILLIC)]
    bench.write("corpus/b.jsonl", json_lines(texts[1], "short", texts[2]))
    report = bench.cli("prepare", *bench.settings(), "--json").json
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    ids = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.eos_token_id]]
    assert stock_blocks(report["shards"]) == [tuple(ids[at : at + 32]) for at in range(0, len(ids) - 31, 32)]
    counted = [report[name] for name in ("files", "texts", "rejected_texts", "tokens", "blocks")]
    assert counted == [2, 3, 1, len(ids), len(ids) // 32]


def test_a_file_of_several_pieces_is_one_text_that_loses_only_its_counted_tails(bench):
    text = bench.write("corpus/a.txt", tiny.prose(450_000)).read_text()
    report = bench.cli("prepare", *bench.settings(), "--json").json
    ids = transformers.AutoTokenizer.from_pretrained(bench.model).encode(text)
    assert (len(report["shards"]), report["texts"], report["tokens"]) == (3, 1, len(ids) + 1)
    assert report["leftover_tokens"] == report["tokens"] - 32 * report["blocks"] < 3 * 32
    before = [Path(path).stat().st_ino for path in report["shards"]]
    bench.train("train.steps=1")
    assert sorted(path.stat().st_ino for path in bench.folder.glob("cache/**/*.tar")) == sorted(before)


def test_an_epoch_shows_every_training_block_once_in_both_languages_and_no_held_out_block(bench):
    bench.write("corpus/a.txt", tiny.prose(25_000))
    bench.write("corpus/b.txt", tiny.prose(25_000, letters=tiny.CYRILLIC))
    run = bench.train("train.batch_size=200")
    everything = stock_blocks(bench.cli("prepare", *bench.settings(), "--json").json["shards"])
    held_out = [tuple(block) for block in unpack(run / "evaluation.tar")[0]["tokens"].tolist()]
    trained = [block for step in blocks_by_step(bench) for block in step]
    assert len(held_out) == 32
    assert Counter([tuple(block["tokens"]) for block in trained] + held_out) == Counter(everything)

    rises = [after - before for before, after in pairwise([0, *column(run, "epoch")])]
    assert rises[:-1] == pytest.approx([200 / len(trained)] * (len(rises) - 1))
    assert column(run, "epoch")[-1] == 1.0
    latin = np.array([block["sources"] == ["a.txt"] for block in trained])
    assert all(abs(tenth.mean() - latin.mean()) < 0.1 for tenth in np.array_split(latin, 10))
    assert all(
        set(block["text"]).isdisjoint(tiny.CYRILLIC) for block in trained if block["sources"] == ["a.txt"]
    )


def test_the_order_in_which_files_are_listed_does_not_matter(bench):
    bench.write("corpus/b.txt", tiny.prose(3000, 1))
    one = bench.train("train.steps=3", "data.train=[corpus/a.txt,corpus/b.txt]")
    other = bench.train("train.steps=3", "data.train=[corpus/b.txt,corpus/a.txt]", "run=runs/other")
    assert column(one, "batch") == column(other, "batch")
    assert (one / "evaluation.tar").read_bytes() == (other / "evaluation.tar").read_bytes()
    assert column(bench.train("train.steps=3", "seed=1", "run=runs/seeded"), "batch") != column(one, "batch")


def test_at_most_a_twentieth_of_a_small_corpus_is_held_out(bench):
    blocks = bench.cli("prepare", *bench.settings(), "--json").json["blocks"]
    assert column(bench.train("train.steps=1"), "blocks", "eval") == [blocks // 20] * 2
    bench.write("crumb.txt", tiny.prose(100))
    crumb = bench.cli("train", *bench.settings("data.train=crumb.txt", "run=runs/crumb"))
    assert (crumb.code, "too small to hold a block out" in crumb.err) == (0, True)


def test_much_rejected_text_is_warned_of_at_the_start_in_the_status_and_at_the_end(bench):
    bench.write("corpus/b.jsonl", json_lines(*[tiny.prose(5, seed) for seed in range(300)]))
    assert bench.cli("train", *bench.settings("train.steps=2")).err.count("data.short_texts=pack") == 2
    before, _, after = (bench.run / "train.log").read_text().partition("step 1 ")
    assert "data.short_texts=pack" in before and "data.short_texts=pack" in after
    assert stored_status(bench.run)["rejected_texts"] == 300
    bench.cli("resume", "train.steps=3")
    assert "data.short_texts=pack" in bench.cli("status").out
    assert (
        stored_status(bench.train("train.steps=1", "data.short_texts=pack", "run=runs/pack"))["warnings"]
        == []
    )


def test_many_tiny_rejected_texts_are_counted_but_no_cause_for_alarm(bench):
    bench.write("corpus/b.jsonl", json_lines(*["a"] * 300))
    status = stored_status(bench.train("train.steps=1"))
    assert (status["rejected_texts"], status["warnings"]) == (300, [])


def test_peek_refuses_a_step_that_the_run_never_takes(bench):
    bench.train("train.steps=2", "log.every=100")
    assert "step 1, block 8: a.txt" in bench.cli("peek", "--step", 1).out
    bench.cli("peek", "--step", 3).refused("no step 3", "1 to 2")
