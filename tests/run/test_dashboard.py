"""TensorBoard's first screen, and the marks of a run's interventions."""

import html
import io
import json
import random
import re
import shutil
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageColor
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from lmstream.base.run_directory import RunDirectory
from lmstream.run import events, interventions, overview
from lmstream.run.dashboard import COUNT, LIST, OVERVIEW
from lmstream.run.events import Rollback, SettingsChanged, Start, to_line
from lmstream.run.interventions import Interventions, in_series
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.tensorboard import write_past_events
from tests.journals import SETTINGS, arrival
from tests.kit import STEADY, column, records
from tests.run.test_history import HOSTILE, record, tensorboard

TRAINING = "dashboard/2 training loss"


def write_journal(run, *written):
    with run.journal.open("a") as stream:
        stream.write("".join(map(to_line, written)))


def started(folder):
    run = RunDirectory.at(folder)
    write_journal(run, Start(step=0, settings=SETTINGS, hardware="a CPU"))
    return run


def rollback(step, from_step, reason=""):
    return Rollback(
        step=step, from_step=from_step, reason=reason, passed_over=(0, 1), gave_up=False, well_through=step
    )


def train(run, start, end, happenings=(), loss=1.0):
    """Logs each tenth step, and journals each happening when the run is at its step."""
    log = MetricsLog(run, start, BufferedLogWriter())
    for step in range(start + 1, end + 1):
        write_journal(run, *(each for each in happenings if each.step == step - 1))
        if step % 10 == 0:
            record(log, [step], evaluations=range(0, end + 1, 50), samples=[], loss=loss)
    return log


def steps_of(run, tag):
    board = EventAccumulator(str(run.tensorboard), size_guidance={"tensors": 0}).Reload()
    return [each.step for each in board.Tensors(tag)]


def pixels_of(picture, colour):
    return np.abs(np.array(picture.convert("RGB"), int) - ImageColor.getrgb(colour)).max(-1) < 16


