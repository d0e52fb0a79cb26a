import os
import sys

# Before torch loads: the suite runs two tests at a time, and downloads nothing.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"

import hypothesis
import pytest

from lmstream.model.blueprint import load_blueprint
from tests.kit import Bench
from tools import tiny

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def blueprint(model):
    return load_blueprint(str(model))


@pytest.fixture
def bench(tmp_path, model, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bench = Bench(tmp_path, model, monkeypatch, capsys)
    yield bench
    for process in bench.processes:
        process.kill()
        process.wait()
