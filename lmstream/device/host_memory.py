"""How much main memory this process may use, and making its end an error that can be caught."""

import ctypes
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_GUARDED_SHARE = 0.95  # the rest is for the kernel, and for the libraries' code
_M_MMAP_THRESHOLD, _LARGE_BLOCK = -3, 2 * 2**20  # an option of glibc's mallopt, and its value


def cgroup_limit(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int | None:
    """The lowest memory limit of this process's control group and those above it, version 1 or 2."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        top, names = (
            (root / "memory", ["memory.limit_in_bytes"])
            if controllers
            else (root, ["memory.max", "memory.high"])
        )
        inner = Path(group.lstrip("/"))
        for path in (top / folder / name for folder in [inner, *inner.parents] for name in names):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int(path.read_text()))
    return min(limits, default=None)


def main_memory() -> int:
    total = psutil.virtual_memory().total
    return min(total, cgroup_limit() or total)


def spare_memory() -> int:
    """What this process could take right now."""
    held = psutil.Process().memory_info()
    spare = min(psutil.virtual_memory().available, main_memory() - held.rss)
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return min(spare, limit - held.data) if psutil.LINUX and limit != resource.RLIM_INFINITY else spare


@contextmanager
def host_memory_limit() -> Iterator[None]:
    """Linux grants any allocation, and kills whoever touches too much. A data limit makes it fail."""
    if not psutil.LINUX:
        yield
        return
    memory, held = main_memory(), psutil.Process().memory_info()
    if memory == psutil.virtual_memory().total:
        memory += psutil.swap_memory().total
    untouched = held.data - (held.rss - held.shared)  # thread stacks and pools count against the limit too
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    wanted = int(memory * _GUARDED_SHARE) + untouched
    if soft != resource.RLIM_INFINITY and soft < wanted:
        _unmap_freed_blocks()
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _unmap_freed_blocks() -> None:
    """What glibc keeps for reuse counts against `ulimit -d`, and would leave no room for the export.

    Steps are about a tenth slower for it, so it is only for runs under such a limit.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
