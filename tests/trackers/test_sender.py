"""What a tracker is sent. tests/trackers/test_services.py tries the real ones."""

import json
import sys
from contextlib import nullcontext

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from lmstream.base.config.registry import TRACKERS
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.records import RecordFile
from lmstream.run.trackers.sender import Sender
from lmstream.run.trackers.tracker import Tracker
from lmstream.run.trackers.wandb import WandbTracker
from tests.kit import NOTIFY, STEADY


@pytest.fixture
def service(monkeypatch):
    class Service(Tracker):
        """It can lose its answer after it has stored the rows, as a server behind a bad network does."""

        rows, loses_answer = [], False
        check = close = lambda *_: None

        def open(self):
            return self.rows[-1].step if self.rows else -1

        def log(self, rows):
            self.rows.extend(rows)
            if self.loses_answer:
                raise ConnectionError

    monkeypatch.setattr(sys.modules["tests.kit"], "Service", Service, raising=False)
    monkeypatch.setitem(TRACKERS, "service", "tests.kit:Service")
    return Service


def test_each_step_arrives_once_and_whole_across_outages_restarts_and_rollbacks(bench, service):
    run = RunDirectory.at(bench.train(*STEADY, "train.steps=3", "eval.every=3", NOTIFY))

    def append(*steps):
        with run.metrics.open("a") as stream:
            stream.writelines(
                json.dumps({"kind": "train", "step": n, "loss": 1.0, "time": 0}) + "\n" for n in steps
            )

    sender = Sender(run, "service")
    sender.send(everything=False)
    assert [row.step for row in service.rows] == [0, 1, 2]
    append(4, 5)
    service.loses_answer = True
    with pytest.raises(ConnectionError):
        sender.send(everything=False)
    service.loses_answer = False
    sender.send(everything=False)
    RecordFile(run.metrics).cut_after(2)
    append(*range(3, 1200))
    sender.send(everything=False)
    Sender(run, "service").send(everything=True)
    assert [row.step for row in service.rows] == list(range(1200))
    assert {"train/loss", "eval/loss"} <= service.rows[3].figures.keys()

    events = EventAccumulator(str(run.tensorboard)).Reload()
    shown = parse_session_start_info_plugin_data(
        events.SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
    ).hparams
    assert (shown["train.lr"].number_value, shown["train.schedule"].string_value) == (1e-3, "constant")
    assert not {"notify.command", "data.train", "run"} & set(shown)


def test_a_missing_library_is_reported_before_training(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for command in ("train", "check"):
        bench.cli(command, *bench.settings("log.to=[tensorboard,wandb]")).refused(
            "pip install 'lmstream[wandb]'"
        )
    assert not bench.run.exists()
    bench.cli("train", *bench.settings("log.to=comet")).refused("log.to", "mlflow")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    bench.cli("eval", bench.model, "--tasks", "lambada").refused("pip install 'lmstream[harness]'")
    assert not (bench.train("train.steps=1", "log.to=[]") / "tensorboard").exists()


@pytest.mark.parametrize(
    ("version", "mode", "is_refused"),
    [("0.28.2", "offline", True), ("0.28.2", "online", False), ("0.31.0", "offline", False)],
)
def test_a_wandb_that_cannot_resume_offline_is_refused(tmp_path, monkeypatch, version, mode, is_refused):
    (tmp_path / "wandb.py").touch()
    (tmp_path / f"wandb-{version}.dist-info").mkdir()
    (tmp_path / f"wandb-{version}.dist-info/METADATA").write_text(f"Name: wandb\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WANDB_MODE", mode)
    with pytest.raises(InputError, match="upgrade wandb") if is_refused else nullcontext():
        WandbTracker.check()
