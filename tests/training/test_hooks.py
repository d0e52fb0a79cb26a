"""When the loop calls a hook, beside what it logs, evaluates and saves."""

import pytest

from lmstream.base.config.registry import HOOKS
from lmstream.training.loop.hook import Hook
from tests.kit import STEADY, checkpoint_steps

CALLS = []


class Recorder(Hook):
    def note(self, name):
        CALLS.append(f"{name} {self.state.step}")

    def before_step(self):
        self.note("before")

    def after_step(self):
        self.note("after")

    def between_steps(self):
        self.note("between")

    def after_divergence_check(self):
        self.note("checked")

    def after_evaluation(self, record):
        self.note("evaluated")

    def on_record(self, record):
        self.note(f"{record['kind']}-record")


class Failing(Hook):
    def after_step(self):
        if self.state.step == 2:
            self.has_failed = True
            raise ZeroDivisionError


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setitem(HOOKS, "recorder", f"{__name__}:Recorder")
    CALLS.clear()


def test_a_hook_is_called_in_the_documented_order_and_after_each_step_once_across_a_restart(bench, recorded):
    settings = [*STEADY, "eval.every=1", "log.every=1", "sample.every=off"]
    bench.train(*settings, "train.steps=1")
    bench.train(*settings, "train.steps=2")

    def step(number):
        after = ["after", "train-record", "between", "eval-record", "evaluated", "checked"]
        return [f"before {number - 1}", *(f"{name} {number}" for name in after)]

    start = ["between 0", "eval-record 0", "evaluated 0", "checked 0"]
    expected = [*start, *step(1), "between 1", "checked 1", *step(2)]
    assert expected == CALLS


def test_a_hook_that_says_it_failed_has_the_run_saved(bench, monkeypatch):
    monkeypatch.setitem(HOOKS, "failing", f"{__name__}:Failing")
    with pytest.raises(ZeroDivisionError):
        bench.train("train.steps=4", "eval.every=off", "sample.every=off")
    assert checkpoint_steps(bench.run) == [2]
