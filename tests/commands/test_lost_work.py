"""Commands that could cost a user work: a shared mirror, a lost change, a replaced file."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import lmstream
from lmstream.base import atomic
from lmstream.base.run_directory import RunDirectory
from lmstream.cli.commands.set import set_settings
from lmstream.run.console import NullConsole
from lmstream.run.control import ControlRequest
from lmstream.run.lock import lock_run
from tests.kit import OPEN_ENDED, STEADY, column, same_weights, stored_status
from tools import tiny

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_fork_cannot_take_its_trunks_mirror_and_restores_from_its_own(bench):
    settings = [*QUICK, "checkpoint.remote=mirror"]
    trunk, fork = bench.train(*settings, "train.steps=2"), bench.folder / "runs/fork"
    before = files_in(bench.folder / "mirror")
    bench.cli("fork", trunk, "--to", fork, "checkpoint.remote=mirror").refused("mirror of", str(trunk))
    assert bench.cli("fork", trunk, "--to", fork).code == 0
    as_fork = [*settings, f"run={fork}", "train.steps=4", "train.lr=1e-2"]
    bench.cli("train", *bench.settings(*as_fork)).refused("a mirror belongs to one run")
    assert files_in(bench.folder / "mirror") == before

    bench.train(*as_fork, "checkpoint.remote=own")
    bench.cli("resume", trunk, "checkpoint.remote=own").refused("a mirror belongs to one run")
    assert column(trunk, "step") == [1, 2]
    trained = shutil.move(fork / "model", bench.folder / "trained")
    shutil.rmtree(fork)
    assert same_weights(bench.train(*as_fork, "checkpoint.remote=own") / "model", trained)


def test_the_advice_to_finish_a_fork_with_other_weights_works(bench):
    other = bench.write("other/b.txt", tiny.prose(3000, 1)).parent

    def mix(weight):
        return f"data.train=[{{path: {bench.corpus}, weight: 1}}, {{path: {other}, weight: {weight}}}]"

    trunk = bench.train(*QUICK, *OPEN_ENDED, mix(1), "train.steps=2")
    told = bench.cli("fork", trunk, "--to", "fork", mix(1000), "train.steps=50")
    assert "lmstream finish" in told.out
    finished = bench.cli("finish", "fork", "--steps", 2)
    assert finished.code == 0, finished.err
    drawn = bench.cli("peek", "fork", "--step", 4, "--json").json["blocks"]
    assert all("b.txt" in str(block) for block in drawn)


def test_a_corrected_rate_is_not_replayed_by_the_rollback(bench):
    run, asked = RunDirectory.at(bench.run), {10: 3, 19: 5e-4}

    def set_rate(record, training):
        if record["kind"] == "train" and (rate := asked.pop(record["step"] + 1, None)):
            ControlRequest({"train.lr": rate}).send(run)
            deadline = time.monotonic() + 30
            while not training._live.signals.has_requests and time.monotonic() < deadline:
                time.sleep(0.01)

    status = lmstream.train(bench.settings(*QUICK, "train.steps=45"), callbacks=[set_rate])
    assert (status["state"], status["rollbacks"]) == ("finished", 1)
    rates = column(bench.run, "lr")
    assert (rates[:9], set(rates[11:]), max(rates)) == ([1e-3] * 9, {5e-4}, 1e-3)


def test_two_set_commands_at_once_both_apply(bench, monkeypatch):
    run, update = RunDirectory.at(bench.train(*QUICK, "train.steps=1")), atomic.update_file
    together = threading.Barrier(2)

    def after_both_have_read(*arguments):
        try:
            together.wait(0.5)
        except threading.BrokenBarrierError:
            together.abort()  # the other one waits for its turn
        update(*arguments)

    monkeypatch.setattr(atomic, "update_file", after_both_have_read)
    with ThreadPoolExecutor(2) as pool:
        changes = [{"train.steps": 9}, {"checkpoint.keep": 7}]
        list(pool.map(lambda asked: set_settings(run, asked, NullConsole()), changes))
    stored = yaml.safe_load(run.config.read_text())
    assert (stored["train"]["steps"], stored["checkpoint"]["keep"]) == (9, 7)


def test_a_command_without_a_name_chooses_neither_of_two_live_runs(bench):
    one = bench.train(*QUICK, "train.steps=1")
    two = shutil.copytree(one, one.with_name("two"))
    commands = [
        ["export", "--to", "out"],
        ["fork", "--to", "out"],
        ["finish"],
        ["set", "train.lr=1"],
        ["stop"],
    ]
    with lock_run(RunDirectory.at(one), print), lock_run(RunDirectory.at(two), print):
        for command in commands:
            bench.cli(*command).refused(str(one), str(two))
        assert bench.cli("status").code == 0
    assert stored_status(one)["state"] == "finished"


def test_predict_replaces_no_file(bench, chat_model):
    mine, ask = bench.write("labels.jsonl", "mine"), bench.write("ask.jsonl", '{"prompt": "hello"}\n')
    bench.cli("predict", chat_model, ask, "--to", mine, "--tokens", 1).refused("labels.jsonl exists")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize("name", ["path", "training"])
def test_a_callbacks_default_stays_unless_it_asks_for_the_training(bench, name):
    seen = []
    callback = {
        "path": lambda record, path="log.txt": seen.append(path),
        "training": lambda record, training=None: seen.append(type(training.model).__name__),
    }[name]
    lmstream.train(bench.settings(*QUICK, "train.steps=1"), callbacks=[callback])
    assert seen == [{"path": "log.txt", "training": "GPT2LMHeadModel"}[name]]


@pytest.mark.parametrize("recipe", [[], ["lora.rank=2"]])
def test_an_export_outlasts_the_rotation_of_its_checkpoints(bench, monkeypatch, recipe):
    from lmstream.cli.commands import export

    run = bench.train(*QUICK, *recipe, "train.steps=3", "checkpoint.every=1")
    assert bench.cli("export", run, "--average", 3, "--to", "undisturbed").code == 0
    rotating = iter(sorted((run / "checkpoints").iterdir())[::2])
    # The export calls this once it has chosen its checkpoints.
    monkeypatch.setattr(export, "silence_libraries", lambda **_: atomic.remove_folder(next(rotating)))
    assert bench.cli("export", run, "--average", 3, "--to", "mean").code == 0
    assert same_weights(bench.folder / "mean", bench.folder / "undisturbed")
    with lock_run(RunDirectory.at(run), print):
        assert bench.cli("export", run, "--to", "newest").code == 0
    assert same_weights(bench.folder / "newest", run / "model")
    assert not list(run.glob(".export*"))
