"""Formats, bad records, mixes, new plans, the cache and portable shards, through the commands."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

import lmstream
from lmstream.data.copies import OverlappingRows
from lmstream.data.counts import Counts
from lmstream.data.loader import pick_sources
from lmstream.data.portable import write_portable
from lmstream.data.shard import Shard, read_shard, unpack
from tests.kit import STEADY, column, journal, records, same_weights, stored_status
from tools import samples, tiny

MIX = "data.train=[{path: corpus, weight: 3}, {path: ru.txt, name: russian}]"


def prepared(bench, *arguments):
    return bench.cli("prepare", *bench.settings(), *arguments, "--json").json


def blocks_in(report):
    return [block for path in report["shards"] for block in read_shard(Path(path)).arrays["tokens"].tolist()]


def peeked(bench, steps):
    return [block for step in steps for block in bench.cli("peek", "--step", step, "--json").json["blocks"]]


def test_every_format_gives_the_same_blocks(bench):
    texts = [tiny.prose(40, seed, tiny.CYRILLIC).strip() for seed in range(20)]
    bench.write("plain.MD", "\r\n\r\n".join(texts).encode("cp1251"))
    expected = blocks_in(
        prepared(bench, "data.train=plain.MD", "data.split=paragraph", "data.encoding=cp1251")
    )
    assert len(expected) > 20
    for name in samples.NAMES:
        assert (
            blocks_in(prepared(bench, f"data.train={bench.write(name, samples.write(name, texts))}"))
            == expected
        )


def test_the_report_accounts_for_everything(bench):
    bench.write("corpus/b.jsonl", samples.json_lines(["~" * 20] * 30 + ["~" * 40] * 9) + "{broken\n")
    bench.write("corpus/program", bytes(range(256)))
    bench.write("corpus/.notes.txt", "hidden")
    report = prepared(bench)
    assert [report[name] for name in ("files", "texts", "rejected_texts", "bad_texts", "left_out_files")] == [
        2,
        10,
        31,
        1,
        2,
    ]
    assert [(row["from_tokens"], row["texts"]) for row in report["lengths"]] == [(16, 30), (32, 9), (8192, 1)]
    whole = report["tokens"] - 10 + 600
    assert report["lengths"][1]["block_size_keeps"] == pytest.approx(1 - 600 / whole)
    said = bench.cli("prepare", *bench.settings())
    assert all(
        words in said.out + said.err
        for words in ("b.jsonl, line 40", "hidden: .notes.txt", "program", "a byte")
    )


def test_bad_records_are_logged_and_stop_a_run_only_past_their_fraction(bench, no_export):
    (bench.corpus / "a.txt").unlink()
    bench.write(
        "corpus/b.jsonl", samples.json_lines([tiny.prose(50, seed) for seed in range(72)]) + "{\n" * 8
    )
    for command in ("train", "prepare"):
        bench.cli(command, *bench.settings()).refused("10.0%", "b.jsonl, line 73", "data.max_bad_fraction")
    log = (bench.train("train.steps=1", "data.max_bad_fraction=0.1") / "train.log").read_text()
    assert all(f"skipped b.jsonl, line {line}:" in log for line in range(73, 81))


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.integers(0, 300))
def test_a_mix_keeps_to_its_weights_at_every_block_however_it_is_cut(weights, cut):
    order = pick_sources([0] * len(weights), weights, 300)
    taken = [order[:cut].count(source) for source in range(len(weights))]
    assert pick_sources(taken, weights, 300 - cut) == order[cut:]
    assert all(
        abs(count - cut * weight / sum(weights)) < 1.5 for count, weight in zip(taken, weights, strict=True)
    )


def test_a_mix_repeats_each_source_on_its_own_resumes_exactly_and_shows_forgetting(bench):
    bench.write("ru.txt", tiny.prose(700, letters=tiny.CYRILLIC))
    bench.cli("train", *bench.settings(MIX)).refused("train.steps")
    whole = bench.train(MIX, *STEADY, "train.steps=30", "run=runs/whole")
    bench.train(MIX, *STEADY, "train.steps=13")
    run = bench.train(MIX, *STEADY, "train.steps=30")
    assert same_weights(run / "model", whole / "model")
    blocks = peeked(bench, range(1, 31))
    assert Counter(block["sources"][0] for block in blocks) == {"a.txt": 180, "ru.txt": 60}
    last, russian = (
        records(run)[-1],
        [tuple(block["tokens"]) for block in blocks if block["sources"] == ["ru.txt"]],
    )
    assert last["epoch"] == last["epochs"]["corpus"] < 1
    assert last["epochs"]["russian"] == pytest.approx(60 / len(set(russian)))
    first, *_, final = records(run, "eval")
    for name in ("corpus", "russian"):
        assert final["sets"][name]["change"] == final["sets"][name]["loss"] - first["sets"][name]["loss"] < 0
    assert "russian: loss" in bench.cli("status").out
    assert bench.cli("resume", MIX.replace("3", "1"), "train.steps=31").code == 0
    assert Counter(block["sources"][0] for block in peeked(bench, [31])) == {"a.txt": 4, "ru.txt": 4}


def test_named_evaluation_sets_show_forgetting(bench, no_export):
    bench.write("same.txt", tiny.prose(500, 7))
    bench.write("other.txt", tiny.prose(500, 7, tiny.CYRILLIC))
    run = bench.train("data.eval=[{path: same.txt}, {path: other.txt}]", "train.lr=1e-2")
    sets = records(run, "eval")[-1]["sets"]
    assert sets["same"]["change"] < 0 < sets["other"]["change"]
    assert (
        bench.cli("eval", run, "--all", "--json").json["sets"]["other"]["blocks"] == sets["other"]["blocks"]
    )
    assert sets["other"]["blocks"] > records(run, "eval")[0]["sets"]["other"]["blocks"]


def test_a_new_plan_passes_over_the_new_corpus_with_no_jump_and_no_held_out_text(bench):
    run = bench.train("train.steps=10", "train.schedule=constant", "checkpoint.every=5")
    bench.write("corpus/0.txt", tiny.prose(1001, 5, tiny.CYRILLIC))  # moves the edges of every old block
    bench.cli("resume", "train.steps=70").refused("0.txt is new", "--replan")
    assert bench.cli("resume", "train.steps=70", "--replan").code == 0
    epochs = column(run, "epoch")
    assert 0 < epochs[10] - epochs[9] < 0.04
    assert journal(run)[-1] | {"time": 0} == {"kind": "plan", "step": 10, "time": 0, "number": 1}
    fresh_pass = [step for step in range(11, 71) if epochs[step - 1] <= epochs[9] + 1]
    blocks = peeked(bench, fresh_pass)
    assert len({tuple(block["tokens"]) for block in blocks}) == len(blocks) > 200
    assert ["0.txt"] in [block["sources"] for block in blocks]
    trained = b"".join(np.array(block["tokens"], "<u2").tobytes() for block in blocks)
    for held in unpack(run / "evaluation.tar")[0]["tokens"]:
        assert held[:16].tobytes() not in trained and held[16:].tobytes() not in trained
    bench.cli("peek", "--step", 10).refused("--replan")

    digests = column(run, "batch")
    shutil.rmtree(run / "checkpoints/step-00000070")
    lmstream.resume(run)
    assert column(run, "batch") == digests


def test_overlap_is_found_from_either_side_and_not_by_a_common_phrase():
    text = np.arange(400, dtype="<u2")
    blocks = np.stack([text[80:120], text[120:160], text[200:240], np.r_[text[100:118], text[300:322]]])
    assert OverlappingRows(text[None, 100:140])(0, Shard({"tokens": blocks}, [], Counts())) == [0, 1]


def test_the_cache_keeps_to_its_limit_and_evicts_what_was_used_longest_ago(bench):
    def shard_of(seed):
        bench.write("one.txt", tiny.prose(3000, seed))
        return Path(prepared(bench, "data.train=one.txt", "data.cache_size=75kB")["shards"][0])

    first, second, third = map(shard_of, range(3))
    for age, path in enumerate([third, second, first], 1):
        os.utime(path, (0, path.stat().st_mtime - 10 * age))
    shard_of(0)
    fourth = shard_of(3)
    assert [path.exists() for path in (first, second, third, fourth)] == [True, False, True, True]
    shown = bench.cli("cache", "--json").json
    assert (shown["shards"], shown["bytes"] <= 75_000) == (3, True)
    assert bench.cli("cache", "--clear", "--json").json["freed"] == shown["bytes"]
    assert "0 shards" in bench.cli("cache").out


@pytest.mark.long
def test_runs_that_share_a_tiny_cache_get_the_same_batches(bench):
    bench.write("corpus/a.txt", tiny.prose(500_000))
    recipe = bench.settings("train.steps=3", "data.cache_size=1MB")
    others = [bench.fork("train", *recipe, f"run=runs/{name}") for name in "ab"]
    expected = column(bench.train("train.steps=3", "data.cache=own"), "batch")
    assert [process.wait() for process in others] == [0, 0]
    assert column(bench.folder / "runs/a", "batch") == column(bench.folder / "runs/b", "batch") == expected


def test_parts_add_up_and_portable_shards_train_without_their_source(bench, no_export):
    bench.write("corpus/a.txt", tiny.prose(500_000))
    whole, expected = prepared(bench), bench.train("train.steps=3", "run=runs/source")
    assert [path for part in "1234" for path in prepared(bench, "--part", f"{part}/4")["shards"]] == whole[
        "shards"
    ]
    first = prepared(bench, "--part", "1/2", "--to", "portable")["shards"]
    assert "lacks these parts of its shards: 2/2" in str(prepared(bench, "data.train=portable")["warnings"])
    tars = first + prepared(bench, "--part", "2/2", "--to", "portable")["shards"]
    stock = webdataset.WebDataset(tars, shardshuffle=False).decode()
    assert [block for sample in stock for block in sample["tokens.npy"].tolist()] == blocks_in(whole)
    bench.cli("prepare", *bench.settings(), "--to", "portable").refused("another split")
    bench.cli("prepare", *bench.settings(), "--part", "0/4").refused("3/16")
    for gone in ("corpus", "cache"):
        shutil.rmtree(gone)
    run = bench.train("train.steps=3", "data.train=portable")
    assert (column(run, "batch"), stored_status(run)["warnings"]) == (column(expected, "batch"), [])
    bench.cli("train", *bench.settings("data.train=portable", "data.block_size=16", "run=x")).refused(
        "block_size=32"
    )


def test_portable_shards_are_cut_at_their_size(tmp_path):
    shard = Shard({"tokens": np.ones((100, 100), "<u2")}, [], Counts(blocks=100))
    paths = write_portable([shard] * 5, {}, tmp_path, (1, 1), limit=40_000)
    assert [len(list(webdataset.WebDataset(str(path), shardshuffle=False))) for path in paths] == [2, 2, 1]


def test_lmstreams_own_output_never_becomes_corpus(bench):
    assert (
        prepared(bench, "data.cache=corpus/cache")["files"]
        == prepared(bench, "data.cache=corpus/cache")["files"]
        == 1
    )
    bench.cli("prepare", *bench.settings(), "--to", "corpus/portable").refused("twice")


@pytest.mark.parametrize("place", [3, 130, 258, 700, 5000])
def test_a_flipped_bit_in_a_portable_shard_is_never_silent(bench, place):
    path = Path(prepared(bench, "--to", "portable")["shards"][0])
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    bench.cli("prepare", *bench.settings("data.train=portable")).refused(path.name, "damaged")


def test_sources_that_share_files_are_warned_of(bench, no_export):
    bench.write("corpus/sub/b.txt", tiny.prose(1000, 1))
    run = bench.train("data.train=[{path: corpus}, {path: corpus/sub}]", "train.steps=1")
    assert "two sources share files" in str(stored_status(run)["warnings"])
