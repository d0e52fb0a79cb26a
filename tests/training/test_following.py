"""data.follow: files that arrive, grow and vanish during a run."""

import json
import os
import shutil
import subprocess
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmstream.base.run_directory import RunDirectory
from lmstream.data.files.listing import list_corpus
from lmstream.data.following.known_files import Changes
from lmstream.data.loader import DataLoader, Position
from lmstream.data.source import SourceStream
from lmstream.engine.tasks.causal import CausalEncoder
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.events import Cooldown, SettingsChanged
from lmstream.run.journal import Journal
from tests.kit import (
    NOTIFY,
    OPEN_ENDED,
    alerts,
    builder_for,
    checkpoint_steps,
    column,
    journal,
    stored_status,
)
from tools import samples, tiny
from tools.checks.intervention_storm import deliver, weather

FOLLOWING = [*OPEN_ENDED, "data.follow=true", "sample.every=off", "sample.tokens=64", "eval.blocks=2"]


def blocks_of(batch):
    return [tokens.tobytes() for tokens in batch.arrays["tokens"]]


def is_waiting(run, tokens=0):
    status = stored_status(run)
    return status.get("state") == "waiting" and status["tokens"] > tokens


@pytest.fixture(scope="module")
def arrivals(tmp_path_factory, spec):
    """Makes a loader over the first of eleven files, whose pieces and windows are small."""
    folder = tmp_path_factory.mktemp("arrivals")
    for number in range(11):
        name = f"{number:02d}.jsonl" + ".gz" * (number % 3 == 1)
        texts = [tiny.prose(40, 100 * number + each) for each in range(8 + number % 4 * 8)]
        deliver(folder / "corpus" / name, samples.write("a" + name[2:], texts))
    files = list_corpus("data.train", str(folder / "corpus")).files

    def loader():
        encoder = CausalEncoder(spec, 32, "reject")
        builder = builder_for(
            folder / "corpus/00.*", encoder, folder / "cache", piece_bytes=1000, window_pieces=3
        )
        return builder, DataLoader({"": SourceStream(builder, 0, lambda *_: (), 0, follows=True)}, [1])

    return files[1:], loader


@settings(max_examples=12)
@given(st.lists(st.integers(0, 14), min_size=10, max_size=10), st.integers(1, 9))
def test_with_ten_arrivals_each_block_comes_once_an_epoch_and_a_replay_agrees(arrivals, gaps, batch_size):
    (files, make), position, batches, entries = arrivals, Position(), [], []
    builder, loader = make()
    with builder:
        for file, gap in zip([*files, None], [*gaps, 10**6], strict=True):
            while gap and not loader.passes_done(position):
                batches.append(loader.batch_at(position, batch_size))
                position, gap = batches[-1].end, gap - 1
            if file:
                source, place = loader.source_at(0, position)
                entries.append((Changes([file]), source.next_boundary(place)))
                source.apply(*entries[-1], place)
        shards = builder.get(range(len(builder.plan)))
        every_block = Counter(tokens.tobytes() for shard in shards for tokens in shard.arrays["tokens"])
        assert Counter(block for batch in batches for block in blocks_of(batch)) == every_block
        assert max(batch.epoch for batch in batches) == batches[-1].epoch == 1
        assert Counter(blocks_of(loader.batch_at(position, 10**6))) == every_block  # the next epoch

    builder, loader = make()
    with builder:
        for entry in entries:
            loader.source_at(0, Position())[0].apply(*entry)
        for batch in batches:
            assert blocks_of(loader.batch_at(batch.start, batch_size)) == blocks_of(batch)


def test_a_file_that_comes_back_stays_out_of_the_windows_that_began_without_it(arrivals):
    (files, make), position, batches, entries = arrivals, Position(), [], []
    name = files[1].name
    events = {0: Changes(files[:3]), 30: Changes(gone={name: "has vanished"}), 45: Changes(back=[name])}
    builder, loader = make()
    with builder:
        for step in range(90):
            if step in events:
                source, place = loader.source_at(0, position)
                entries.append((events[step], source.next_boundary(place)))
                source.apply(*entries[-1], place)
            batches.append(loader.batch_at(position, 5))
            position = batches[-1].end
    builder, loader = make()
    with builder:
        for entry in entries:
            loader.source_at(0, Position())[0].apply(*entry)
        assert [loader.batch_at(batch.start, 5).digest for batch in batches] == [
            each.digest for each in batches
        ]


