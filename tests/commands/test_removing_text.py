"""data.exclude, data.where, data.drop and the weights change, and the pass goes on."""

import json
import re
import shutil
from functools import partial

import pytest

from lmstream.base.run_directory import RunDirectory
from lmstream.cli.commands.peek import peek
from lmstream.run.console import open_console
from lmstream.run.events import Rollback
from lmstream.run.journal import Journal
from tests.kit import OPEN_ENDED, STEADY, column, journal, last_step, same_weights, stored_status
from tools import tiny, tiny_tasks
from tools.checks.intervention_storm import deliver, remove_text

QUICK = ["sample.every=off", "eval.blocks=0", "train.batch_size=4"]


def write_records(bench, name, numbers):
    """Each fills one block under data.packing=whole."""
    records = ({"text": f"<{each:016}>", "number": each, "odd": each % 2} for each in numbers)
    return bench.write(name, "".join(json.dumps(each) + "\n" for each in records))


@pytest.fixture
def numbered(bench):
    write_records(bench, "texts/a.jsonl", range(12))
    write_records(bench, "texts/b.jsonl", range(100, 112))
    return [*STEADY, *QUICK, "data.train=texts", "data.packing=whole"]


def batch_of(run, step):
    return peek(RunDirectory.at(run), step, open_console())


def trained(run, first, last):
    batches = (batch_of(run, step) for step in range(first, last + 1))
    return [int(re.search(r"<(\d+)>", block["text"])[1]) for batch in batches for block in batch["blocks"]]


def selections(run):
    return [entry for entry in journal(run) if entry["kind"] == "selection"]


@pytest.mark.parametrize("fate", ["deleted", "overwritten"])
def test_a_file_leaves_and_no_other_text_repeats_or_is_lost(bench, numbered, fate, no_export):
    run = bench.train(*numbered, "train.steps=2")
    before = trained(run, 1, 2)
    told = bench.cli("resume", run, "train.steps=3", "data.exclude=[b.jsonl, typo]")
    skipped = 12 - sum(each >= 100 for each in before)
    assert f"skips {skipped} of the 16 blocks" in told.out and "matches typo" in told.err
    assert stored_status(run)["skipped_blocks"] == skipped
    assert trained(run, 1, 2) == before
    after = trained(run, 3, 3)

    path = bench.folder / "texts/b.jsonl"
    path.unlink() if fate == "deleted" else path.write_text("x" * path.stat().st_size)
    assert bench.cli("resume", run, "train.steps=null", "train.epochs=2").code == 0
    assert "may repeat" not in (run / "train.log").read_text()
    write_records(bench, "texts/b.jsonl", range(100, 112))
    after += trained(run, 4, last_step(run))
    assert (
        sorted([each for each in before if each < 100] + after[:-12]) == sorted(after[-12:]) == [*range(12)]
    )
    assert stored_status(run)["rejected"] == {"matched by data.exclude": 1}
    worst = bench.cli("peek", run, "--steps", f"3:{last_step(run)}", "--worst", 3, "--json").json["blocks"]
    assert [text["file"] for block in worst for text in block["texts"]] == ["a.jsonl"] * 3


def test_files_that_the_plan_lacks_join_the_epoch_and_earlier_steps_keep_their_rates(bench, numbered):
    settings = [*numbered, "train.schedule=linear", "data.exclude=b.jsonl", "checkpoint.milestones=[1,2]"]
    trunk, run = bench.train(*settings), bench.folder / "runs/two"
    assert bench.cli("fork", trunk, "--to", run, "--step", 2, "data.exclude=[]").code == 0
    assert "gains 1 file" in bench.cli("resume", run).out
    assert sorted(trained(run, 1, last_step(run))) == [*range(12), *range(100, 112)]
    assert batch_of(run, 2)["epoch"] == column(trunk, "epoch")[1]


