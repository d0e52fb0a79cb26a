"""A run whose disk cannot hold one checkpoint."""

import shutil

from tests.kit import checkpoint_steps, records


def test_a_run_that_could_not_be_saved_is_refused_before_its_first_step(bench, monkeypatch):
    command = ["train", *bench.settings("train.steps=1", "eval.blocks=0", "sample.every=off")]
    weights = (bench.model / "model.safetensors").stat().st_size  # Adam's state is twice as much again
    nearly_full = shutil.disk_usage(bench.folder)._replace(free=2 * weights)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        bench.cli(*command).refused("a checkpoint needs", "make room")
    assert records(bench.run) == []
    assert bench.cli(*command).code == 0
    assert checkpoint_steps(bench.run) == [1]
