"""Copies GPU tensors to main memory on a separate CUDA stream, so that training continues meanwhile."""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64


class PinnedCopier:
    """Copies tensors into one pinned buffer, which it reuses because pinning takes longer than a copy.

    It pins the buffer itself, because torch's allocator would round each tensor up to a power of two.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._unpin: Callable[[], object] = lambda: None

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def wait_for_current_stream(self) -> None:
        """Makes the next copy wait only for the GPU work queued so far. Call it in the training thread."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns copies that are valid until the next call. Any thread may call it."""
        starts = [0, *accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors)]
        # A new thread begins on GPU 0, and leaving the stream there would open a context on it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if starts[-1] > self.nbytes:
                self._grow(starts[-1])
            copies = [
                self._buffer[start : start + each.nbytes].view(each.dtype).view(each.shape)
                for start, each in zip(starts, tensors, strict=False)
            ]
            for copy, each in zip(copies, tensors, strict=True):
                copy.copy_(each.detach(), non_blocking=True)
            self._stream.synchronize()
        return copies

    def _grow(self, size: int) -> None:
        self._unpin()
        self._buffer = torch.empty(0, dtype=torch.uint8)
        buffer = torch.zeros(size, dtype=torch.uint8)  # pages that exist already are quick to pin
        # If the system refuses to pin this much, the copy still works, only more slowly.
        if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)):
            self._unpin = unpin = weakref.finalize(self, _unregister, buffer, self._device)
            unpin.atexit = False
        self._buffer = buffer


def _unregister(buffer: Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):  # the garbage collector may call this in any thread
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
