"""`train.batch_size=auto`."""

from contextlib import closing
from dataclasses import replace

import pytest

import lmstream
from lmstream.base.config import dotted
from lmstream.engine.device.device import Device
from lmstream.engine.sizing import device_settings
from tests.kit import column, journal


@pytest.mark.parametrize(("given", "processes", "blocks"), [("auto", 3, 8), ("auto", 16, 16), (8, 16, 8)])
def test_the_default_batch_has_a_block_for_each_process(given, processes, blocks):
    config = dotted.build(dotted.PLACEHOLDERS | {"train.batch_size": given})
    device = replace(Device.choose("cpu", "fp32"), processes=processes)
    assert device_settings(config, device)["train.batch_size"] == blocks


def test_the_last_of_sixteen_ranks_gets_a_block(bench):
    config = lmstream.load_config(None, bench.settings())
    with closing(lmstream.DataLoader(config, rank=15, world_size=16)) as loader:
        assert len(next(iter(loader))["input_ids"]) == 1


def test_a_run_stores_the_size_that_it_picked(bench):
    run = bench.train("train.steps=1", "eval.blocks=0", "sample.every=off")
    assert journal(run)[0]["settings"]["train.batch_size"] == 8
    assert column(run, "tokens") == [8 * 32]
