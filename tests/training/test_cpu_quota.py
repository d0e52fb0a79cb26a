"""A container's CPU quota limits the threads."""

import os

import pytest
import torch

from lmstream.base.cgroups import usable_cores
from lmstream.engine.device import device

V1 = "3:cpuset:/other\n2:cpu,cpuacct:/jobs/one\n"
V2 = "0::/jobs/one\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (V2, {"jobs/one/cpu.max": "max 100000\n"}, 64),
        (V2, {"jobs/one/cpu.max": "800000 100000\n", "jobs/cpu.max": "250000 100000\n"}, 3),
        (V2, {"cpu.max": "5000 100000\n"}, 1),
        (V2, {"cpu.max": "9900000 100000\n"}, 64),
        (V1, {"cpu/jobs/cpu.cfs_quota_us": "-1\n", "cpu/jobs/cpu.cfs_period_us": "100000\n"}, 64),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
        (V1, {"cpu/other/cpu.cfs_quota_us": "1\n", "cpu/other/cpu.cfs_period_us": "1\n"}, 64),
    ],
)
def test_the_lowest_quota_on_the_way_up_counts(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path / "membership", tmp_path) == cores


@pytest.mark.parametrize(("asked", "cores", "changes"), [("", 3, [3]), ("", 64, []), ("32", 3, [])])
def test_torch_gets_no_more_threads_than_the_quota_unless_asked(monkeypatch, asked, cores, changes):
    made = []
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr(device, "usable_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", made.append)
    device.Device.choose("cpu", "fp32").set_up(deterministic=False, tf32=False)
    assert made == changes
