"""The state of the simulated device: its card, its memory, its waits and whether it has failed."""

import mmap
import sys
import threading
import traceback
import weakref
from pathlib import Path
from typing import NamedTuple

import torch

from tests.simulated_cuda.card import A100, Card

_BLOCK = 512  # torch's allocator rounds every size up to this
_NOT_CALLERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


class Wait(NamedTuple):
    """A moment at which the host waited for the device."""

    line: str
    kind: str
    thread: str

    @classmethod
    def here(cls, kind: str, skipping: tuple[str, ...] = ()) -> "Wait":
        """Charged to the nearest caller outside torch, the simulator and the files in `skipping`."""
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
        callers = (each for each in stack if not each[0].startswith(_NOT_CALLERS + skipping))
        file, line = next(callers, ("backward", 0))
        return cls(f"{'/'.join(Path(file).parts[-3:])}:{line}", kind, threading.current_thread().name)


class OtherProgram:
    """Holds some of the device's memory. With a file, every process that opens it sees the same amount."""

    def __init__(self, file: Path | None = None) -> None:
        shared = bytearray(8)
        if file:
            with file.open("a+b") as stream:
                stream.truncate(8)
                shared = mmap.mmap(stream.fileno(), 8)
        self._held = memoryview(shared).cast("q")

    @property
    def held(self) -> int:
        return self._held[0]

    def hold(self, size: int) -> None:
        self._held[0] = size


class Device:
    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self.generator = torch.Generator()
        self.other_program = OtherProgram()
        self.failure: str | None = None  # CUDA repeats such an error until the process ends
        self.fraction = 1.0
        self.allocated = self.peak = self.peak_reserved = self._reserved = 0
        self._blocks: dict[int, tuple[weakref.ref, int]] = {}
        self.use(A100)

    def use(self, card: Card) -> None:
        self.card, self._has_kernels = card, card.has_kernels

    def check(self, launches_kernel: bool = False) -> None:
        if not self.card.driver:
            raise RuntimeError(
                "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and "
                "installed a driver from http://www.nvidia.com/Download/index.aspx"
            )
        if self.failure:
            raise cuda_error(self.failure)
        if launches_kernel and not self._has_kernels:
            raise cuda_error("no kernel image is available for execution on the device")

    def wait(self, kind: str) -> None:
        self.check()
        self.waits.append(Wait.here(kind))

    @property
    def reserved(self) -> int:
        """Freed memory stays reserved. Unlike on a GPU, the other program can take it at any time."""
        return max(self.allocated, min(self._reserved, self.card.memory - self.other_program.held))

    @property
    def free(self) -> int:
        return max(0, self.card.memory - self.other_program.held - self.reserved)

    def empty_cache(self) -> None:
        self._reserved = self.allocated

    def reset_peaks(self) -> None:
        self.peak, self.peak_reserved = self.allocated, self.reserved

    def account_for(self, storage: torch.UntypedStorage) -> None:
        """Counts the storage until it is freed. It may have been counted before, perhaps at another size."""
        key, size = id(storage), -(-storage.nbytes() // _BLOCK) * _BLOCK
        watcher, before = self._blocks.get(key, (None, 0))
        if size == before:
            return
        total, allocated = self.card.memory, self.allocated + size - before
        if allocated > total - self.other_program.held or allocated > total * self.fraction:
            self.empty_cache()  # as torch does before it gives up
            raise torch.OutOfMemoryError(self._out_of_memory(size))
        self._blocks[key] = watcher or weakref.ref(storage, lambda _: self._release(key)), size
        self.allocated += size - before
        if self.allocated > self.peak:
            self.peak = self.allocated
        if self.allocated > self._reserved:
            self._reserved = self.allocated
        if self._reserved > self.peak_reserved:
            self.peak_reserved = self._reserved

    def _release(self, key: int) -> None:
        _, size = self._blocks.pop(key)
        self.allocated -= size

    def _out_of_memory(self, size: int) -> str:
        allowed = f"{_size(int(self.card.memory * self.fraction))} allowed; " if self.fraction < 1 else ""
        return (
            f"CUDA out of memory. Tried to allocate {_size(size)}. GPU 0 has a total capacity of "
            f"{_size(self.card.memory)} of which {_size(self.free)} is free. {allowed}Of the allocated "
            f"memory {_size(self.allocated)} is allocated by PyTorch, and 0 bytes is reserved by PyTorch "
            "but unallocated."
        )


def cuda_error(cause: str) -> RuntimeError:
    return torch.AcceleratorError(
        f"CUDA error: {cause}\nCUDA kernel errors might be asynchronously reported at some other API call, "
        "so the stacktrace below might be incorrect."
    )


def _size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 2**power:
            return f"{size / 2**power:.2f} {unit}"
    return f"{size} bytes"


simulated = Device()
