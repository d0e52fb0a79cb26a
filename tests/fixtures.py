"""The fixtures that any test may take. conftest.py loads them in each process that runs tests."""

import gc

import pytest

from lmstream.engine.model.spec import load_model_spec
from tests.kit import NO_EXPORT, Bench, Patches
from tests.shortcuts import take_shortcuts
from tools import tiny, tiny_tasks

take_shortcuts()


@pytest.fixture(autouse=True)
def _short_collections():
    """Each run ends with a full collection, which would spend half the run's time on torch's own objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_tasks.write_bert(tmp_path_factory.mktemp("models") / "bert")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny_tasks.write_chat_model(tmp_path_factory.mktemp("models") / "chat")


@pytest.fixture
def task_settings(bench, bert, chat_model):
    """Overrides that make the bench's run one of the given task, on generated records."""

    def settings(task, records=None):
        made = {"classify": tiny_tasks.reviews, "qa": tiny_tasks.questions, "chat": tiny_tasks.conversations}
        path = bench.write(f"{task}.jsonl", tiny_tasks.as_lines(records or made[task](120)))
        model, size = (chat_model, 128) if task == "chat" else (bert, 32)
        return [f"task={task}", f"model.name={model}", f"data.train={path}", f"data.block_size={size}"]

    return settings


@pytest.fixture(scope="session")
def spec(model):
    return load_model_spec(str(model))


@pytest.fixture
def patches(monkeypatch):
    return Patches(monkeypatch)


@pytest.fixture
def no_export(patches):
    patches.set(*NO_EXPORT)


@pytest.fixture
def quick_polls(patches):
    """A live run notices requests and new files within a tenth of a second."""
    patches.set("lmstream.run.heartbeat._BEAT_SECONDS", 0.1)
    patches.set("lmstream.training.loop.follower._LOOK_SECONDS", 0.1)
    patches.set("lmstream.training.launch.launch._LOOK_SECONDS", 0.1)


@pytest.fixture
def bench(tmp_path, model, patches, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bench = Bench(tmp_path, model, patches, monkeypatch, capsys)
    yield bench
    for process in bench.processes:
        process.kill()
        process.wait()
