"""The mean and the highest loss in each `train` record."""

from statistics import mean

import pytest

import lmstream
from lmstream.training.loop.loss_interval import LossInterval
from tests.kit import STEADY, column, records

pytestmark = pytest.mark.usefixtures("no_export")

QUIET = [*STEADY, "eval.blocks=0", "sample.every=off", "train.batch_size=1", "train.lr=1e-5"]


def test_a_record_sums_up_its_whole_interval_also_across_a_resume(bench):
    losses = column(bench.train(*QUIET, "train.steps=10", "run=runs/every-step"), "loss")
    run = bench.train(*QUIET, "log.every=5", "train.steps=8")
    said = bench.cli("resume", run, "train.steps=10").out
    assert column(run, "step") == [5, 8, 10]
    for record, first in zip(records(run), [0, 5, 5], strict=True):
        own = losses[first : record["step"]]
        assert record["loss_mean"] == pytest.approx(mean(own))
        assert (record["loss_max"], record["loss_max_step"]) == (max(own), losses.index(max(own)) + 1)
    assert f"mean loss {mean(losses[5:]):.4f}, highest {max(losses[5:]):.4f}" in said


def test_on_the_clock_an_interval_begins_after_the_last_record(bench):
    run = bench.train(*QUIET, "log.every=1h", "train.steps=3")
    lmstream.resume(run, ["train.steps=4"])
    first, second = records(run)
    assert first["loss_mean"] != first["loss"]
    assert (second["loss_mean"], second["loss_max_step"]) == (second["loss"], 4)


def test_a_loss_that_is_not_finite_is_left_out():
    assert LossInterval().after(1, None).mean is None
    assert LossInterval().after(1, 2.0).after(2, None).after(3, 1.0) == LossInterval(2, 3.0, 2.0, 1)
