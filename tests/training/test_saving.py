"""Saves in the background."""

import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

from lmstream.engine.model import saving
from lmstream.run.checkpoint_store import MANIFEST
from lmstream.training.checkpoint import contents
from tests.kit import STEADY, checkpoint_steps, last_step, same_weights, stored_status


@pytest.fixture
def writers(bench, monkeypatch):
    """The threads that wrote weights. One in the background waits until training has gone past it."""
    threads, save_file = [], contents.save_file

    def late(tensors, path, **options):
        if path.name == "model.safetensors":
            threads.append(threading.current_thread().name.split("_")[0])
            while threads[-1] == "saving" and last_step(bench.run) < 4:
                threading.Event().wait(0.01)
        save_file(tensors, path, **options)

    def slow(*arguments):
        threading.Event().wait(0.3)  # long enough for a step that did not wait for its copy to spoil it
        return copied(*arguments)

    copied = contents.CheckpointContents.copied
    monkeypatch.setattr(contents.CheckpointContents, "copied", slow)
    monkeypatch.setattr(contents, "save_file", late)
    return threads


RECIPE = ["train.steps=5", "checkpoint.milestones=[2]", "eval.every=2", "checkpoint.keep=1"]


def test_a_save_holds_its_own_step_though_training_has_gone_on(bench, writers):
    run = bench.train(*RECIPE)
    blocking = bench.train(*RECIPE, "checkpoint.background=false", "run=runs/blocking")
    assert writers[0] == "saving"
    assert "saving" not in writers[-2:]
    manifests = [(each / "checkpoints/step-00000002" / MANIFEST).read_text() for each in (run, blocking)]
    assert manifests[0] == manifests[1]
    assert stored_status(run)["checkpoint"].endswith("step-00000005")


def test_when_memory_is_short_the_save_blocks(bench, writers, monkeypatch):
    monkeypatch.setattr("lmstream.training.checkpoint.writer.spare_memory", lambda: 10**6)
    assert checkpoint_steps(bench.train(*RECIPE)) == [2, 5]
    assert "saving" not in writers


def test_a_large_model_goes_into_bounded_files_that_load_and_resume(bench, monkeypatch):
    whole = bench.train(*STEADY, "train.steps=4", "run=runs/whole")
    monkeypatch.setattr(saving, "FILE_BYTES", 60_000)
    bench.train(*STEADY, "train.steps=2")
    run = bench.train(*STEADY, "train.steps=4")
    assert same_weights(run / "model", whole / "model")
    checkpoint = run / "checkpoints/step-00000004"
    sizes = [
        sum(each.nbytes for each in load_file(path).values()) for path in checkpoint.glob("*.safetensors")
    ]
    assert (len(sizes) > 8, max(sizes) <= 60_000) == (True, True)
    parts, exported = map(transformers.AutoModelForCausalLM.from_pretrained, (checkpoint, run / "model"))
    torch.testing.assert_close(parts.state_dict(), exported.state_dict(), atol=0, rtol=0)
