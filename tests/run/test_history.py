"""metrics.jsonl, sample.txt and the real TensorBoard server after a kill."""

import json
import re
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from lmstream.base.run_directory import RunDirectory
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import EvalRecord, SampleRecord, StepRecord, as_record
from tests.kit import column

HOSTILE = "# ![x](http://127.0.0.1/x.png) <script>\n\n[link](y)\x1b[2J"


def record(history, steps, evaluations, samples, loss):
    for step in steps:
        history.add(
            as_record(
                StepRecord(
                    step,
                    loss,
                    1e-3,
                    step / 100,
                    step,
                    5.0,
                    time.time(),
                    "",
                    1.0,
                    None,
                    False,
                    0,
                    [],
                    0.5,
                    None,
                    {},
                )
            )
        )
        if step in evaluations:
            history.add(as_record(EvalRecord(step, {"loss": loss, "blocks": 4}, 0.1, time.time())))
        if step in samples:
            history.add(as_record(SampleRecord(step, [""], [HOSTILE], time.time())))


def shows(expected, points):
    return [(step, value) for _, step, value in points] == expected


@contextmanager
def tensorboard(folder, fast):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={folder}", "--host=127.0.0.1", "--port=0"]
    log = folder.parent / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen([*command, f"--load_fast={fast}", "--reload_interval=1"], stderr=output)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def eventually(route, condition):
        answer, deadline = None, time.monotonic() + 90
        while time.monotonic() < deadline:
            with suppress(OSError, TypeError):
                address = re.search(r"http://127\.0\.0\.1:\d+/", log.read_text())[0]
                reply = direct.open(f"{address}data/plugin/{route}&run=.")
                answer = json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read()
                if condition(answer):
                    return answer
            time.sleep(0.2)
        raise AssertionError(f"{route} gives {answer}\n{log.read_text()}")

    try:
        yield eventually
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize("fast", ["true", "false"])
def test_killed_at_150_and_resumed_from_100_everything_shows_each_step_once(tmp_path, fast):
    run = RunDirectory.at(tmp_path)
    record(
        MetricsLog(run, 0, BufferedLogWriter()),
        range(10, 151, 10),
        evaluations=[20, 70, 130],
        samples=[50, 140],
        loss=1.0,
    )
    with run.metrics.open("a") as stream:
        stream.write('{"kind": "train", "st')
    with tensorboard(run.tensorboard, fast) as eventually:
        eventually("scalars/scalars?tag=train/loss", lambda points: len(points) == 15)
        record(
            MetricsLog(run, 100, BufferedLogWriter()),
            range(110, 171, 10),
            evaluations=[160],
            samples=[170],
            loss=2.0,
        )
        assert column(tmp_path, "step") == list(range(10, 171, 10))
        assert column(tmp_path, "step", "eval") == [20, 70, 160]
        for kind in ("train", "eval"):
            expected = list(zip(column(tmp_path, "step", kind), column(tmp_path, "loss", kind), strict=True))
            eventually(f"scalars/scalars?tag={kind}/loss", partial(shows, expected))
        texts = eventually("text/text?tag=samples/1", lambda got: [each["step"] for each in got] == [50, 170])
    assert "[link](y)" in texts[0]["text"]
    assert not re.search("<(img|a|script|h1)", texts[0]["text"])
    assert re.findall(r"===== step (\d+)", run.sample_text.read_text()) == ["50", "170"]
    assert "\x1b" not in run.sample_text.read_text()
