"""Finds how much main memory this process may use, and makes running out of it a catchable error."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_USABLE_SHARE = 0.95  # the rest is for the kernel, and for the libraries' code
_M_MMAP_THRESHOLD, _LARGE_BLOCK = -3, 2 * 2**20  # an option of glibc's mallopt, and its value


def cgroup_limit(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """Returns the lowest memory limit of this process's cgroup and its ancestors, in cgroup v1 or v2."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top = root / "memory" if controllers else root
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        inner = Path(group.lstrip("/"))
        for path in (top / folder / name for folder in [inner, *inner.parents] for name in names):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int(path.read_text()))
    return min(limits, default=None)


def main_memory() -> int:
    total = psutil.virtual_memory().total
    return min(total, cgroup_limit() or total)


def spare_memory() -> int:
    """Returns the bytes that this process could allocate right now."""
    held = psutil.Process().memory_info()
    spare = min(psutil.virtual_memory().available, main_memory() - held.rss)
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return min(spare, limit - held.data) if psutil.LINUX and limit != resource.RLIM_INFINITY else spare


@contextmanager
def host_memory_limit() -> Iterator[None]:
    """Sets RLIMIT_DATA so that a huge allocation fails. Otherwise Linux grants it and kills the process."""
    if not psutil.LINUX:
        yield
        return
    memory, held = main_memory(), psutil.Process().memory_info()
    if memory == psutil.virtual_memory().total:
        memory += psutil.swap_memory().total
    untouched = held.data - (held.rss - held.shared)  # thread stacks and pools count against the limit too
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = int(memory * _USABLE_SHARE) + untouched
    if soft != resource.RLIM_INFINITY and soft < wanted:
        _unmap_freed_blocks()
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _unmap_freed_blocks() -> None:
    """Makes glibc unmap large freed blocks, which count against `ulimit -d` and leave no room for the export.

    This slows steps by about a tenth, so it is only for runs under such a limit.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
