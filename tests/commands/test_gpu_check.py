"""tools/gpu_check: its runner with made-up checks, its targets, and whether its own checks can fail."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

from lmstream.base.errors import InputError
from tests import simulated_cuda
from tools.checks.gpu import runner, speed
from tools.checks.gpu.check import Check, Machine, Trial, expect
from tools.checks.gpu.child import CheckFailedError, SkippedError
from tools.checks.gpu.models import TINY_LLAMA
from tools.checks.gpu.packing import packed_attention
from tools.checks.gpu.race import COMPILED_TRAINER, OURS, OURS_CHAT, TRAINER, Standings, Timing
from tools.checks.kill_storm import is_alive

ROOT = Path(__file__).parents[2]
MACHINE = Machine("cpu", "a made-up card", 10, "bf16", 1, small=False, has_targets=False, start_method="fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


@pytest.fixture
def run(tmp_path):
    def run(*checks, seconds=60, jobs=1):
        report = runner.Report(tmp_path / "report.json", MACHINE, {})
        runner.run_part(checks, report, time.monotonic() + seconds, jobs, time_factor=1)
        return json.loads(report.path.read_text())["checks"]

    return run


def test_each_way_to_fail_is_reported_with_its_evidence_and_stops_no_other_check(run):
    def misses(trial):
        trial.record("speed", 7)
        expect(False, "too slow")

    def hides_its_cause(_):
        try:
            raise ValueError("the library's words")
        except ValueError:
            raise InputError("a kind message") from None

    def crashes(_):
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGKILL)

    def skips(_):
        raise SkippedError("no second GPU")

    found = run(
        Check("misses", misses),
        Check("raises", lambda trial: trial.in_child(partial(hides_its_cause, trial))),
        Check("crashes", crashes),
        Check("skips", skips),
        Check("too large", lambda _: "ran", gigabytes=11),
        Check("passes", lambda _: "fine"),
    )
    assert [each["outcome"] for each in found.values()] == ["failed"] * 3 + ["skipped"] * 2 + ["ok"]
    assert (found["misses"]["summary"], found["misses"]["figures"]) == ("too slow", {"speed": 7})
    assert "ValueError: the library's words" in found["raises"]["traceback"]
    assert "SIGKILL" in found["crashes"]["summary"]
    assert found["crashes"]["output"] == "last words"


def test_a_check_that_hangs_is_killed_with_its_children_and_says_where_it_was(run):
    def hangs_here(trial):
        children = [subprocess.Popen(["sleep", "60"], start_new_session=each) for each in (False, True)]
        trial.record("children", [each.pid for each in children])
        time.sleep(60)

    result = run(Check("hangs", hangs_here, seconds=2))["hangs"]
    assert (result["outcome"], result["summary"]) == ("failed", "it did not end in time")
    assert "in hangs_here" in result["output"]
    for pid in result["figures"]["children"]:
        assert not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid))


def test_the_report_is_written_and_the_disk_freed_before_the_next_check(run, tmp_path):
    def writes(trial):
        (trial.folder / "weights").write_bytes(bytes(1000))
        return str(trial.folder)

    def looks(_):
        first = json.loads((tmp_path / "report.json").read_text())["checks"]["writes"]
        return f"{first['outcome']} {Path(first['summary']).exists()}"

    assert run(Check("writes", writes), Check("looks", looks))["looks"]["summary"] == "ok False"


def test_a_part_ends_at_its_deadline(run):
    found = run(Check("slow", lambda _: time.sleep(60)), Check("later", lambda _: "ran"), seconds=0.5)
    assert [each["outcome"] for each in found.values()] == ["failed", "not run"]


def test_a_check_that_takes_50_gb_of_disk_fails(run):
    def fills(trial):
        with (trial.folder / "sparse").open("wb") as stream:
            stream.truncate(50 * 10**9)
        time.sleep(60)

    assert run(Check("fills", fills))["fills"]["summary"] == "it took 50 GB of disk"


def test_checks_share_the_gpu_only_if_they_allow_it_and_fit(run):
    def timed(trial):
        trial.record("start", time.monotonic())
        time.sleep(0.3)
        trial.record("end", time.monotonic())
        return ""

    def meets(trial):
        (trial.folder.parent / f"here-{os.getpid()}").touch()
        while len(list(trial.folder.parent.glob("here-*"))) < 2:
            time.sleep(0.01)
        return timed(trial)

    checks = [Check("a", meets, 20, 4), Check("b", meets, 20, 4), Check("large", timed, gigabytes=7)]
    found = run(*checks, Check("alone", timed, gigabytes=1, alone=True), jobs=8)
    a, b, large, alone = (each["figures"] for each in found.values())
    assert max(a["end"], b["end"]) < large["start"]
    assert large["end"] < alone["start"]


def standings(ours=65_000, mfu=0.52, chat=60_000, eager=35_000, compiled=49_000):
    speeds = {OURS: ours, OURS_CHAT: chat, TRAINER: eager, COMPILED_TRAINER: compiled}
    return Standings(
        {name: Timing(each, [each], 1, 1, mfu) for name, each in speeds.items() if each},
        {name: CheckFailedError("out of memory") for name, each in speeds.items() if not each},
    )


@pytest.mark.parametrize(
    ("check", "figures", "missed"),
    [
        ("llama_1b", {}, None),
        ("llama_1b", {"mfu": 0.49}, "missed 50% MFU"),
        ("llama_1b", {"chat": 58_000}, "missed chat at 90%"),
        ("llama_1b", {"chat": None}, "lmstream, chat failed"),
        ("llama_1b", {"compiled": 51_000}, "missed 1.3 times"),
        ("llama_1b", {"eager": 51_000}, "missed 1.3 times"),
        ("llama_1b", {"compiled": None}, "missed 1.3 times"),
        ("lora_8b", {"ours": 14_000}, None),
        ("lora_8b", {"ours": 13_999}, "missed 14,000 tokens a second"),
        ("experts", {"compiled": None}, None),
        ("experts", {"eager": None, "compiled": None}, "Trainer failed"),
        ("experts", {"ours": None}, "lmstream failed"),
    ],
)
def test_on_an_h100_a_speed_check_passes_only_at_its_targets(monkeypatch, tmp_path, check, figures, missed):
    monkeypatch.setattr(speed, "run_race", lambda *_: standings(**figures))
    function = next(each.function for each in speed.CHECKS if each.name == check)
    trial = Trial(replace(MACHINE, has_targets=True), tmp_path, 0)
    if missed:
        with pytest.raises(CheckFailedError, match=missed):
            function(trial)
    else:
        assert "tokens a second" in function(trial)


def test_the_check_of_packing_catches_texts_that_see_each_other(monkeypatch, tmp_path):
    trial = Trial(MACHINE, tmp_path, 0)
    assert "off the CPU's" in packed_attention(trial, TINY_LLAMA.write)
    monkeypatch.setattr(
        "lmstream.engine.tasks.next_token.positions_from", lambda begins: (begins | True).cumsum(1) - 1
    )
    with pytest.raises(CheckFailedError, match="the gradient is"):
        packed_attention(trial, TINY_LLAMA.write)


@pytest.mark.long
def test_a_check_of_each_part_passes_on_the_simulated_device(tmp_path):
    if reason := simulated_cuda.obstacle():
        pytest.skip(reason)
    names = ["chat", "packed", "memory", "experts", "decoding", "fits_24gb"]
    names += ["offload.optimizer", "long_texts"]
    command = [
        sys.executable,
        "-m",
        "tests.simulated_cuda",
        "tools.checks.gpu",
        "--small",
        "--time-factor=10",
    ]
    report = tmp_path / "report.json"
    subprocess.run([*command, f"--report={report}", "--only", *names], cwd=ROOT, check=True)
    outcomes = {name: each["outcome"] for name, each in json.loads(report.read_text())["checks"].items()}
    assert outcomes == dict.fromkeys(names, "ok")