def test_a_run_that_was_told_to_finish_does_not_wait_for_text_that_is_gone(bench, quick_polls):
    run = bench.train(*FOLLOWING, "train.steps=3", "train.batch_size=64")
    Journal(RunDirectory.at(run)).append(SettingsChanged(step=3, settings={"train.steps": None}))
    cooldown = {"settings": {"train.steps": 12}, "steps": 2, "lr_share": 1.0, "reason": "lmstream finish"}
    Journal(RunDirectory.at(run)).append(Cooldown(step=10, **cooldown))
    shutil.rmtree(run / "model")
    process = bench.fork("resume", run)
    bench.wait_for(
        lambda: stored_status(run)["state"] == "waiting" or stored_status(run)["step"] == 12, process
    )
    assert stored_status(run)["epoch"] > 1


def test_a_run_waits_takes_in_new_text_names_lost_files_and_finishes(bench, quick_polls):
    run, log = bench.run, bench.corpus / "log.jsonl"
    texts = [tiny.prose(100, seed) for seed in range(1, 21)]
    deliver(log, samples.json_lines(texts[:10]))
    process = bench.fork("train", *bench.settings(*FOLLOWING, NOTIFY, "train.stall_after=30s"))
    bench.wait_for(lambda: is_waiting(run), process)
    first = stored_status(run)
    assert first["epoch"] == 1
    assert first["step"] in checkpoint_steps(run)
    assert "waiting (for new text" in bench.cli("status", run).out
    bench.wait_for(lambda: stored_status(run)["progress_time"] > first["progress_time"], process)
    bench.cli("peek", run, "--step", first["step"] + 1).refused("has not arrived")

    deliver(bench.corpus / "sub/b.txt", tiny.prose(1000, 30))
    bench.wait_for(lambda: is_waiting(run, first["tokens"]), process)
    peeked = bench.cli("peek", run, "--step", first["step"] + 1, "--json").json
    assert peeked["batch"] == column(run, "batch")[first["step"]]
    assert "b.txt" in str(peeked["blocks"][0]["sources"])

    # While it is stopped, one file grows.
    process.kill()
    process.wait()
    deliver(log, samples.json_lines(texts))
    process, tokens = bench.fork("resume", run), stored_status(run)["tokens"]
    bench.wait_for(lambda: is_waiting(run, tokens), process)
    report = bench.cli("prepare", *bench.settings(), "--json").json
    assert stored_status(run)["tokens"] == 32 * (report["blocks"] - 2)
    assert stored_status(run)["kept_texts"] == report["texts"] == 22

    (bench.corpus / "a.txt").unlink()
    bench.wait_for(lambda: "a.txt has vanished" in str(stored_status(run)["warnings"]), process)
    assert bench.cli("finish", run, "--steps", 3, "--wait").code == process.wait() == 0
    assert 1 < stored_status(run)["epoch"] < 2
    assert {alert["event"] for alert in alerts(bench.folder)} == {"waiting", "failure", "finish"}


def test_a_run_goes_on_without_a_file_that_vanished_before_it_was_read(bench, no_export):
    deliver(bench.corpus / "b.txt", tiny.prose(1000, 1))
    run = bench.train(*FOLLOWING, "train.epochs=9", "train.steps=3")
    (bench.corpus / "a.txt").unlink()
    shutil.rmtree(bench.folder / "cache")
    resumed = bench.cli("resume", run, "train.steps=30")
    assert (resumed.code, stored_status(run)["step"]) == (0, 30)
    assert "a.txt has vanished" in resumed.err
    assert "a.txt" not in str(bench.cli("peek", run, "--step", 30, "--json").json)


def logged(*numbers):
    return samples.json_lines([tiny.prose(100, number) for number in numbers])


