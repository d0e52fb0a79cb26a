"""Copies a GPU's tensors to main memory on a stream of their own, so that training goes on beside it."""

import weakref
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64


class PinnedCopier:
    """Keeps its page-locked buffer from one copy to the next, as locking it takes longer than a copy.

    It locks the buffer itself: torch's allocator would round each tensor up to a power of two.
    """

    def __init__(self, where: torch.device) -> None:
        self._where, self._stream = where, torch.cuda.Stream(where)
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._unlock: Callable[[], object] = lambda: None

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def follow_training(self) -> None:
        """From the training thread: the next copy waits for the work that is queued now, and for no more."""
        self._stream.wait_stream(torch.cuda.current_stream(self._where))

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """From any thread. The copies are good until the next call."""
        starts = [0, *accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors)]
        with torch.cuda.stream(self._stream):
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
        self._unlock()
        self._buffer = torch.empty(0, dtype=torch.uint8)
        buffer = torch.zeros(size, dtype=torch.uint8)  # pages that exist already are quick to lock
        # Where the system will not lock so much, the copy works all the same, only more slowly.
        if not int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), size, 0)):
            self._unlock = unlock = weakref.finalize(self, _unregister, buffer)
            unlock.atexit = False
        self._buffer = buffer


def _unregister(buffer: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
