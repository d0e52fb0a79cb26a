"""Pinned main memory, to and from which a GPU copies while training continues."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 64


class PinnedBuffer:
    """Main memory that is pinned while this object lives.

    It pins the memory itself, because torch's allocator would round each tensor up to a power of two.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes = nbytes
        self.was_refused = False  # then copies still work, but the host waits for each
        self.bytes = torch.zeros(nbytes, dtype=torch.uint8)  # pages that exist already are quick to pin
        if not nbytes:
            return
        if int(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), nbytes, 0)):
            self.was_refused = True
            with suppress(RuntimeError):  # CUDA reports the refusal once more, at this thread's next kernel
                torch.ones(1, device=device)
        else:
            weakref.finalize(self, _unregister, self.bytes, device).atexit = False

    def views_like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Views with the shapes and dtypes of `tensors`, which together take `packed_bytes`."""
        return [
            self.bytes[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(_starts(tensors), tensors, strict=False)
        ]


def packed_bytes(tensors: Sequence[Tensor]) -> int:
    return _starts(tensors)[-1]


class PinnedCopier:
    """Copies GPU tensors on a stream of its own, into one buffer, as pinning takes longer than a copy."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._buffer = PinnedBuffer(0, device)

    @property
    def nbytes(self) -> int:
        return self._buffer.nbytes

    def wait_for_current_stream(self) -> None:
        """Makes the next copy wait only for the GPU work queued so far. Call it in the training thread."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))

    def copy(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns copies that are valid until the next call. Any thread may call it."""
        # A new thread begins on GPU 0, and leaving the stream there would open a context on it.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            if (size := packed_bytes(tensors)) > self.nbytes:
                self._buffer = PinnedBuffer(0, self._device)  # frees the old one first
                self._buffer = PinnedBuffer(size, self._device)
            copies = self._buffer.views_like(tensors)
            for copy, each in zip(copies, tensors, strict=True):
                copy.copy_(each.detach(), non_blocking=True)
            self._stream.synchronize()
        return copies


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in tensors)]


def _unregister(buffer: Tensor, device: torch.device) -> None:
    # The garbage collector may call this in any thread, and after CUDA has failed.
    with suppress(RuntimeError), torch.cuda.device(device):
        torch.cuda.synchronize()  # a copy may still be under way
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())
