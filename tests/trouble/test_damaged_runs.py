"""A run whose own files are lost or cut short, whose folder is renamed, or whose disk fills."""

import errno
import os
import resource
import shutil
import time
from pathlib import Path

import psutil
import pytest

import lmstream
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.status import StatusMarker
from tests.kit import ENDLESS, STEADY, checkpoint_steps, column, last_step, records, stored_status
from tools import tiny

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]
needs_prlimit = pytest.mark.skipif(not psutil.LINUX, reason="sets the limits of another process")


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file() and path.name != "run.lock"}


def limit_files(process, size):
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_lost_or_damaged_journal_is_named_and_nothing_is_overwritten(bench):
    run = bench.train(*QUICK, "train.steps=1")
    lmstream.resume(run, ["train.steps=2", "train.lr=5e-4"])
    path = run / "journal.jsonl"
    start, change = path.read_text().splitlines(keepends=True)
    train = bench.settings(*QUICK, "train.steps=3")
    for content, words in [
        ("", "is empty"),
        (None, "is gone"),
        (start + "{}\n" + change, "line 2"),
        (start + "[]\n", "line 2"),
        (change, "start is missing"),
        (start.replace('"train.lr": 0.001', '"train.lr": "x"'), "train.lr"),
    ]:
        path.unlink() if content is None else path.write_text(content)
        before = files_of(run)
        for command in (["train", *train], ["resume"], ["check", *train], ["peek", "--step", 1]):
            bench.cli(*command).refused(str(path), words)
        assert files_of(run) == before


def test_without_checkpoints_and_status_a_run_does_not_start_again_in_silence(bench):
    run = bench.train(*QUICK, "train.steps=2")
    for folder in ("checkpoints", "model"):
        shutil.rmtree(run / folder)
    (run / "status.json").write_text("")
    before = files_of(run)
    bench.cli("resume", "train.steps=3").refused("no checkpoint", "metrics.jsonl reaches step 2")
    assert files_of(run) == before


def test_a_damaged_status_is_named_and_the_step_comes_from_the_checkpoint(bench):
    run = bench.train(*QUICK, "train.steps=2")
    for content in ("", "{}", '{"state": "training", "st'):
        (run / "status.json").write_text(content)
        status = bench.cli("status", "--json").json
        assert (status["state"], status["step"], status["tokens"]) == ("unknown", 2, 512)
        assert "status.json is damaged" in bench.cli("status").out
    outcome = bench.cli("resume", "train.steps=3")
    assert (outcome.code, "status.json is damaged" in outcome.err, "vanished" in outcome.err) == (
        0,
        True,
        False,
    )


def test_lost_metrics_are_named_and_cost_neither_the_change_nor_the_best_checkpoint(bench):
    bench.write("valid.txt", tiny.prose(200, letters=tiny.CYRILLIC))  # worse as the other language is learned
    recipe = [*STEADY, "sample.every=off", "eval.every=1", "data.eval=valid.txt", "checkpoint.keep=1"]
    run = bench.train(*recipe, "train.steps=3")
    base, *later = column(run, "loss", "eval")
    best = 1 + later.index(min(later))
    assert best < 3
    (run / "metrics.jsonl").write_text("")
    sentence = "metrics.jsonl is incomplete: it lacks the records of steps 0 to 3"
    assert sentence in bench.cli("status").out
    for steps in (4, 5):
        assert sentence in bench.cli("resume", f"train.steps={steps}").err
    assert [each["change"] for each in records(run, "eval")] == [
        each["loss"] - base for each in records(run, "eval")
    ]
    assert checkpoint_steps(run) == [best, 5]
    assert f"exported step {best} " in bench.cli("export", "--best", "--to", "best").out


def test_a_change_says_which_step_it_counts_from_if_that_is_not_the_start(bench):
    bench.train(*QUICK, "train.steps=1")
    said = bench.cli("resume", "train.steps=2", "eval.every=1").out
    assert ("since step 1" in said, "since the start" in said) == (True, False)


def test_a_config_that_is_cut_short_is_named_and_is_no_edit(bench):
    run = bench.train(*QUICK, "train.steps=12", "checkpoint.milestones=[2]", "notify.command=true && true")
    path = run / "config.yaml"
    whole = path.read_text()
    for length in [0, 3, whole.index("  lr:"), whole.index("  lr:") + 3, whole.index("- 2") + 1, -9]:
        path.write_text(whole[:length])
        bench.cli("resume").refused("config.yaml is incomplete", "delete it")

    for step in checkpoint_steps(run)[1:]:
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    path.write_text(
        whole[: whole.index("  steps: 12") + len("  steps: 1")].replace("split: file", "split:  file")
    )
    bench.cli("resume").refused("config.yaml is incomplete", "delete it")
    path.unlink()
    assert bench.cli("resume").code == 0
    assert (last_step(run), path.read_text()) == (12, whole)

    path.write_text(whole.replace("\n  ", "\n    "))  # as an editor may indent it
    assert "incomplete" not in bench.cli("resume").err

    path.write_text("train:\n  steps: 13\n")  # a file with only some settings is an edit
    assert ("incomplete" in bench.cli("resume").err, last_step(run)) == (False, 13)


