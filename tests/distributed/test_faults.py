"""Processes that are signalled, killed and frozen, under lmstream's own launcher and under torchrun."""

import os
import shutil
import signal
import socket
import subprocess
from unittest.mock import patch

import psutil
import pytest

from lmstream.base.errors import StopRequested
from lmstream.base.signals import Signals
from lmstream.engine.distributed import rendezvous
from lmstream.engine.distributed.rank_info import RankInfo
from tests.kit import (
    ENDLESS,
    STEADY,
    TORCHRUN,
    checkpoint_steps,
    column,
    last_step,
    same_weights,
    stored_status,
)
from tools.checks.kill_storm import is_alive

RECIPE = [*STEADY, "train.batch_size=3", "eval.every=off", "sample.every=off"]


def training(bench, *launchers):
    """Waits until the run has logged a few steps, and returns the worker processes by rank."""
    logged = len(bench.output())
    bench.wait_for(lambda: bench.output()[logged:].count("tokens/s") > 3, launchers[0])
    workers = [each for launcher in launchers for each in psutil.Process(launcher.pid).children()]
    return sorted(workers, key=lambda each: each.environ()["RANK"])


@pytest.mark.long
def test_each_fault_ends_all_processes_with_its_exit_code_and_the_run_resumes_bit_for_bit(bench):
    run, recipe = bench.run, bench.settings(*RECIPE, "train.processes=2", "train.stop_exit_code=75")

    launcher = bench.spawn("train", *recipe, ENDLESS)
    workers = training(bench, launcher)
    assert bench.cli("train", *recipe, ENDLESS).code == 4
    for saves, asked in enumerate([launcher, workers[1]], 1):
        asked.send_signal(signal.SIGUSR1)
        bench.wait_for(lambda: len(checkpoint_steps(run)) == saves, launcher)  # noqa: B023
    shutil.rmtree(workers[0].cmdline()[-2])  # as a cleaner of temporary files would
    launcher.terminate()
    assert launcher.wait() == 75, bench.output()
    assert (stored_status(run)["state"], checkpoint_steps(run)[-1]) == ("stopped", last_step(run))

    launcher = bench.spawn("resume", "checkpoint.every=3")
    workers = training(bench, launcher)
    workers[1].kill()
    assert launcher.wait() == 1
    assert ("error: process 1 was killed by SIGKILL" in bench.output(), any(map(is_alive, workers))) == (
        True,
        False,
    )
    assert stored_status(run)["error"].startswith("process 1 ")

    launcher = bench.spawn("resume")
    workers = training(bench, launcher)
    launcher.kill()
    while any(map(is_alive, workers)):
        psutil.wait_procs(workers, timeout=0.1)

    steps = f"train.steps={last_step(run) + 4}"
    assert bench.spawn("resume", steps).wait() == 0, bench.output()
    assert bench.fork_job(2, "train", *recipe, steps, "run=runs/whole").wait() == 0
    assert same_weights(run / "model", run.with_name("whole") / "model")
    assert column(run, "loss") == column(run.with_name("whole"), "loss")
    assert "Traceback" not in bench.output()


def test_a_mistake_is_reported_once_with_exit_code_two_and_leaves_nothing(bench):
    assert bench.spawn("train", *bench.settings("train.processes=2", "data.train=absent")).wait() == 2
    assert (bench.output().count("error:"), "absent" in bench.output(), bench.run.exists()) == (
        1,
        True,
        False,
    )


def test_a_stop_ends_the_wait_for_processes_that_never_come(monkeypatch):
    monkeypatch.setattr(rendezvous, "_GRACE_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as free:
        first_of_two = RankInfo(0, 2, 0, *free.getsockname())
    with patch.dict(os.environ), (signals := Signals()).installed(), pytest.raises(StopRequested):
        signal.raise_signal(signal.SIGTERM)
        rendezvous.open_store(first_of_two, 10, signals)


def test_a_process_ends_when_the_torchrun_that_started_it_is_killed(bench):
    as_torchrun = ["sh", "-c", 'TORCHELASTIC_RUN_ID=1 "$@" & wait', "sh"]
    parent = bench.spawn("train", *bench.settings(ENDLESS), prefix=as_torchrun)
    bench.wait_for(lambda: stored_status(bench.run), parent)
    [worker] = psutil.Process(parent.pid).children()
    parent.kill()
    while is_alive(worker) and last_step(bench.run) < 50:
        psutil.wait_procs([worker], timeout=0.1)
    if is_alive(worker):
        worker.kill()
        pytest.fail("it trained on")


@pytest.mark.long
def test_two_machines_with_a_cache_each_lose_one_and_resume(bench):
    def agents(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        with (bench.folder / "output.txt").open("ab") as output:
            for node in range(2):
                environment = os.environ | {"XDG_CACHE_HOME": str(bench.folder / f"machine-{node}")}
                command = [*TORCHRUN, *place, f"--node-rank={node}", "-m", "lmstream", *arguments]
                bench.processes.append(
                    subprocess.Popen(command, stdout=output, stderr=output, env=environment)
                )
        return bench.processes[-2:]

    recipe = [*RECIPE, "model.dropout=0", "checkpoint.every=2"]
    first, second = agents("train", *bench.settings(*recipe, ENDLESS, "train.process_timeout=15s"))
    workers = training(bench, first, second)
    # A machine that vanishes closes no connection: it only falls silent.
    workers[1].suspend()
    second.kill()
    try:
        assert first.wait() == 1
    finally:
        workers[1].kill()
    status = stored_status(bench.run)
    assert (
        status["state"],
        status["error"].startswith("process 1 "),
        "no sign of life" in status["error"],
    ) == ("failed", True, True)

    steps = f"train.steps={last_step(bench.run) + 3}"
    assert [each.wait() for each in agents("resume", str(bench.run), steps, "train.process_timeout=10m")] == [
        0,
        0,
    ], bench.output()
    alone = bench.train(*recipe, steps, "run=runs/alone")
    assert column(bench.run, "batch") == column(alone, "batch")
    assert column(bench.run, "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)
    assert all(list(bench.folder.glob(f"machine-{node}/lmstream/shards/*/*.tar")) for node in range(2))