def test_a_change_that_leaves_nothing_is_refused_and_changes_nothing(bench, numbered, no_export):
    run = bench.train(*numbered, "train.steps=5")
    entries, last = journal(run), trained(run, 1, 5)
    bench.cli("resume", run, "data.exclude=*.jsonl").refused("leaves no file")
    bench.cli("resume", run, "data.where.odd=7").refused("outside data.where")
    bench.cli("resume", run, "data.drop=nowhere.txt").refused("cannot read")
    bench.cli("set", run, "data.drop=nowhere.txt").refused("cannot read")
    only_trained = json.dumps({"number": last})
    change = [f"data.where={only_trained}", "train.steps=null"]
    bench.cli("resume", run, *change).refused("last epoch", "train.epochs=2")
    assert journal(run) == entries
    assert bench.cli("resume", run, *change, "train.epochs=2").code == 0
    assert sorted(trained(run, 6, last_step(run))) == sorted(last)


def test_a_run_keeps_each_drop_list_in_its_mirror(bench, numbered, no_export):
    write_records(bench, "texts/c.jsonl", range(12))
    mirror = f"checkpoint.remote={bench.folder / 'mirror'}"
    assert bench.cli("dedup", *bench.settings(*numbered), "--to", "drop.txt", "--exact").code == 0
    run = bench.train(*numbered, mirror, "train.steps=2")
    assert bench.cli("resume", run, "train.steps=3", "data.drop=drop.txt").code == 0
    assert selections(run)[0]["skipped"] > 0
    before = trained(run, 1, 3)

    (bench.folder / "drop.txt").unlink()
    shutil.rmtree(run)
    assert bench.cli("train", *bench.settings(*numbered, mirror, "train.steps=2")).code == 0
    assert "its own copy" in bench.cli("resume", run, "train.steps=null", "train.epochs=2").err
    assert trained(run, 1, 3) == before
    assert sorted(trained(run, last_step(run) - 5, last_step(run))) == [*range(12), *range(100, 112)]


@pytest.mark.long
def test_a_live_run_loses_text_and_changes_its_weights_as_a_fork_of_it_does(bench, numbered, quick_polls):
    def mix(weight):
        return f"data.train=[{{path: texts, weight: {weight}}}, {{path: corpus}}]"

    settings = [*numbered, *OPEN_ENDED, mix(1), "checkpoint.milestones=[2]"]
    process, run = bench.fork("train", *bench.settings(*settings)), bench.run
    bench.wait_for(lambda: last_step(run) > 2, process)
    bench.cli("set", run, "data.exclude=*").refused("nothing was changed", "leaves no file")
    bench.cli("set", run, "data.train=corpus").refused("needs a restart")
    assert "the pass goes on" in bench.cli("set", run, "data.train.texts.weight=3", "data.where.odd=1").out
    [step] = (entry["step"] for entry in selections(run))
    assert bench.cli("finish", run, "--steps", 3).code == process.wait() == 0
    blocks = batch_of(run, step + 1)["blocks"]
    assert [int(each) % 2 for block in blocks for each in re.findall(r"<(\d+)>", block["text"])] == [1, 1, 1]

    replay = bench.folder / "runs/replay"
    assert bench.cli("fork", run, "--to", replay, "--step", 2).code == 0
    lines = (run / "journal.jsonl").read_text().splitlines(keepends=True)
    with (replay / "journal.jsonl").open("a") as file:
        file.writelines(lines[1:])
    (replay / "config.yaml").unlink()
    assert bench.cli("resume", replay).code == 0
    assert same_weights(run / "model", replay / "model")