def marked_steps(picture, last_step):
    """Reads the steps of the marks off a picture."""
    in_chart = np.array(picture.convert("RGB"), int)[overview._TOP // 2 : overview._BOTTOM // 2]
    is_purple = (in_chart[..., 0] - in_chart[..., 1] > 35) & (in_chart[..., 2] - in_chart[..., 1] > 35)
    columns = np.flatnonzero(is_purple.mean(0) > 0.8)
    columns = columns[np.diff(columns, prepend=-9) > 1]
    return list((2 * columns + 1 - overview._LEFT) / (overview._RIGHT - overview._LEFT) * last_step)


@pytest.mark.parametrize("fast", ["true", "false"])
def test_a_server_shows_the_first_screen_after_a_kill_and_a_rollback(tmp_path, fast):
    run = started(tmp_path)
    changes = [SettingsChanged(step=33, settings={"train.lr": 0.25}), arrival(step=125)]
    train(run, 0, 150, changes).sync()
    with tensorboard(run.tensorboard, fast) as eventually:

        def shows(tag, expected):
            route = f"scalars/scalars?tag={quote(tag)}"
            eventually(route, lambda points: [(step, value) for _, step, value in points] == expected)

        shows(COUNT, [(33, 1), (125, 2)])
        train(run, 100, 190, loss=9.0).sync()  # after a kill, it meets the change of step 125 again
        write_journal(run, rollback(100, 190, HOSTILE))
        train(run, 100, 160, loss=2.0).sync()

        shows(COUNT, [(33, 1), (100, 2), (125, 3)])
        shows(TRAINING, [(step, 1 if step <= 100 else 2) for step in range(10, 161, 10)])
        shows("dashboard/3 evaluation loss", [(50, 1), (100, 1), (150, 2)])
        listed = eventually(f"text/text?tag={LIST}", lambda got: "rolled back" in got[-1]["text"])[-1]["text"]
        pictures = eventually(f"images/images?tag={quote(OVERVIEW)}", lambda got: got[-1]["step"] == 160)
        png = eventually(f"images/individualImage?{pictures[-1]['query']}", bool)
        first_screen = eventually("timeseries/tags?", bool)
        layout = eventually("custom_scalars/layout?", bool)
    assert re.findall(r"(\d) +step (\d+): (train.lr=0.25|rolled back|the files)", listed) == [
        ("1", "33", "train.lr=0.25"),
        ("2", "100", "rolled back"),
        ("3", "125", "the files"),
    ]
    assert ("<script>" in html.unescape(listed), re.search("<(img|a|script|h1)", listed)) == (True, None)
    assert marked_steps(Image.open(io.BytesIO(png)), 160) == pytest.approx([33, 100, 125], abs=1)
    tags = sorted([*first_screen["scalars"]["runTagInfo"]["."], *first_screen["images"]["tagRunSampledInfo"]])
    assert tags[:3] == [OVERVIEW, TRAINING, "dashboard/3 evaluation loss"]
    assert {"train/loss", "train/epoch", "eval/loss"} < set(tags)
    assert "eval/loss_low" in json.dumps(layout)


def test_each_intervention_is_marked_once_wherever_the_run_is_killed(tmp_path):
    chance = random.Random(0)
    for trial in range(8):
        (tmp_path / f"{trial}").mkdir()
        run = started(tmp_path / f"{trial}")
        steps = sorted(chance.sample(range(0, 100, 5), 6))
        reached = saved = 0
        while reached < 100:
            end = min(100, saved + chance.randrange(5, 60, 5))
            log = train(run, saved, end, [arrival(step=step) for step in steps if step >= reached])
            reached = max(reached, end)
            if end == 100 or chance.random() < 0.6:
                log.sync()
                saved = end
        assert steps_of(run, COUNT) == steps


def test_an_intervention_is_drawn_with_the_next_record_unless_it_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr("lmstream.run.dashboard._SHORTEST_PAUSE", 900)
    run = started(tmp_path)
    change = SettingsChanged(step=45, settings={"train.lr": 0.25})
    train(run, 0, 60, [arrival(step=15), arrival(step=25), change])
    assert steps_of(run, OVERVIEW) == [20, 50]


@pytest.mark.parametrize("is_deleted", [False, True], ids=["from a release", "deleted"])
def test_event_files_without_the_dashboard_get_it_with_its_history_once(tmp_path, is_deleted):
    run = started(tmp_path)
    train(run, 0, 100, [arrival(step=15)])
    shutil.rmtree(run.tensorboard)
    if not is_deleted:
        write_past_events(run.tensorboard, records(tmp_path), like=run.tensorboard)
    train(run, 80, 120)
    train(run, 120, 130).sync()
    assert steps_of(run, "dashboard/3 evaluation loss") == [50, 100]
    assert (steps_of(run, COUNT), steps_of(run, OVERVIEW)[-1]) == ([15], 130)
    assert steps_of(run, TRAINING) == list(range(10, 131, 10))


def test_the_list_shows_no_path_or_secret_and_joins_what_repeats(tmp_path):
    run = started(tmp_path)
    private = {"checkpoint.remote": "s3://me:hunter2@bucket/x", "data.exclude": ["diary"], "train.lr": 0.1}
    write_journal(
        run,
        SettingsChanged(step=1, settings={}, automatic=[], hardware="a CPU"),
        SettingsChanged(step=2, settings={}, hardware="a GPU"),
        SettingsChanged(step=3, settings=private),
        *(arrival(step=step) for step in (4, 5, 6)),
        events.OutOfMemory(step=7, settings={"train.micro_batch": 1}),
    )
    with run.journal.open("a") as stream:
        stream.write('{"kind": "files", "step": 8, "ti')
    found = Interventions(run.journal)
    found.update()
    assert [(each.number, str(each)) for each in in_series(found.all)] == [
        (1, "step 2: moved to a GPU"),
        (2, "step 3: checkpoint.remote changed, data.exclude changed, train.lr=0.1"),
        (3, "steps 4 to 6: the files changed, 3 times"),
        (6, "step 7: out of memory: train.micro_batch=1"),
    ]


def test_a_new_kind_of_event_is_marked_by_its_name(tmp_path, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Pruned(events._Event):
        kind: str = "pruned"
        layers: int
        reason: str

    monkeypatch.setattr(interventions, "parse_line", lambda line, _: Pruned(**json.loads(line)))
    run = RunDirectory.at(tmp_path)
    write_journal(run, Pruned(step=4, layers=2, reason="too large"))
    found = Interventions(run.journal)
    found.update()
    assert found.all == [(4, "pruned: layers 2 (too large)")]


def test_the_picture_has_the_figures_and_an_interval_as_wide_as_it_is():
    def drawn(margin):
        view = overview.Overview()
        pace = {"progress": 0.25, "eta_seconds": 9e5, "tokens_per_second": 4321.0, "memory_bytes": 6e10}
        for step in range(1, 2001):
            view.add({"kind": "train", "step": step, "loss": 9, "loss_mean": 3 - step / 1000, **pace})
        for step in (0, 2000):
            view.add(
                {"kind": "eval", "step": step, "loss": 2, "loss_low": 2 - margin, "loss_high": 2 + margin}
            )
        return view, pixels_of(view.draw(2000, []), overview._INTERVAL).sum()

    (view, narrow), (_, wide) = drawn(0.4), drawn(0.8)
    assert wide / narrow == pytest.approx(2, rel=0.1)
    assert [figure for figure, _ in view.headline()] == ["25.0%", "10d 10h", "4,321", "60.0 GB"]
    assert view.legend() == ("training loss 1.000", "evaluation 2.000 (95%: 1.600 to 2.400)")


@pytest.mark.parametrize("losses", [[], [None], [0.0], [2.0] * 30, [3e38] + [1e-9] * 99, [1.0, 1e300]])
def test_any_losses_can_be_drawn(losses):
    view = overview.Overview()
    for step, loss in enumerate(losses):
        for kind in ("train", "eval"):
            view.add({"kind": kind, "step": step, "loss": loss})
    picture = view.draw(len(losses), [interventions.Series(1, [0], HOSTILE * 99 + "я\udc80")])
    assert marked_steps(picture, 1) == pytest.approx([0], abs=0.01)


def test_a_real_run_and_its_fork_have_every_card(bench, no_export):
    trunk = bench.train(*STEADY, "train.steps=4", "eval.blocks=2", "checkpoint.milestones=[2]")
    assert column(trunk, "progress") == [0.25, 0.5, 0.75, 1]
    assert (column(trunk, "eta_seconds")[-1], min(column(trunk, "memory_bytes")) > 1e7) == (0, True)
    fork = RunDirectory.at(bench.folder / "fork")
    assert bench.cli("fork", trunk, "--to", fork.path, "--step", 2, "train.lr=1e-4").code == 0
    assert steps_of(fork, OVERVIEW) == [2]
    assert bench.cli("resume", fork.path).code == 0
    assert steps_of(fork, "source_losses/corpus") == [1, 2, 3, 4]
    for tag in ("4 percent done", "5 hours left", "6 tokens per second", "7 memory in GB"):
        assert steps_of(fork, f"dashboard/{tag}") == [1, 2, 3, 4]
    assert (steps_of(fork, COUNT), steps_of(fork, OVERVIEW)[-1]) == ([2, 2], 4)
