"""The types of settings whose `auto` has been given a value."""

import pytest

from lmstream.base.config import dotted
from lmstream.base.config.resolved import Resolved, SizedConfig
from lmstream.base.errors import InputError

SIZES = {"train.batch_size": 4, "eval.blocks": 2}
STEP = {"train.micro_batch": 2, "train.lr": 0.5, "train.warmup_steps": 0, "train.compile": False}


def test_resolving_changes_only_what_was_picked_and_keeps_the_order():
    asked = dotted.build(dotted.PLACEHOLDERS)
    resolved = Resolved.of(SizedConfig.of(asked, SIZES), STEP)
    expected = dotted.settings_of(asked) | SIZES | STEP
    assert list(dotted.settings_of(resolved).items()) == list(expected.items())


@pytest.mark.parametrize("key", SIZES | STEP)
def test_no_auto_gets_through(key):
    with pytest.raises(InputError, match=f"{key} is auto"):
        Resolved.of(dotted.build(dotted.PLACEHOLDERS), SIZES | STEP | {key: "auto"})


def test_a_secret_survives():
    url = "https://user:hunter2@example.invalid/a.txt"
    asked = dotted.build(dotted.PLACEHOLDERS | SIZES | STEP | {"data.train": url})
    assert Resolved.of(asked).data.train.reveal() == url