def test_one_weight_changes_by_its_name_and_a_source_leaves_by_a_fresh_pass(bench, numbered, no_export):
    mix = "data.train=[{path: texts}, {path: corpus}]"
    run = bench.train(*numbered, mix, "train.steps=1", "checkpoint.milestones=[1]")
    assert bench.cli("resume", run, "train.steps=2").code == 0
    bench.cli("set", run, "data.train.books.weight=3").refused("no source named books", "texts, corpus")
    bench.cli("set", run, "data.train.texts.weight=0").refused("above 0", "leave it out")
    assert (
        "data.train.texts.weight changes from 1.0 to 3.0"
        in bench.cli("set", run, "data.train.texts.weight=3").out
    )
    assert bench.cli("resume", run, "train.steps=3").code == 0
    assert [block["source"] for block in batch_of(run, 3)["blocks"]].count("texts") == 3
    assert bench.cli("resume", run, "train.steps=4", "data.exclude=b.jsonl").code == 0
    assert "what b.jsonl kept out" in bench.cli("resume", run, "train.steps=5", "data.exclude=a.jsonl").err
    forked = bench.cli("fork", run, "--to", "early", "--step", 1, "data.train.corpus.weight=2")
    assert "changed data.exclude after step 1" in forked.err and "texts.weight" not in forked.out
    assert "--replan" in bench.cli("set", run, "data.train=texts").out


def roll_back(run, to, well_through, from_step):
    positions = column(run, "position")
    passed_over = (positions[well_through - 1], positions[from_step - 1])
    Journal(RunDirectory.at(run)).append(
        Rollback(
            step=to, from_step=from_step, passed_over=passed_over, gave_up=False, well_through=well_through
        )
    )


def test_a_rollback_meets_a_change_at_its_place_in_the_data_and_so_does_a_fork(bench, numbered, no_export):
    run = bench.train(*numbered, "train.batch_size=2", "train.steps=4", "checkpoint.milestones=[1,3,4]")
    assert bench.cli("resume", run, "train.steps=5", "data.where.odd=1").code == 0
    before = trained(run, 1, 5)
    roll_back(run, 1, 1, 4)
    assert bench.cli("resume", run, "train.steps=5").code == 0
    assert trained(run, 1, 2) == before[:2] + before[8:]

    fork = bench.folder / "runs/fork"
    assert bench.cli("fork", run, "--to", fork, "--step", 3).code == 0
    assert bench.cli("resume", fork, "train.steps=5").code == 0
    assert column(fork, "batch") == column(run, "batch")
    assert len(selections(fork)) == 1


@pytest.mark.parametrize("is_mix", [False, True])
def test_a_rollback_to_before_a_change_never_trains_on_the_removed_text(bench, numbered, is_mix, no_export):
    def mix(weight):
        return [f"data.train=[{{path: texts, weight: {weight}}}, {{path: more}}]"] * is_mix

    write_records(bench, "texts/d.jsonl", range(400, 424))
    write_records(bench, "more/c.jsonl", range(201, 249, 2))
    run = bench.train(
        *numbered, *mix(1), "train.batch_size=2", "train.steps=7", "checkpoint.milestones=[1,2]"
    )
    assert bench.cli("resume", run, "train.steps=8", "data.where.odd=1", *mix(2)).code == 0
    before = trained(run, 1, 8)
    roll_back(run, 1, 5, 7)
    resumed = bench.cli("resume", run, "train.steps=8")
    assert resumed.code == 0 and ("texts, 67%" in resumed.out) == is_mix
    after = trained(run, 1, 8)
    assert after[:2] == before[:2] and all(each % 2 for each in after[2:])
    assert {each for each in before[:10] if each % 2} <= set(after)  # the healthy steps lose nothing else
    assert len(set(after)) == len(after)
    assert len(set(before[10:14]) & set(after)) <= 1  # a batch may reach into those that are passed over

    fork = bench.folder / "runs/fork"
    assert bench.cli("fork", run, "--to", fork, "--step", 2).code == 0
    assert bench.cli("resume", fork, "train.steps=8").code == 0
    assert column(fork, "batch") == column(run, "batch")


