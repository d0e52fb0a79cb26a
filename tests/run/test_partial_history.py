"""`peek` finds a step of a run's history, and `fork` copies the history up to one, without reading it all."""

import json
import random
import shutil

from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG as LAYOUT

from lmstream.run import dashboard, tensorboard
from lmstream.run.records import RecordFile
from tests.kit import STEADY, records

KINDS = ("train", "eval")
SETTINGS = "_hparams_/session_start_info"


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


def curves(run, point=lambda each: each.step):
    board = EventAccumulator(str(run / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    # Pictures are drawn by the clock, and the fork itself is an intervention.
    tags = set(board.Tags()["tensors"]) - {dashboard.OVERVIEW, dashboard.COUNT, dashboard.LIST, LAYOUT}
    return {tag: list(map(point, board.Tensors(tag))) for tag in tags}


def test_a_fork_copies_the_events_that_its_records_have_and_no_others(tmp_path, monkeypatch):
    def history(steps, time):
        return [{"kind": kind, "step": step, "loss": time, "time": time} for step in steps for kind in KINDS]

    kept = history([1, 2], 1.0) + history([3, 4], 2.0)
    rolled_back = [*kept[:4], *history([3, 4, 5], 1.0), *kept[4:], *history([5], 2.0)]
    for name, written in [("trunk", rolled_back), ("straight", kept)]:
        (tmp_path / name).mkdir()
        tensorboard.write_past_events(tmp_path / name / "tensorboard", written, like=tmp_path / "none")
    monkeypatch.setattr(tensorboard, "_event_of", None)
    tensorboard.write_past_events(tmp_path / "tensorboard", kept, like=tmp_path / "trunk/tensorboard")
    assert curves(tmp_path) == {"train/loss": [1, 2, 3, 4], "eval/loss": [1, 2, 3, 4]}
    assert curves(tmp_path, repr) == curves(tmp_path / "straight", repr)


def test_a_fork_has_the_records_and_curves_of_a_run_that_ended_at_its_step(bench, no_export):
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
    assert len(found.pop(SETTINGS)) == len(expected.pop(SETTINGS)) == 1
    assert found == expected
    assert found["train/loss"] == found["dashboard/2 training loss"] == [1, 2, 3, 4]
    status = bench.cli("status", fork, "--json").json
    assert (status["loss"], status["evaluation"]) == (records(trunk)[3]["loss"], records(fork, "eval")[-1])

    whole = curves(fork, repr)
    del whole[SETTINGS]
    [events] = (trunk / "tensorboard").iterdir()
    stored = events.read_bytes()
    cut = stored.index(b"train/loss") + 1
    for number, damage in enumerate(
        [
            lambda: events.write_bytes(stored[:cut]),  # a mirror that is behind
            lambda: events.write_bytes(stored[:cut].ljust(len(stored), b"\0")),  # a power cut
            lambda: shutil.rmtree(events.parent),
        ]
    ):
        damage()
        fork = bench.folder / f"{number}"
        assert bench.cli("fork", trunk, "--to", fork, "--step", 4).code == 0
        found = curves(fork, repr)
        del found[SETTINGS]
        assert found == whole
