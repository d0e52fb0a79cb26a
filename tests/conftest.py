# ruff: noqa: E402
import gc
import os
import sys
from contextlib import suppress

# Before torch loads: the suite runs two tests at a time, and downloads nothing.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
# Each test has a cache folder of its own, in which the rules for keys would be compiled again.
os.environ.setdefault("KF_RULE_CACHE_DIR", os.path.expanduser("~/.cache/kingfisher/rule-cache"))

# gloo's threads spin when they preempt each other, as they do where processes outnumber the cores.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.disable()  # until the tests are collected: imports make millions of objects, and no garbage

import hypothesis

for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[name]  # the tests' servers are on this machine

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def pytest_sessionstart(session):
    # The process that only hands out tests would keep both workers waiting while it imported torch.
    plugins = session.config.pluginmanager
    if not plugins.has_plugin("dsession"):
        plugins.import_plugin("tests.fixtures")


def pytest_itemcollected(item):
    if "bench" in item.fixturenames:
        item.add_marker("end_to_end")


def pytest_collection_modifyitems(items):
    """The first worker gets the first half of the tests, so only it has to start a server for the GPU."""
    items.sort(key=lambda item: "gpu_server" not in item.fixturenames)


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
