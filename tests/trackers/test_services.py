"""A real MLflow server on loopback, and Weights & Biases offline."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import urllib.request
from contextlib import suppress

import pytest

from tests.kit import OPEN_ENDED, column, last_step, stored_status

pytestmark = pytest.mark.integration


@pytest.fixture
def server(bench, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, running = f"http://127.0.0.1:{port}", []
    for name, value in {
        "TRACKING_URI": url,
        "DISABLE_TELEMETRY": "true",
        "SERVER_ENABLE_JOB_EXECUTION": "false",
    }.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def answers():
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True

    def switch(on):
        if on:
            command = [
                "mlflow",
                "server",
                f"--port={port}",
                "--workers=1",
                "--backend-store-uri=sqlite:///mlflow.db",
            ]
            running.append(subprocess.Popen([sys.executable, "-m", *command], start_new_session=True))
            bench.wait_for(answers, running[-1])
        while running and not on:
            os.killpg(running[-1].pid, signal.SIGKILL)
            running.pop().wait()

    yield switch
    switch(False)


def offline_steps(run):
    """Reads W&B's files, which are LevelDB logs of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    steps = []
    for path in sorted(run.glob("trackers/wandb/offline-run-*/*.wandb")):
        data, at, record = path.read_bytes(), 7, b""
        while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):  # whole, or the last part
                items = {
                    each.key or each.nested_key[0]: each.value_json
                    for each in Record.FromString(record).history.item
                }
                steps += [json.loads(items["_step"])] if "train/loss" in items else []
                record = b""
    return steps


def test_a_run_that_is_killed_twice_and_outlives_its_server_shows_each_step_once(bench, server):
    from mlflow import MlflowClient

    def tracked():
        experiment = MlflowClient().get_experiment_by_name("lmstream")
        return MlflowClient().search_runs([experiment.experiment_id]) if experiment else []

    def has_step(step):
        return any(each.data.metrics.get("step", 0) > step for each in tracked())

    server(True)
    run, own = bench.run, ["log.to=[mlflow,wandb]", "log.every=10", "checkpoint.every=300", "eval.every=100"]
    for _ in range(2):
        process, step = bench.spawn("train", *bench.settings(*OPEN_ENDED, *own)), last_step(run)
        bench.wait_for(lambda step=step: has_step(step + 50), process)
        process.kill()
    server(False)
    process = bench.spawn("resume", run)
    bench.wait_for(lambda: "cannot send metrics to mlflow" in str(stored_status(run)["warnings"]), process)
    step = last_step(run)
    bench.wait_for(lambda: last_step(run) > step + 50, process)
    assert bench.cli("finish", run, "--steps", 5).code == process.wait() == 0
    assert "lmstream sync" in bench.output()

    server(True)
    assert bench.cli("sync", run).code == 0
    [found] = tracked()
    for kind in ("train", "eval"):
        history = MlflowClient().get_metric_history(found.info.run_id, f"{kind}/loss")
        assert sorted((each.step, each.value) for each in history) == list(
            zip(column(run, "step", kind), column(run, "loss", kind), strict=True)
        )
    assert (found.info.status, found.data.params["train.lr"]) == ("FINISHED", "0.001")
    assert offline_steps(run) == column(run, "step")
    assert len({path.name for path in run.glob("trackers/wandb/offline-run-*/*.wandb")}) == 1
