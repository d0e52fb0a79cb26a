"""Signals in every phase, requests, alerts, tmux and a real notify socket."""

import fcntl
import json
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress

import psutil
import pytest

import lmstream
from tests.kit import (
    ENDLESS,
    LMSTREAM,
    NOTIFY,
    alerts,
    can_run,
    checkpoint_steps,
    has_ended,
    last_step,
    stored_status,
)
from tools import tiny
from tools.checks import kill_storm


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.long
def test_a_short_kill_storm_changes_nothing(tmp_path):
    storm = kill_storm.weather(tmp_path, kills=5, seed=1)
    assert (storm.kills, storm.same_weights, storm.same_batches) == (5, True, True)
    assert storm.during_saves >= 1


@pytest.mark.parametrize("phase", ["tokenizing", "evaluating", "saving"])
def test_a_signal_to_the_whole_group_stops_cleanly_in_any_phase(bench, phase):
    recipe = {
        "tokenizing": [],
        "evaluating": ["eval.every=1", "data.eval=valid.txt", "eval.blocks=200", "eval.micro_batch=1"],
        "saving": ["checkpoint.every=1"],
    }[phase]
    bench.write("valid.txt", tiny.prose(3000, seed=1))
    claims = bench.write("cache/lmstream/shards/.claims", "").open("w")
    if phase == "tokenizing":  # no shard is done while all are claimed, however fast the machine
        fcntl.lockf(claims, fcntl.LOCK_EX)
    start = bench.spawn if phase == "tokenizing" else bench.fork  # once is enough for Python's own exit
    process = start("train", *bench.settings(ENDLESS, *recipe), start_new_session=True)

    def in_phase():
        status = stored_status(bench.run)
        return (
            status.get("activity") == phase
            if phase == "tokenizing"
            else status.get("state") == phase and status["step"]
        )

    with claims:
        bench.wait_for(in_phase, process)
        os.killpg(process.pid, signal.SIGTERM)
    while process.poll() is None:  # a scheduler may send more than one
        with suppress(ProcessLookupError):  # a forked process is reaped at once
            os.killpg(process.pid, signal.SIGTERM)
        time.sleep(0.05)
    assert process.wait() == 0, bench.output()
    status = stored_status(bench.run)
    assert (status["state"], max(checkpoint_steps(bench.run), default=0)) == ("stopped", status["step"])
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)


def test_a_second_ctrl_c_leaves_at_once(bench):
    process = bench.spawn("train", *bench.settings("train.steps=2"))
    bench.wait_for(lambda: stored_status(bench.run).get("activity") == "loading torch", process)
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.02)
    assert process.returncode == -signal.SIGINT
    assert lmstream.resume()["state"] == "finished"


@pytest.mark.long
def test_sigusr1_and_save_go_on_nohup_is_obeyed_and_stop_waits(bench):
    process = bench.spawn("train", *bench.settings(ENDLESS, "train.stop_exit_code=75"), prefix=["nohup"])
    bench.wait_for(lambda: last_step(bench.run), process)
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    bench.wait_for(
        lambda: checkpoint_steps(bench.run) and last_step(bench.run) > checkpoint_steps(bench.run)[0] + 99,
        process,
    )
    saved = bench.cli("save")
    assert (saved.code, f"step-{checkpoint_steps(bench.run)[1]:08d}" in saved.out, process.poll()) == (
        0,
        True,
        None,
    )
    assert bench.cli("stop").code == 0
    assert (lmstream.status()["state"], process.wait()) == ("stopped", 0)
    assert checkpoint_steps(bench.run)[-1] == last_step(bench.run)
    assert "not running" in bench.cli("stop").out
    bench.cli("save").refused("not running")
    (bench.run / "stop.request").touch()
    assert lmstream.resume(None, [f"train.steps={last_step(bench.run) + 200}"])["state"] == "finished"


def test_max_time_stops_with_the_exit_code_that_requeues(bench):
    recipe = bench.settings(ENDLESS, "train.max_time=4s", "train.stop_exit_code=75")
    assert bench.cli("train", *recipe).code == 75
    status = stored_status(bench.run)
    assert (status["state"], max(checkpoint_steps(bench.run), default=0)) == ("stopped", status["step"])
    assert bench.cli("resume", f"train.steps={status['step'] + 1}", "train.max_time=1h").code == 0


@pytest.mark.skipif(not can_run("tmux", "-V"), reason="needs tmux")
@pytest.mark.long
def test_closing_the_tmux_pane_saves(bench):
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # a socket's path may not be long
        tmux = ["tmux", "-S", f"{short}/socket", "-f", "/dev/null"]
        subprocess.run(
            [*tmux, "new-session", "-d", shlex.join([*LMSTREAM, "train", *bench.settings(ENDLESS)])],
            check=True,
        )
        try:
            eventually(
                lambda: (
                    b"tokens/s" in subprocess.check_output([*tmux, "capture-pane", "-p"])
                    and last_step(bench.run)
                )
            )
        finally:
            subprocess.run([*tmux, "kill-pane"])
    eventually(lambda: has_ended(stored_status(bench.run)["pid"]))
    status = lmstream.status()
    assert (status["state"], checkpoint_steps(bench.run)) == ("stopped", [status["step"]])


