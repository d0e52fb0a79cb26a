"""Finds how much main memory this process may use, and makes running out of it a catchable error."""

import ctypes
import gc
import mmap
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from lmstream.base.cgroups import MEMBERSHIP, ROOT, cgroup_folders

if TYPE_CHECKING:
    from torch import Tensor

_MAPS = Path("/proc/self/maps")
_USABLE_SHARE = 0.95  # the rest is for the kernel, and for the libraries' code
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt
_MIB = 2**20


def cgroup_limit(membership: Path = MEMBERSHIP, root: Path = ROOT) -> int | None:
    """Returns the lowest memory limit of this process's cgroup and its ancestors."""
    limits = []
    for folder in cgroup_folders("memory", membership, root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((folder / name).read_text()))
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
        # Freed blocks count against `ulimit -d`, and would leave no room for the export.
        _keep_freed_blocks(up_to=2 * _MIB, in_all=4 * _MIB)
    else:
        # Getting the same memory from the system again in each step would take a twentieth of the time.
        _keep_freed_blocks(up_to=32 * _MIB, in_all=2047 * _MIB)
        resource.setrlimit(resource.RLIMIT_DATA, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
        _mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)  # the most that glibc would choose by itself


def _keep_freed_blocks(up_to: int, in_all: int) -> None:
    """Has glibc keep freed blocks of `up_to` bytes for reuse, until `in_all` are free at the heap's end."""
    _mallopt(_M_MMAP_THRESHOLD, up_to)
    _mallopt(_M_TRIM_THRESHOLD, in_all)


def _mallopt(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)


class MappedFiles:
    """The files that are mapped into this process now, whose pages count as its memory once they are read."""

    def __init__(self) -> None:
        lines = _MAPS.read_text(errors="replace").splitlines() if _MAPS.exists() else []
        spans = (
            fields[0].split("-") for fields in map(str.split, lines) if fields[4] != "0"
        )  # 4 is the inode
        self._ranges = [range(int(start, 16), int(stop, 16)) for start, stop in spans]

    def release(self, tensor: "Tensor") -> None:
        """Gives back the pages of a tensor that is no longer needed, if it lies in a file."""
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            return
        first = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (tensor.data_ptr() + tensor.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
        if size > 0 and any(first in each for each in self._ranges):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def free_unused_memory() -> None:
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Makes glibc return the memory that it was keeping for reuse."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
