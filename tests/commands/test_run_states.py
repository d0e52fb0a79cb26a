"""What a run stores and says when it is finished, has not begun, is refused, stops or runs out of time."""

import json
import os
import signal
import threading
import time

import pytest
import yaml

import lmstream
from lmstream.base import atomic
from lmstream.base.signals import Signals
from lmstream.engine.engine import Engine
from lmstream.run.metrics_log import MetricsLog
from tests.kit import (
    ENDLESS,
    NOTIFY,
    STEADY,
    alerts,
    checkpoint_steps,
    column,
    journal,
    last_step,
    same_weights,
    stored_status,
)
from tools import tiny

QUICK = [*STEADY, "eval.every=off", "sample.every=off"]


def files_of(run, *left_out):
    paths = (path for path in run.rglob("*") if path.is_file() and path.name not in ("run.lock", *left_out))
    return {path: path.read_bytes() for path in paths}


def stored_settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_new_rate_on_a_finished_run_is_not_stored_until_a_step_can_use_it(bench):
    run = bench.train(*QUICK, "train.steps=1")
    before, faster = files_of(run), bench.settings(*QUICK, "train.steps=1", "train.lr=2e-3")
    for command in (["train", *faster], ["resume", "train.lr=2e-3"]):
        outcome = bench.cli(*command)
        assert (outcome.code, files_of(run)) == (0, before)
        for words in ("nothing was trained", "train.lr stays 0.001", "a greater train.steps"):
            assert words in outcome.err

    # A change that needs no step takes effect, but the new learning rate is still not stored.
    assert "train.lr stays 0.001" in bench.cli("train", *faster, "checkpoint.remote=mirror").err
    assert (checkpoint_steps(bench.folder / "mirror"), stored_settings(run)["train"]["lr"]) == ([1], 1e-3)
    assert bench.cli("train", *faster, "train.steps=2").code == 0
    assert column(run, "lr") == [1e-3, 2e-3]


def test_a_run_that_ends_worse_than_its_base_model_says_so(bench):
    bench.write("valid.txt", tiny.prose(200, letters=tiny.CYRILLIC))  # worse as the other language is learned
    command = ["train", *bench.settings(*STEADY, "train.steps=3", "data.eval=valid.txt", "sample.every=off")]
    ended = bench.cli(*command)
    base, last = column(bench.run, "loss", "eval")
    assert base < last < base + 1, "too little for the warning about a climb"
    sentence = f"it began from: its evaluation loss is {last:.4f} at step 3, and was {base:.4f}"
    assert sentence in ended.err
    assert sentence in bench.cli(*command).err
    shown = bench.cli("status").out
    assert sentence in shown
    [best] = [line for line in shown.splitlines() if line.startswith("best")]
    assert best.split(maxsplit=1)[1].startswith("the model that the run began from")


def test_a_healthy_run_has_no_such_warning_and_counts_its_texts_in_numbers(bench):
    bench.write("corpus/short.txt", "too short")
    bench.train(*STEADY, "train.steps=3", "sample.every=off")
    status, prepared = (
        bench.cli("status", "--json").json,
        bench.cli("prepare", *bench.settings(), "--json").json,
    )
    assert "worse" not in str(status["warnings"])
    assert status["texts"].startswith("1 text kept, 1 rejected")
    assert (status["kept_texts"], status["rejected"]) == (1, {"shorter than a block": 1})
    for name in ("blocks", "leftover_tokens", "rejected_share", "noted"):
        assert status[name] == prepared[name]


def test_max_time_ends_with_an_evaluation_within_the_time(bench, monkeypatch):
    """An evaluation has taken 100 seconds, and after step 3 the clock jumps to 100 before the end."""
    real, run = time.monotonic, bench.run
    recipe = [*STEADY, "sample.every=off", "eval.every=1000000", "train.stall_after=1d"]
    bench.train(*recipe, "train.steps=1")
    slow = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1]) | {"seconds": 100.0}
    lines = (run / "metrics.jsonl").read_text().splitlines()[:-1]
    (run / "metrics.jsonl").write_text("\n".join([*lines, json.dumps(slow), ""]))
    ahead, add = [0.0], MetricsLog.add

    def add_and_age(history, record):
        add(history, record)
        if record["step"] == 3:
            ahead[0] = 3500.0

    monkeypatch.setattr(MetricsLog, "add", add_and_age)
    monkeypatch.setattr(time, "monotonic", lambda: real() + ahead[0])
    outcome = bench.cli("resume", "train.steps=6", "train.max_time=1h", "train.stop_exit_code=75")
    status = stored_status(run)
    assert (outcome.code, status["state"], status["step"], status["evaluation"]["step"]) == (
        75,
        "stopped",
        3,
        3,
    )
    assert (column(run, "step", "eval"), checkpoint_steps(run)[-1]) == ([0, 1, 3], 3)