def test_a_closed_pipe_does_not_end_the_run(bench):
    process = bench.spawn(
        "train", *bench.settings("train.steps=20"), stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    process.stdout.readline()
    process.stdout.close()
    assert (process.wait(), last_step(bench.run)) == (0, 20)


def test_alerts_get_the_status_and_their_failure_costs_nothing(bench):
    run = bench.train("train.steps=2", f"{NOTIFY}; echo no $LMSTREAM_EVENT mail >&2; exit 7")
    [alert] = alerts(bench.folder)
    assert (alert["event"], alert["state"], alert["step"]) == ("finish", "finished", 2)
    assert "exit code 7. no finish mail" in bench.cli("status").out
    (run / "model").rename("kept")
    bench.corpus.rename("unmounted")
    bench.cli("resume").refused("does not exist")
    assert (alerts(bench.folder)[-1]["event"], "does not exist" in alerts(bench.folder)[-1]["error"]) == (
        "failure",
        True,
    )


def test_a_failed_sample_does_not_stop_training(bench):
    status = stored_status(bench.train("train.steps=2", "sample.prompts=\udcff"))
    assert (status["state"], "no text sample" in str(status["warnings"])) == ("finished", True)


@pytest.mark.long
def test_a_stall_starves_the_watchdog_and_raises_an_alert_that_cannot_outlive_the_run(bench):
    address = f"@lmstream-test-{os.getpid()}" if psutil.LINUX else str(bench.folder / "notify")
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(address.replace("@", "\0"))
    listener.setblocking(False)
    heard = []

    def listen():
        with suppress(BlockingIOError):
            while True:
                heard.extend(listener.recv(4096).decode().split("\n"))
        return heard

    hanging = f"{NOTIFY}; sleep 600 & echo $! > sleeper; wait"
    # Nobody reads its output, so the run blocks for real once the pipe is full.
    process = bench.spawn(
        "train",
        *bench.settings(ENDLESS, "train.stall_after=3s", hanging, "train.batch_size=1"),
        stdout=subprocess.PIPE,
        pipesize=4096,
        env=os.environ | {"NOTIFY_SOCKET": address},
    )
    with listener:
        bench.wait_for(lambda: any(line.startswith("STATUS=stalled: step") for line in listen()), process)
        assert heard[0] == "READY=1" and "WATCHDOG=1" in heard
        assert "stalled while training" in bench.cli("status").out
        heard.clear()
        bench.wait_for(lambda: len(listen()) >= 3, process)
        assert "WATCHDOG=1" not in heard
        os.read(process.stdout.fileno(), 1 << 20)
        bench.wait_for(lambda: "WATCHDOG=1" in listen(), process)
    bench.wait_for(
        lambda: (bench.folder / "sleeper").exists() and (bench.folder / "sleeper").read_text(), process
    )
    assert alerts(bench.folder)[0]["event"] == "stall"
    family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    assert int((bench.folder / "sleeper").read_text()) in family
    process.kill()
    eventually(lambda: all(map(has_ended, family)))


def test_status_tells_a_frozen_run_from_a_live_one_and_a_dead_one(bench):
    process = bench.fork("train", *bench.settings(ENDLESS, "train.stall_after=2s"))
    bench.wait_for(lambda: last_step(bench.run) and not lmstream.status()["stalled"], process)
    process.send_signal(signal.SIGSTOP)
    bench.wait_for(lambda: lmstream.status()["stalled"], process)
    stop = bench.cli("stop")
    assert (stop.code, f"kill -KILL {process.pid}" in stop.err) == (1, True)
    process.kill()
    process.wait()
    assert (lmstream.status()["state"], lmstream.status()["stalled"]) == ("dead", False)


def test_status_shows_the_curve_the_best_and_where_the_time_went(bench):
    run = bench.train("train.steps=30", "train.lr=1e-2", "checkpoint.keep=1", "checkpoint.milestones=8")
    assert checkpoint_steps(run) == [8, 16, 24, 30]
    lmstream.resume(run, ["train.steps=40", "checkpoint.milestones=[16,33]"])
    assert checkpoint_steps(run) == [16, 33, 40]
    rows = {line[:12].strip(): line[12:] for line in bench.cli("status").out.splitlines()}
    curve = rows["loss"].split()[1]
    assert (curve[0], curve[-1] in "▁▂", rows["best"][-8:]) == ("█", True, "00000040")
    assert all(kind in rows["time spent"] for kind in ("training", "data", "evaluation", "saving"))
    assert rows["so far"].startswith("1 restart,")
    assert all(seconds > 0 for seconds in stored_status(run)["seconds"].values())


def test_the_next_start_reports_a_process_that_vanished_and_needs_no_status_file(bench):
    run = bench.train("train.steps=1", NOTIFY)
    (run / "status.json").write_text(json.dumps(stored_status(run) | {"state": "training"}))
    assert "vanished" in bench.cli("resume", "train.steps=2").err
    assert [(alert["event"], alert["state"]) for alert in alerts(bench.folder)][1] == ("failure", "dead")
    (run / "status.json").write_text("")
    assert lmstream.resume(run, ["train.steps=3"])["step"] == 3
