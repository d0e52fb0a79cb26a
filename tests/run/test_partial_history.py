"""`peek` finds a step of a run's history, and `fork` copies the history up to one, without reading it all."""

import json
import random

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lmstream.run.records import RecordFile
from tests.kit import STEADY, records


def test_bisection_finds_each_step_as_a_scan_does_amid_damaged_lines(tmp_path):
    chance, file, copy = random.Random(0), RecordFile(tmp_path / "metrics.jsonl"), tmp_path / "copy"
    assert file.last_logged(5) is None
    written = [
        {"kind": kind, "step": step, "batch": "x" * chance.randrange(200)}
        for step in range(0, 90, 3)
        for kind in ("train", "eval")
        if chance.random() < 0.7
    ]
    lines = [chance.choice(["", "", "\n", '{"kind": "tr\n']) + json.dumps(each) + "\n" for each in written]
    file.path.write_text("".join(lines) + '{"kind": "train", "step": 91}')
    for step in range(-1, 95):
        before = [each for each in written if each["step"] <= step]
        assert file.last_logged(step) == next(
            (each for each in before[::-1] if each["kind"] == "train"), None
        )
        file.copy_up_to(step, copy)
        assert (copy.read_text() if copy.exists() else "") == "".join(lines[: len(before)])


def test_a_fork_has_the_records_and_curves_of_a_run_that_ended_at_its_step(bench, no_export):
    def curves(run):
        board = EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload()
        return {tag: [each.step for each in board.Tensors(tag)] for tag in board.Tags()["tensors"]}

    recipe = [*STEADY, "eval.every=2", "eval.blocks=2", "sample.every=2", "checkpoint.milestones=[4]"]
    short = bench.train(*recipe, "train.steps=4", f"run={bench.folder / 'short'}")
    trunk, fork = bench.train(*recipe, "train.steps=7"), bench.folder / "fork"
    with next((trunk / "tensorboard").iterdir()).open("ab") as stream:
        stream.write(b"\x40\0\0\0\0\0\0\0half")  # as while the trunk is writing
    assert bench.cli("fork", trunk, "--to", fork, "--step", 4).code == 0
    for kind in ("train", "eval"):
        assert records(fork, kind) == [each for each in records(trunk, kind) if each["step"] <= 4]
    assert (fork / "sample.txt").read_text() == (short / "sample.txt").read_text()
    found, expected = curves(fork), curves(short)
    assert len(found.pop(settings := "_hparams_/session_start_info")) == len(expected.pop(settings)) == 1
    assert found == expected
    assert found["train/loss"] == [1, 2, 3, 4]
    status = bench.cli("status", fork, "--json").json
    assert (status["loss"], status["evaluation"]) == (records(trunk)[3]["loss"], records(fork, "eval")[-1])