def test_a_run_that_failed_before_its_first_step_may_change_any_setting(bench, monkeypatch):
    def fail(*_):
        raise lmstream.InputError("out of memory, even for one block", "try shorter blocks")

    recipe = [*STEADY, "train.steps=2", "sample.every=off", "checkpoint.remote=mirror"]
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "forward_backward", fail)
        bench.cli("train", *bench.settings(*recipe, "lora.rank=2")).refused("out of memory")
    assert (len(journal(bench.run)), column(bench.run, "step", "eval")) == (1, [0])

    bench.write("corpus/a.txt", tiny.prose(3000, 1))
    other = [*recipe, "data.block_size=16", "seed=1"]
    assert bench.cli("check", *bench.settings(*other)).code == 0
    assert bench.cli("train", *bench.settings(*other)).code == 0
    fresh = bench.train(*other, "run=runs/fresh", "checkpoint.remote=null")
    assert same_weights(bench.run / "model", fresh / "model")
    assert column(bench.run, "loss", "eval") == column(fresh, "loss", "eval")
    assert (checkpoint_steps(bench.folder / "mirror"), (bench.run / "base").exists()) == ([2], False)
    bench.cli("resume", bench.run, "seed=2").refused("cannot change seed")


def interrupted(run, **fields):
    """Rewrites status.json as if the run had been killed with steps left."""
    (run / "status.json").write_text(json.dumps(stored_status(run) | {"state": "training"} | fields))


def test_a_refused_resume_changes_nothing_but_the_log(bench):
    run = bench.train(*QUICK, "train.steps=1")
    interrupted(run, state="stopped")
    before = files_of(run, "train.log")
    bench.write("corpus/b.txt", tiny.prose(300))
    for overrides in ([], ["train.steps=2"]):
        bench.cli("resume", *overrides).refused("b.txt is new")
        assert files_of(run, "train.log") == before
    assert "b.txt is new" in (run / "train.log").read_text()


def told_to_stop():
    signals = Signals()
    signals.request_stop("lmstream stop")
    return signals


def test_a_stop_during_start_up_loses_nothing_and_says_so(bench):
    run = bench.train(*QUICK, "train.steps=1")
    interrupted(run, step=9, tokens=9 * 256)
    status = lmstream.resume(run, ["train.steps=20"], signals=told_to_stop())
    assert (status["state"], status["step"], status["tokens"], status["progress"]) == (
        "stopped",
        1,
        256,
        0.05,
    )
    assert "stopped at step 1 during start-up, so nothing was lost" in (run / "train.log").read_text()


def test_stop_reaches_a_start_that_has_not_written_its_status_yet(bench, monkeypatch):
    run = bench.train(*QUICK, "train.steps=1")
    interrupted(run, state="stopped", pid=1)
    taken, clear = threading.Event(), atomic.clear_leftovers

    def slowly(*arguments):
        taken.set()
        deadline = time.monotonic() + 5
        while not (run / "stop.request").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        clear(*arguments)

    monkeypatch.setattr(atomic, "clear_leftovers", slowly)
    starting = threading.Thread(target=lmstream.resume, args=[run, ["train.steps=500"]])
    starting.start()
    taken.wait()
    outcome = bench.cli("stop")
    starting.join()
    assert (outcome.code, stored_status(run)["state"]) == (0, "stopped")
    assert "stopped at step 1 during start-up, so nothing was lost; saved step-00000001" in outcome.out


@pytest.mark.parametrize(
    ("first", "promise", "ending"),
    [
        (
            signal.SIGINT,
            "Ctrl-C; a second Ctrl-C leaves",
            "by a second Ctrl-C or a kill while it was stopping",
        ),
        (signal.SIGTERM, "SIGTERM; Ctrl-C twice leaves", "by force while it was stopping for SIGTERM"),
    ],
    ids=["Ctrl-C", "SIGTERM"],
)
def test_what_a_run_says_about_a_second_ctrl_c_is_true(bench, first, promise, ending):
    process = bench.fork("train", *bench.settings(*QUICK, ENDLESS, NOTIFY))
    bench.wait_for(lambda: last_step(bench.run), process)
    # Before it saves, a run opens this file to sync it. As a pipe, it holds the stop up for good.
    os.mkfifo(bench.run / "samples.jsonl")
    process.send_signal(first)
    bench.wait_for(lambda: "stopping for" in bench.output(), process)
    assert promise in bench.output()
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.02)
    (bench.run / "samples.jsonl").unlink()
    assert (process.poll(), checkpoint_steps(bench.run)) == (-signal.SIGINT, [])
    assert ending in bench.cli("status").out
    assert lmstream.resume(bench.run, signals=told_to_stop())["state"] == "stopped"
    assert ending in (bench.run / "train.log").read_text()
    assert [alert["event"] for alert in alerts(bench.folder)] == ["failure"] * (first == signal.SIGTERM)


@pytest.mark.parametrize("steps_taken", [0, 1])
def test_a_command_that_was_stopped_at_its_start_does_not_outlast_the_next(bench, monkeypatch, steps_taken):
    def fail(*_):
        raise lmstream.InputError("out of memory, even for one block", "try shorter blocks")

    first = bench.settings(*QUICK, "train.steps=2", "train.lr=1e-3")
    with monkeypatch.context() as patch:
        if steps_taken:
            interrupted(bench.train(*QUICK, "train.steps=1"), state="stopped")
        else:
            patch.setattr(Engine, "forward_backward", fail)
            bench.cli("train", *first).refused("out of memory")
    other = lmstream.load_config(None, [*first, "train.lr=5e-4"])
    assert lmstream.train(other, signals=told_to_stop())["state"] == "stopped"
    assert bench.cli("train", *first).code == 0
    assert column(bench.run, "lr")[-1] == 1e-3