def test_rotated_and_replaced_files_give_each_text_once(bench, quick_polls):
    run, log = bench.run, bench.corpus / "log.jsonl"
    deliver(log, logged(1, 2, 3))
    process = bench.fork("train", *bench.settings(*FOLLOWING))

    def has_read(texts):
        bench.wait_for(lambda: is_waiting(run) and stored_status(run)["kept_texts"] >= texts, process)
        assert (stored_status(run)["kept_texts"], stored_status(run)["rejected_texts"]) == (texts, 0)

    has_read(4)
    with log.open("a") as file:
        file.write(logged(4))
    os.utime(log, (1, 1))
    subprocess.run(["mv", log, f"{log}.1"], check=True)
    deliver(log, logged(5, 6, 7, 8, 9))
    has_read(10)

    process.kill()
    process.wait()
    subprocess.run(["gzip", f"{log}.1"], check=True)
    deliver(bench.corpus / "a.txt", tiny.prose(3000)[::-1])
    process = bench.fork("resume", run)
    has_read(11)
    # The next pass reads the rotated file where it is now.
    assert bench.cli("set", run, "train.epochs=2").code == 0
    bench.wait_for(lambda: is_waiting(run) and stored_status(run)["epoch"] == 2, process)
    assert "1 file" in str(stored_status(run)["warnings"])
    assert "a.txt has been rewritten" in str(stored_status(run)["warnings"])


def test_a_log_that_is_rotated_before_it_is_read_is_read_under_its_new_name(bench, no_export):
    deliver(bench.corpus / "log.jsonl", logged(*range(1, 21)))
    settings = [*FOLLOWING, "train.epochs=9", "train.steps=30"]
    steady = bench.train(*settings, f"run={bench.folder / 'steady'}", "train.schedule=constant")
    run = bench.train(*settings, "train.steps=3", "train.schedule=constant")
    (bench.corpus / "log.jsonl").rename(bench.corpus / "log.jsonl.1")
    shutil.rmtree(bench.folder / "cache")
    assert bench.cli("resume", run, "train.steps=30").code == 0
    assert column(run, "batch") == column(steady, "batch")


@pytest.mark.parametrize("pattern", ["", "/*.txt"])
def test_a_run_waits_while_its_inbox_is_empty_at_the_start_and_at_a_restart(bench, quick_polls, pattern):
    run, text = bench.run, (bench.corpus / "a.txt").read_text()
    (bench.corpus / "a.txt").unlink()
    settings = bench.settings(*FOLLOWING, f"data.train={bench.corpus}{pattern}", "train.epochs=2")
    process = bench.fork("train", *settings)
    bench.wait_for(lambda: stored_status(run).get("state") == "waiting", process)
    deliver(bench.corpus / "a.txt", text)
    bench.wait_for(lambda: is_waiting(run), process)
    assert bench.cli("stop", run).code == process.wait() == 0

    (bench.corpus / "a.txt").unlink()
    shutil.rmtree(bench.folder / "cache")
    process, tokens = bench.fork("resume", run, "train.epochs=3"), stored_status(run)["tokens"]
    bench.wait_for(lambda: is_waiting(run), process)
    deliver(bench.corpus / "b.txt", tiny.prose(1000, 1))
    bench.wait_for(lambda: is_waiting(run, tokens), process)

    (bench.corpus / "b.txt").unlink()
    assert bench.cli("finish", run, "--wait").code == process.wait() == 0
    assert (run / "model/model.safetensors").exists()


@pytest.mark.parametrize("emptied", ["before", "after"])
def test_a_cool_down_does_not_repeat_the_last_small_file_of_an_inbox(bench, quick_polls, emptied):
    run = bench.run
    deliver(bench.corpus / "small.txt", tiny.prose(100, 1))
    process = bench.fork("train", *bench.settings(*FOLLOWING, "train.cooldown=0.5"))
    bench.wait_for(lambda: is_waiting(run), process)
    assert bench.cli("stop", run).code == process.wait() == 0
    step = stored_status(run)["step"]
    assert step > 10
    if emptied == "after":
        cooldown = {"steps": step, "lr_share": 1.0, "reason": "lmstream finish"}
        Journal(RunDirectory.at(run)).append(
            Cooldown(step=step, settings={"train.steps": 2 * step}, **cooldown)
        )
    (bench.corpus / "a.txt").unlink()
    finished = bench.cli("finish", run)
    assert (finished.code, stored_status(run)["state"]) == (0, "finished")
    assert 1 < stored_status(run)["epoch"] <= 3
    assert "would repeat the text that is left" in finished.out + finished.err