@pytest.mark.parametrize("kind", ["chat", "classify", "qa", "masked", "portable", "replay"])
def test_a_file_leaves_a_run_of_any_kind(bench, bert, chat_model, kind, no_export):
    make = {"chat": tiny_tasks.conversations, "classify": tiny_tasks.reviews, "qa": tiny_tasks.questions}
    for seed, name in enumerate("ab"):
        texts = make[kind](12, seed) if kind in make else [{"text": tiny.prose(200, seed)}]
        bench.write(f"texts/{name}.jsonl", tiny_tasks.as_lines(texts))
    settings = {
        "chat": [f"model.name={chat_model}", "task=chat", "data.block_size=128"],
        "replay": ["data.replay=0.25", "data.replay_tokens=64"],
        "portable": [],
    }.get(kind, [f"model.name={bert}", f"task={kind}"])
    settings, pattern = [*STEADY, *QUICK, "data.train=texts", *settings], "b.jsonl"
    if kind == "portable":
        for name in "ab":
            prepare = bench.settings(*settings, f"data.train=texts/{name}.jsonl")
            assert bench.cli("prepare", *prepare, "--to", f"shards/{name}").code == 0
        settings, pattern = [*settings, "data.train=shards"], "b"
    run = bench.train(*settings, "train.steps=1")
    assert bench.cli("resume", run, "train.steps=3", f"data.exclude={pattern}").code == 0
    files = {file for step in (2, 3) for block in batch_of(run, step)["blocks"] for file in block["sources"]}
    assert "a.jsonl" in files and "b.jsonl" not in files and selections(run)[0]["skipped"]


@pytest.mark.long
def test_a_followed_folder_loses_a_file_and_takes_in_one_that_was_excluded(bench, quick_polls, no_export):
    for number, name in enumerate(["a.txt", "junk.txt", "later.txt"]):
        deliver(bench.corpus / name, tiny.prose(300, number))
    settings = [*OPEN_ENDED, *QUICK, "data.follow=true", "train.epochs=1", "data.exclude=later.txt"]
    run = bench.train(*settings, "train.steps=1")
    process = bench.fork("resume", run, "train.steps=null", "data.exclude=junk*")
    deliver(bench.corpus / "junk2.txt", tiny.prose(300, 9))
    bench.wait_for(lambda: "joins the epoch" in (run / "train.log").read_text(), process)
    bench.wait_for(lambda: stored_status(run)["state"] == "waiting", process)
    assert bench.cli("finish", run, "--steps", 1).code == process.wait() == 0
    assert [file[0] for entry in journal(run) for file in entry.get("added", ())] == ["later.txt"]
    assert selections(run)[0]["skipped"] > 0
    batch = batch_of(run, last_step(run))
    assert {file for block in batch["blocks"] for file in block["sources"]} <= {"a.txt", "later.txt"}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_run_that_loses_text_amid_kills_accounts_for_each_and_is_its_journal(bench, quick_polls, processes):
    start = bench.fork if processes == 1 else partial(bench.fork_job, processes)
    outcome = remove_text(bench.folder, start, kills=2, seed=0, processes=processes, files=34, records=8)
    assert outcome.passed, outcome
    assert outcome.entries["selection"] >= 2 and outcome.texts.skipped and outcome.texts.left_out


def test_a_list_that_replaces_another_is_warned_of_unless_it_adds_to_it(bench, numbered, no_export):
    write_records(bench, "texts/c.jsonl", range(6))
    assert bench.cli("dedup", *bench.settings(*numbered), "--to", "copies.txt", "--exact").code == 0
    run, line = bench.train(*numbered, "data.drop=copies.txt", "train.steps=1"), "b.jsonl, line 3\n"
    bench.write("both.txt", (bench.folder / "copies.txt").read_text() + line)
    bench.write("same.txt", f"{line}b.jsonl, line 4\n")
    bench.write("other.txt", "b.jsonl, line 5\n")
    for steps, name in enumerate(["both", "same", "other"], 2):
        resumed = bench.cli("resume", run, f"data.drop={name}.txt", f"train.steps={steps}")
        assert (resumed.code, "replaces the old one" in resumed.err) == (0, name == "other")
