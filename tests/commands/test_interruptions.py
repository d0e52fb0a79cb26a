"""Real processes and real signals."""

import json
import os
import random
import signal
import subprocess

import pytest

import lmstream
from tests.kit import (
    ENDLESS,
    STEADY,
    checkpoint_steps,
    column,
    last_step,
    records,
    same_weights,
    stored_status,
)
from tools import tiny


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.long), "fp16"])
def test_six_kills_over_three_epochs_change_nothing(bench, precision):
    bench.write("corpus/a.txt", tiny.prose(1250))
    recipe = ["train.epochs=3", f"train.precision={precision}", "train.micro_batch=3", "eval.every=20"]
    recipe.append("data.block_size=8")  # many steps, but short ones: a CPU is slow in fp16
    whole, run = bench.train(*recipe, "run=runs/whole"), bench.run
    chance, steps = random.Random(precision), last_step(whole)
    for kill in range(1, 7):
        target = steps * kill // 8 + chance.randrange(4)
        process = bench.fork(
            *(["resume"] if kill % 2 == 0 else ["train", *bench.settings(*recipe, "checkpoint.every=7")])
        )
        bench.wait_for(lambda: last_step(run) >= target, process)  # noqa: B023
        if kill % 3 == 0:
            bench.wait_for(lambda: any((run / "checkpoints").glob(".step-*")), process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert lmstream.status(run)["state"] == "dead"
        assert lmstream.status(run)["restarts"] == kill - 1
    assert bench.fork("resume", run, cwd="/").wait() == 0, bench.output()

    assert same_weights(run / "model", whole / "model")
    assert column(run, "step") == list(range(1, steps + 1))
    for name in ("batch", "loss", "lr", "epoch", "tokens", "loss_scale"):
        assert column(run, name) == column(whole, name)
    assert column(run, "loss", "eval") == column(whole, "loss", "eval")
    assert (run / "sample.txt").read_text() == (whole / "sample.txt").read_text()
    states = [
        json.loads((each / f"checkpoints/step-{steps:08d}/state.json").read_text()) for each in (run, whole)
    ]
    assert states[0] == states[1]
    assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_the_last_whole_step_and_exits_zero(bench, number):
    recipe = STEADY
    process = bench.fork("train", *bench.settings(*recipe, ENDLESS, "log.every=7"))
    bench.wait_for(lambda: last_step(bench.run) >= 7, process)
    process.send_signal(number)
    assert process.wait() == 0, bench.output()
    status = stored_status(bench.run)
    assert (status["state"], [status["step"]]) == ("stopped", checkpoint_steps(bench.run))
    assert (status["step"], status["loss"]) == (
        records(bench.run)[-1]["step"],
        records(bench.run)[-1]["loss"],
    )
    assert not {"\r", "\x1b"} & set(bench.output())

    length = f"train.steps={status['step'] + 3}"
    lmstream.resume(bench.run, [length])
    assert same_weights(bench.run / "model", bench.train(*recipe, length, "run=runs/whole") / "model")


def test_a_stop_does_not_wait_for_a_long_step(bench, quick_polls):
    bench.write("corpus/a.txt", tiny.prose(150_000))
    bench.train("train.steps=2", "data.block_size=4")
    process = bench.fork("resume", "train.steps=3", "train.batch_size=50000", "train.micro_batch=1")
    seen = set()

    def moving():
        status = stored_status(bench.run)
        seen.update([status["activity_progress"]] if status["activity"] == "step 3" else [])
        return len(seen) > 1

    bench.wait_for(moving, process)
    process.terminate()
    assert process.wait() == 0
    assert (stored_status(bench.run)["step"], checkpoint_steps(bench.run)) == (2, [2])


def test_a_run_that_is_stopped_or_killed_while_starting_resumes(bench):
    for number, code in [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)]:
        process = bench.spawn("train", *bench.settings("train.steps=3"))
        bench.wait_for(lambda: stored_status(bench.run).get("pid") == process.pid, process)  # noqa: B023
        process.send_signal(number)
        assert process.wait() == code, bench.output()
    assert lmstream.resume()["step"] == 3


def test_a_second_copy_exits_four_and_the_lock_dies_with_its_holder(bench):
    process = bench.fork("train", *bench.settings(ENDLESS))
    bench.wait_for(lambda: last_step(bench.run) >= 1, process)
    config = (bench.run / "config.yaml").read_text()
    for arguments in (["resume", "train.lr=1"], ["train", *bench.settings("train.lr=1")]):
        second = bench.cli(*arguments)
        assert (second.code, f"process {process.pid} " in second.err) == (4, True)
    assert (bench.run / "config.yaml").read_text() == config
    assert lmstream.status()["state"] in ("training", "evaluating", "saving")
    process.kill()
    process.wait()
    assert lmstream.resume(None, ["train.steps=2"])["state"] == "finished"


def test_ctrl_c_on_a_pipeline_still_saves_though_the_reader_is_gone(bench):
    process = bench.spawn("train", *bench.settings(ENDLESS), stdout=subprocess.PIPE)
    bench.wait_for(lambda: last_step(bench.run) >= 2, process)
    process.stdout.close()
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() == 0, bench.output()
    assert checkpoint_steps(bench.run) == [stored_status(bench.run)["step"]]
