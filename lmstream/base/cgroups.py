"""Finds this process's cgroups, in v1 or v2, and the cores that they let it use."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def cgroup_folders(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, any of which may set a limit."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / controller if controllers else root
            inner = Path(group.lstrip("/"))
            yield from (top / folder for folder in [inner, *inner.parents])


def usable_cores(membership: Path = MEMBERSHIP, root: Path = ROOT) -> int:
    """A container with a CPU quota sees all of the machine's cores, and is throttled if it uses them."""
    cores = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for folder in cgroup_folders("cpu", membership, root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # absent, or "max"
                quota, period = (int(each) for name in names for each in (folder / name).read_text().split())
                if quota > 0:  # v1 has -1 for none
                    cores.append(math.ceil(quota / period))
    return min(cores)