def train_and_at_step_two(bench, monkeypatch, act):
    add = MetricsLog.add

    def add_and_act(history, record):
        add(history, record)
        if record["step"] == 2:
            act()

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "add", add_and_act)
        return bench.cli("train", *bench.settings(*QUICK, "train.steps=200", "checkpoint.every=4"))


def test_a_run_whose_folder_is_renamed_saves_there_and_stops(bench, monkeypatch):
    moved = bench.run.with_name("moved")
    outcome = train_and_at_step_two(bench, monkeypatch, lambda: bench.run.rename(moved))
    assert not bench.run.exists()
    outcome.refused(f"was renamed to {moved}", f"lmstream resume {moved}")
    step = checkpoint_steps(moved)[-1]
    assert (column(moved, "step"), stored_status(moved)["step"]) == (list(range(1, step + 1)), step)
    assert lmstream.resume(moved, [f"train.steps={step + 1}"])["state"] == "finished"


def test_a_run_whose_folder_is_deleted_stops_and_does_not_make_it_again(bench, monkeypatch):
    def delete():
        shutil.rmtree(bench.run.rename("doomed"))  # at a stroke, as the run is writing there

    outcome = train_and_at_step_two(bench, monkeypatch, delete)
    assert (bench.run.exists(), outcome.code, "was deleted" in outcome.err) == (False, 1, True)


def without_room(bench, *arguments):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        return bench.cli(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_at_a_start_names_the_file_and_costs_nothing(bench):
    command = ["train", *bench.settings(*QUICK, "train.steps=1")]
    outcome = without_room(bench, *command)
    assert (outcome.code, "run.json: File too large\n  check the space" in outcome.err) == (1, True)
    assert bench.cli(*command).code == 0
    before = files_of(bench.run)
    outcome = without_room(bench, "resume", "train.steps=2")
    assert (outcome.code, "config.yaml: File too large\n  check the space" in outcome.err) == (1, True)
    assert files_of(bench.run) == before


@needs_prlimit
def test_when_the_disk_fills_the_status_names_it_and_the_gap_in_the_metrics(bench):
    process, run = bench.fork("train", *bench.settings(*QUICK, ENDLESS, "sample.tokens=64")), bench.run
    bench.wait_for(lambda: last_step(run), process)
    limit_files(process, 0)
    deadline = time.monotonic() + 60
    while lmstream.status()["step"] < last_step(run) + 2:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    status, gap = (
        lmstream.status(),
        f"metrics.jsonl is incomplete: it lacks the records of steps {last_step(run) + 1} to",
    )
    assert (status["state"], status["stalled"], gap in str(status["warnings"])) == ("training", False, True)
    assert "status.json: File too large" in str(status["warnings"])
    assert (bench.cli("save").code, bench.cli("stop").code, process.wait()) == (1, 1, 1)
    status = lmstream.status()
    assert (status["state"], "File too large" in status["error"], gap in str(status["warnings"])) == (
        "failed",
        True,
        True,
    )

    outcome = bench.cli("resume", "train.steps=1")
    assert (outcome.code, "vanished" in outcome.err, "File too large" in outcome.err) == (0, False, True)
    assert (lmstream.status()["warnings"], list(run.glob(".*"))) == ([], [])


def test_metrics_that_were_never_written_are_stated_at_the_end(bench, monkeypatch):
    bench.train(*QUICK, "train.steps=1")
    real = Path.open

    def full(path, mode="r", *arguments, **options):
        if (path.name, mode) == ("metrics.jsonl", "ab"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", full)
    assert "it lacks the records of steps 2 to 3" in bench.cli("resume", "train.steps=3").err
    assert bench.cli("status", "--json").json["metrics_gaps"] == [[2, 3]]


def test_a_run_that_finished_on_a_full_disk_gets_its_status_once_there_is_room(bench):
    run = bench.train(*QUICK, "train.steps=1")
    StatusMarker("finished", 1, os.getpid(), errno.ENOSPC, time.time()).leave(run)
    assert "No space left" in str(lmstream.status()["warnings"])
    assert "already finished" in bench.cli("resume").out
    assert (lmstream.status()["state"], "No space left" in str(lmstream.status())) == ("finished", False)