def test_a_restart_does_not_shorten_a_cool_down_without_a_new_loss(bench):
    (bench.corpus / "a.txt").unlink()
    for number in range(20):
        deliver(bench.corpus / f"{number:02d}.txt", tiny.prose(150, number))
    saves = ["checkpoint.every=1", "checkpoint.keep=100", "eval.every=off"]
    run = bench.train(*FOLLOWING, *saves, "train.epochs=3", "train.steps=1", "train.batch_size=32")
    steps = round(3 / stored_status(run)["epoch"])
    Journal(RunDirectory.at(run)).append(
        Cooldown(step=1, settings={"train.steps": 1 + steps}, steps=steps, lr_share=1.0, reason="asked")
    )
    shutil.rmtree(run / "model")
    for number in range(9):
        (bench.corpus / f"{number:02d}.txt").unlink()
    assert bench.cli("resume", run).code == 0
    uninterrupted = column(run, "batch")

    killed = next(step for step, epoch in enumerate(column(run, "epoch"), 1) if epoch > 1.9)
    shutil.rmtree(run / "model")
    for step in checkpoint_steps(run):
        if step > killed:
            shutil.rmtree(CheckpointStore(run / "checkpoints").path(step))
    assert bench.cli("resume", run).code == 0
    assert column(run, "batch") == uninterrupted
    assert [entry["kind"] for entry in journal(run)].count("finish") == 1


def test_what_lmstream_writes_into_the_corpus_s_folder_is_not_corpus(bench, chat_model):
    here = f"data.train={bench.corpus}"
    run = bench.train(*FOLLOWING, "train.steps=2", f"run={bench.corpus / 'runs/one'}", here)
    assert bench.cli("export", run, "--to", bench.corpus / "out").code == 0
    prompts = bench.write("prompts.jsonl", json.dumps({"messages": [{"role": "user", "content": "a"}]}))
    assert (
        bench.cli("predict", chat_model, prompts, "--tokens", 1, "--to", bench.corpus / "said.jsonl").code
        == 0
    )
    bench.write("corpus/out/mine.txt", "a text of the user's own")
    for entry in (bench.corpus, bench.corpus / "**/*"):
        assert [file.name for file in list_corpus("data.train", str(entry)).files] == [
            "a.txt",
            "out/mine.txt",
        ]
    (bench.corpus / "out/mine.txt").unlink()
    assert bench.cli("resume", run, "train.steps=3", "data.follow=false").code == 0
    bench.write("corpus/said.jsonl", logged(1))
    assert "said.jsonl" in [file.name for file in list_corpus("data.train", str(bench.corpus)).files]


def test_following_can_be_turned_on_for_a_corpus_that_has_grown(bench, no_export):
    run = bench.train(*OPEN_ENDED, "train.steps=3")
    deliver(bench.corpus / "b.txt", tiny.prose(1000, 1))
    bench.cli("resume", run, "train.steps=5").refused("b.txt", "--replan")
    assert bench.cli("resume", run, "train.steps=5", "data.follow=true").code == 0
    assert [entry["added"][0][0] for entry in journal(run) if entry["kind"] == "files"] == ["b.txt"]
    assert bench.cli("resume", run, "train.steps=6", "data.follow=false").code == 0
    deliver(bench.corpus / "c.txt", tiny.prose(1000, 2))
    bench.cli("resume", run, "train.steps=7").refused("c.txt")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_run_killed_amid_interventions_is_the_replay_of_its_journal(bench, processes):
    start = bench.fork if processes == 1 else partial(bench.fork_job, processes)
    outcome = weather(bench.folder, start, kills=3, seed=0, processes=processes)
    assert outcome.same_batches and outcome.same_weights
    assert (outcome.entries["change"], outcome.entries["finish"]) == (3, 1)
    assert outcome.entries["files"] >= 3
