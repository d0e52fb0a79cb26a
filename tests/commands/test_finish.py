"""The wsd schedule, and ending a run with `lmstream finish` or train.patience."""

import math
import time

import pytest

from lmstream.training.hooks.interventions import evaluations_without_gain
from tests.kit import NOTIFY, OPEN_ENDED, alerts, column, journal, last_step, same_weights, stored_status

QUIET = ["sample.every=off", "sample.tokens=64", "eval.blocks=4"]


def cooling(steps, peak=1e-3):
    return [peak * (1 - math.sqrt(step / steps)) for step in range(steps)]


def finishes(run):
    return [entry for entry in journal(run) if entry["kind"] == "finish"]


def test_a_finished_fork_is_the_wsd_run_that_was_planned_for_its_length(bench):
    common = [*QUIET, "train.schedule=wsd", "train.warmup_steps=2", "train.cooldown=0.25"]
    planned = bench.train(*common, "run=planned", "train.steps=16")
    assert column(planned, "lr") == pytest.approx([5e-4, *[1e-3] * 11, *cooling(4)])
    trunk = bench.train(*common, "train.steps=24", "checkpoint.milestones=[12]")
    assert bench.cli("fork", trunk, "--to", "branch", "--step", 12).code == 0
    assert bench.cli("finish", "branch").code == 0
    branch = bench.folder / "branch"
    assert column(branch, "lr") == pytest.approx(column(planned, "lr"))
    assert column(branch, "batch") == column(planned, "batch")
    assert column(branch, "loss", "eval")[-1] == pytest.approx(column(planned, "loss", "eval")[-1])
    assert stored_status(branch)["model_step"] == 16

    assert bench.cli("finish", "branch").code == 0
    assert len(finishes(branch)) == 1
    assert last_step(branch) == 16


def test_a_cosine_run_cools_down_from_its_present_rate_and_no_further_than_its_end(bench):
    trunk = bench.train(*QUIET, "train.steps=20", "train.warmup_steps=0", "checkpoint.milestones=[10,19]")
    for name, step, flags in [("half", 10, ["--steps", 4]), ("late", 19, [])]:
        assert bench.cli("fork", trunk, "--to", name, "--step", step).code == 0
        assert bench.cli("finish", name, *flags).code == 0
    assert column(bench.folder / "half", "lr")[10:] == pytest.approx(cooling(4, 5e-4))
    assert same_weights(bench.folder / "late/model", trunk / "model")


def test_a_live_endless_run_shows_no_percentage_and_ends_when_told(bench, quick_polls):
    process = bench.fork("train", *bench.settings(*QUIET, *OPEN_ENDED))
    bench.wait_for(lambda: stored_status(bench.run).get("step", 0) > 3, process)
    status = bench.cli("status", bench.run, "--json").json
    assert (status["progress"], status["eta_seconds"]) == (None, None)
    assert "progress    no fixed end" in bench.cli("status", bench.run).out
    assert not [line for line in bench.output().splitlines() if "tokens/s" in line and "%" in line]

    told = bench.cli("finish", bench.run, "--steps", 5, "--wait")
    assert (told.code, process.wait()) == (0, 0)
    [entry] = finishes(bench.run)
    assert f"after step {entry['step']:,}, the run cools down for 5 steps" in told.out
    assert column(bench.run, "lr")[entry["step"] - 1 :] == pytest.approx([1e-3, *cooling(5)])
    assert stored_status(bench.run)["progress"] == 1

    # The service's own command neither undoes that nor trains on.
    assert bench.cli("train", *bench.settings(*QUIET, *OPEN_ENDED)).code == 0
    assert last_step(bench.run) == stored_status(bench.run)["model_step"] == entry["step"] + 5

    # A greater length cancels the cool-down.
    assert bench.cli("resume", bench.run, f"train.steps={entry['step'] + 8}", "train.cooldown=1e-6").code == 0
    assert column(bench.run, "lr")[-3:] == pytest.approx([1e-3] * 3)


def test_a_deadline_becomes_steps_once(bench, quick_polls):
    process = bench.fork("train", *bench.settings(*QUIET, *OPEN_ENDED))
    bench.wait_for(lambda: last_step(bench.run) > 3, process)
    assert bench.cli("finish", bench.run, "--in", "30s").code == 0
    process.kill()
    process.wait()
    [entry] = finishes(bench.run)
    assert entry["steps"] > 5
    resumed, process = time.time(), bench.fork("finish", bench.run)
    bench.wait_for(lambda: column(bench.run, "time")[-1:] > [resumed], process)
    assert finishes(bench.run) == [entry]

    # A cancel that was only stored does not swallow the next `finish`.
    assert bench.cli("stop", bench.run).code == process.wait() == 0
    assert bench.cli("set", bench.run, "train.steps=null").code == 0
    assert bench.cli("finish", bench.run).code == 0
    assert len(finishes(bench.run)) == 2


def test_patience_starts_the_cool_down(bench):
    run = bench.train(*QUIET, *OPEN_ENDED, "train.lr=0", "eval.every=3", "train.patience=2", NOTIFY)
    [entry] = finishes(run)
    assert (entry["step"], entry["steps"], entry["reason"]) == (6, 1, "2 evaluations without a gain")
    assert [alert["event"] for alert in alerts(bench.folder)] == ["no gain", "finish"]


@pytest.mark.parametrize(
    ("losses", "expected"), [([], 0), ([3, 2, 1], 0), ([3, 2, 2, 2.5], 2), ([1, 3, 2, 2.1], 1)]
)
def test_evaluations_without_gain_count_from_the_lowest_after_the_warm_up(losses, expected):
    assert evaluations_without_gain(dict(enumerate(losses)), after=0) == expected


def test_mistakes_are_refused(bench):
    bench.cli("train", *bench.settings("train.epochs=inf")).refused("train.schedule=wsd")
    bench.cli("train", *bench.settings("data.follow=true")).refused("data.follow", "train.schedule=wsd")
    assert bench.cli("check", *bench.settings(*OPEN_ENDED), "--json").json["steps"] is None
    run = bench.train(*QUIET, "train.steps=1")
    bench.cli("finish", run, "--in", "8").refused("--in", "8h")
    bench.cli("finish", run, "--in", "8h", "--steps", 3).refused("--steps")
    assert finishes(run) == []
