"""Damage to the cache's files, while a run is using them."""

import os

import numpy as np
import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from lmstream.data.loader import Position
from lmstream.engine.tasks.causal import CausalEncoder
from tests.kit import builder_for, column, same_weights, stream_of
from tools import tiny


def overwrite(path, content):
    with path.open("r+b") as stream:
        stream.seek(8000)
        stream.write(content)


DAMAGE = {
    "zeroed": lambda path: overwrite(path, bytes(40_000)),
    "ids beyond the vocabulary": lambda path: overwrite(path, b"\xff" * 40_000),
    "cut short": lambda path: os.truncate(path, 3000),
    "emptied": lambda path: os.truncate(path, 0),
}


def test_a_run_whose_shard_is_zeroed_has_the_weights_of_an_undisturbed_run(bench):
    bench.write("corpus/a.txt", tiny.prose(12_000))
    settings = ["train.steps=3", "eval.every=off", "sample.every=off"]
    undisturbed = bench.train(*settings, "run=undisturbed")
    [shard] = bench.folder.glob("cache/**/*.tar")
    whole = shard.read_bytes()
    with register_optimizer_step_post_hook(lambda *_: DAMAGE["zeroed"](shard)):
        run = bench.train(*settings)
    assert column(run, "batch") == column(undisturbed, "batch")
    assert same_weights(run / "model", undisturbed / "model")
    said = bench.cli("resume", run, "train.steps=4").err
    assert said.count(f"{shard} is damaged, and is built again") == 1
    assert shard.read_bytes() == whole


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_shard_that_is_damaged_in_use_changes_no_batch_and_is_built_again(spec, tmp_path, damage):
    (tmp_path / "a.txt").write_text(tiny.prose(12_000))

    def digests(after_the_first):
        with builder_for(
            tmp_path / "a.txt", CausalEncoder(spec, 32, "reject"), tmp_path / "cache"
        ) as builder:
            stream, position, found = stream_of(builder), Position(), []
            while not position.places or position.places[0].epoch < 3:
                batch = stream.batch_at(position, 50)
                position = batch.end
                found.append(batch.digest)
                if len(found) == 1:
                    after_the_first(builder.path(0))
        return found, builder.path(0).read_bytes()

    assert digests(lambda path: None) == digests(DAMAGE[damage])


@pytest.mark.parametrize("rows", [0, 3])
def test_a_shard_without_its_padding_gives_the_same_blocks(rows):
    from lmstream.data.counts import Counts
    from lmstream.data.shard import Shard, gather

    arrays = {
        "tokens": np.array([[5, 7, 7, 7], [1, 2, 3, 4], [7, 6, 7, 7]], "<u2")[:rows],
        "lengths": np.array([1, 4, 3], "<i4")[:rows],
        "learned": np.array([[0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 0, 0]], bool)[:rows],
        "spans": np.array([[0, 0], [1, 2], [-1, -1]], "<i4")[:rows],
        "notes": np.array([b"a", b"", b"longer"])[:rows],
    }
    shard = Shard(arrays, [], Counts()).unpadded()
    assert len(shard) == rows
    for found in [shard.arrays, *([gather([(shard, row) for row in range(rows)])] if rows else [])]:
        assert {name: (each.dtype, each.tolist()) for name, each in found.items()} == {
            name: (each.dtype, each.tolist()) for name, each in arrays.items()
        }
