"""For the functions that tests run in a GPU's process: ways to train there, and to step in on the way."""

import signal
from contextlib import contextmanager
from itertools import count
from unittest import mock

import lmstream
from lmstream.training.loop.state import TrainState

# Evaluations and samples take a tiny run most of its time.
ONLY_STEPS = ["eval.blocks=0", "sample.every=off", "checkpoint.every=off"]


def train(settings):
    return lmstream.train(lmstream.load_config(None, settings))


@contextmanager
def after_each_step(action):
    """`action` is given the number of steps that have been taken within this."""
    update, steps = TrainState.advance, count(1)

    def update_and_act(*arguments, **options):
        update(*arguments, **options)
        action(next(steps))

    with mock.patch.object(TrainState, "advance", update_and_act):
        yield


def stopping_after(steps):
    return after_each_step(lambda step: step == steps and signal.raise_signal(signal.SIGTERM))
