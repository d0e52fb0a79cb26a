"""The retain set and data.replay."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lmstream
from lmstream.data.replay import ReplayPool
from lmstream.engine import engine
from lmstream.training.start import replay_text
from tests.kit import STEADY, column, records, same_weights, stored_status
from tools import tiny

SHORT = [*STEADY, "train.batch_size=4", "eval.blocks=4", "sample.every=off"]
RETAIN = "eval.retain=auto"


@pytest.fixture
def learned(bench, tmp_path_factory):
    """Settings that teach Cyrillic words to a model that knows Latin ones."""
    if not (model := tmp_path_factory.getbasetemp() / "knows-latin").exists():
        texts = [f"data.train={bench.corpus}", "data.split=line", "data.short_texts=pack"]
        run = bench.train(*SHORT, *texts, "run=base", "train.steps=60", "train.lr=1e-2", "log.every=100")
        shutil.copytree(run / "model", model)
    corpus = bench.write("other/a.txt", tiny.prose(3000, letters=tiny.CYRILLIC))
    return [*SHORT, f"model.name={model}", f"data.train={corpus}", "train.lr=1e-2"]


def test_forgetting_is_measured_changes_no_weight_and_replay_lessens_it(bench, learned):
    latin = bench.write("latin.txt", tiny.prose(2000, seed=5))
    real = f"eval.retain={latin}"
    plain, measured, named, replayed = (
        bench.train(*learned, "train.steps=25", f"run=run{number}", *own)
        for number, own in enumerate([["eval.retain=off"], [RETAIN], [real], [real, "data.replay=0.25"]])
    )
    assert column(plain, "retain", "eval") == [None, None]
    for run in (measured, named):
        assert same_weights(plain / "model", run / "model")
        first, last = column(run, "retain", "eval")
        assert (first["rise"], first["change"]) == (0, 0)
        assert last["rise"] == pytest.approx(last["bits_per_byte"] / first["bits_per_byte"] - 1)
        assert any("is forgetting" in each for each in stored_status(run)["warnings"])
    assert all(
        each in latin.read_text() for each in json.loads((named / "retain.json").read_text())["passages"]
    )
    assert column(replayed, "retain", "eval")[-1]["rise"] < column(named, "retain", "eval")[-1]["rise"] / 2


def test_a_run_with_replay_is_not_judged_on_text_that_the_base_model_wrote(bench, no_export):
    run = bench.train(*SHORT, "train.steps=1", RETAIN, "data.replay=0.25", "data.replay_tokens=64")
    passages = json.loads((run / "retain.json").read_text())["passages"]
    assert len(passages) == 14
    assert passages[0].startswith("The town council voted")
    assert column(run, "retain", "eval")[-1]["rise"]


def test_a_new_vocabulary_is_judged_against_the_base_model(bench, learned):
    assert bench.cli("tokenizer", "train", *bench.settings(*learned), "--size", 400, "--to", "new").code == 0
    settings = [*learned, "train.steps=1", f"eval.retain={bench.corpus}"]
    own = column(bench.train(*settings), "retain", "eval")[0]
    run = bench.train(*settings, "run=b", "model.tokenizer=./new", "data.replay=0.5")
    first = column(run, "retain", "eval")[0]
    assert first["base_bits_per_byte"] == pytest.approx(own["bits_per_byte"])
    assert first["rise"] > 0.1
    text = bench.cli("peek", run, "--step", 1, "--json").json["blocks"][-1]["text"]
    assert sum(each in tiny.LATIN for each in text) > len(text) / 3


@pytest.mark.parametrize("task", ["causal", "chat"])
def test_replay_is_made_once_and_survives_a_resume_and_a_fork(bench, task_settings, task):
    settings = [*SHORT, RETAIN, "data.replay=0.3", "data.replay_tokens=300"]
    settings += task_settings("chat") if task == "chat" else []
    whole = bench.train(*settings, "run=whole", "train.steps=5")
    run = bench.train(*settings, "train.steps=2", "data.cache=own")
    shutil.rmtree("own")
    assert bench.cli("fork", run, "--to", "fork").code == 0
    for each in (run, bench.folder / "fork"):
        assert bench.cli("resume", each, "train.steps=5").code == 0
        assert same_weights(whole / "model", each / "model")
        assert records(each, "eval")[-1]["retain"] == records(whole, "eval")[-1]["retain"]
    steps = [bench.cli("peek", run, "--step", step, "--json").json for step in (1, 5)]
    assert [each["batch"] for each in steps] == column(run, "batch")[::4]
    assert [each["sources"] for each in steps[0]["blocks"]].count(["text that the base model wrote"]) == 1
    assert [place[-1] for place in column(run, "position")[-1][1]] == [14, 6]
    bench.cli("resume", run, "data.replay=0.1", "train.steps=6").refused("data.replay")
    (run / "replay.tar").write_bytes(b"damaged")
    bench.cli("resume", run, "train.steps=6").refused("replay.tar")


def test_an_epoch_with_replay_has_every_block_of_the_corpus(bench, no_export):
    corpus = f"data.train={bench.write('small.txt', tiny.prose(300))}"
    plain, mixed = (
        bench.train(*SHORT, corpus, f"run=run{share}", f"data.replay={share}") for share in (0, 0.8)
    )
    [[own]], [[taken, _]] = (column(run, "position")[-1][1:2] for run in (plain, mixed))
    assert (taken, column(mixed, "epoch")[-1]) == (own, 1)


@given(st.floats(0.01, 0.99), st.lists(st.integers(1, 40), max_size=30), st.integers(1, 20))
def test_the_share_holds_after_every_batch_and_the_pool_is_used_evenly(share, sizes, pooled):
    pool, blocks, rows = ReplayPool.of({"tokens": [[0]] * pooled}, share, 0), 0, []
    for size in sizes:
        rows += [row for _, row in pool.take(len(rows), pool.due(blocks, len(rows), size))]
        blocks += size
        assert abs(len(rows) - share * blocks) <= 0.5 + 1e-9
    uses = [rows.count(row) for row in range(pooled)]
    assert max(uses) - min(uses) <= 1


def test_what_cannot_be_replayed_or_read_is_refused(bench, task_settings):
    bench.cli("train", *bench.settings("data.replay=0.1", "model.from_scratch=true")).refused("data.replay")
    bench.cli("train", *bench.settings("data.replay=0.1", *task_settings("classify"))).refused("data.replay")
    bench.cli("train", *bench.settings("eval.retain=absent.txt")).refused("eval.retain", "absent.txt")
    bench.cli("check", *bench.settings("eval.retain=absent.txt")).refused("eval.retain", "absent.txt")


def in_little_memory(real, model, first, rows, length):
    if rows > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(model, first, rows, length)


def test_writing_the_pool_survives_too_little_memory_and_a_worn_pool_is_warned_of(
    bench, monkeypatch, no_export
):
    monkeypatch.setattr(engine, "sample_rows", partial(in_little_memory, engine.sample_rows))
    settings = [*SHORT, "data.replay=0.5", "data.replay_tokens=64", f"eval.retain={bench.corpus}/a.txt"]
    run = bench.train(*settings, "train.steps=2")
    assert "within data.train" in (run / "train.log").read_text()
    assert not any("by heart" in each for each in stored_status(run)["warnings"])
    assert "by heart" in bench.cli("resume", run, "train.steps=22").err


@pytest.fixture
def growing(monkeypatch):
    """Settings whose pool begins with 2 blocks, and replays 8 in each step."""
    monkeypatch.setattr(replay_text, "_STAGE_TOKENS", {"cpu": 64})
    monkeypatch.setattr(replay_text, "_TEXT_ROWS", 4)
    return [*SHORT, "train.batch_size=16", "data.replay=0.5", "train.lr=1e-2"]


def replayed_blocks(run, number):
    pool = ReplayPool.read(run / "replay.tar", lmstream.load_config(run / "config.yaml"))
    return [shard.arrays["tokens"][row].tobytes() for shard, row in pool.take(0, number)]


def test_the_pool_grows_with_the_run_from_the_base_model_through_resumes_and_forks(bench, growing):
    whole = bench.train(*growing, "run=whole", "train.steps=12")
    uses = Counter(replayed_blocks(whole, 96))
    assert (max(uses.values()), len(uses) >= 12) == (8, True)
    assert not any("by heart" in each for each in stored_status(whole)["warnings"])
    assert limits(whole) == []
    other = bench.train(*growing, "run=other", "train.steps=12", "train.lr=1e-5", "data.cache=other")
    assert column(other, "batch") == column(whole, "batch"), "the trained weights write none of it"

    run = bench.train(*growing, "train.steps=5", "data.cache=own")
    before = (run / "replay.tar").read_bytes()
    assert bench.cli("fork", run, "--to", "fork").code == 0
    for each in (bench.folder / "fork", run):
        assert (run / "replay.tar").read_bytes() == before
        assert bench.cli("resume", each, "train.steps=12").code == 0
        assert same_weights(whole / "model", each / "model")
    assert bench.cli("peek", run, "--step", 11, "--json").json["batch"] == column(whole, "batch")[10]


def limits(run):
    events = map(json.loads, (run / "journal.jsonl").read_text().splitlines())
    return [(each["step"], each["stage"], each["rows"]) for each in events if each["kind"] == "replay"]


@pytest.mark.parametrize("trouble", ["gone", "replaced", "little memory"])
def test_a_stage_that_is_not_written_as_planned_is_journaled_and_a_restart_follows(
    bench, growing, monkeypatch, trouble
):
    base = shutil.copytree(bench.model, bench.folder / "base")
    run = bench.train(*growing, f"model.name={base}", "train.steps=2", "data.cache=own")
    assert bench.cli("fork", run, "--to", "killed").code == 0
    with monkeypatch.context() as patch:
        if trouble == "gone":
            shutil.rmtree(base)
        elif trouble == "replaced":
            shutil.copy(run / "model/model.safetensors", base)
        else:
            patch.setattr(engine, "sample_rows", partial(in_little_memory, engine.sample_rows))
        outcome = bench.cli("resume", run, "train.steps=4")
    rows, said = (2, "2 texts at a time") if trouble == "little memory" else (0, "cannot write more")
    assert (outcome.code, said in outcome.err, limits(run)) == (0, True, [(2, 1, rows)]), outcome.err
    assert bench.cli("peek", run, "--step", 4, "--json").json["batch"] == column(run, "batch")[3]
    assert bench.cli("fork", run, "--step", 2, "--to", "fork").code == 0
    assert limits(bench.folder / "fork") == limits(run)

    # A kill just after the journal's entry, and a restart when the trouble is over.
    shutil.copytree(bench.model, base, dirs_exist_ok=True)
    shutil.rmtree("own")
    [entry] = [
        line for line in (run / "journal.jsonl").read_text().splitlines(True) if '"kind": "replay"' in line
    ]
    with open("killed/journal.jsonl", "a") as journal:
        journal.write(entry)
    assert bench.cli("resume", "killed", "train.steps=4").code == 0
    assert same_weights(run / "model", bench.folder / "killed/model")


@pytest.mark.long
def test_two_processes_grow_the_pool_together(bench):
    """The first pool of a short run is small, and lasts for 8 turns."""
    settings = [*SHORT, "data.block_size=64", "data.replay=0.9", "train.batch_size=256", "train.processes=2"]
    for steps in (["train.tokens=1"], ["train.tokens=160000"]):
        process = bench.fork_job(2, "train", *bench.settings(*settings, *steps))
        assert process.wait() == 0, bench.output()
    assert "the pool of data.replay has grown" in bench.output()


def test_check_counts_the_replayed_blocks_of_an_epoch(bench):
    settings = bench.settings("data.replay=0.5", "data.replay_tokens=64", "train.batch_size=100")
    expected = bench.cli("check", *settings, "--json").json["steps"]
    assert expected == len(records(bench.train(*settings, "sample.every=off"))) > 4
