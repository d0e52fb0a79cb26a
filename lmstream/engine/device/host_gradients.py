"""Sums a step's gradients in main memory, while the backward pass goes on."""

from collections import deque
from collections.abc import Mapping
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from lmstream.engine.device.pinned import PinnedBuffer, packed_bytes

_CHUNK = 2**23  # elements; a copy of so many takes far longer than launching it
_STREAMS = 2  # so that one chunk comes in while another goes out
_IN_FLIGHT_SHARE = 1 / 32  # of all gradients, which is about a layer's


def in_flight_limit(gradient_bytes: int) -> int:
    """The most bytes of complete gradients that stay on the GPU until their copies end."""
    return int(_IN_FLIGHT_SHARE * gradient_bytes)


def chunk_bytes(largest: int, itemsize: int) -> int:
    """The GPU memory in which gradients of up to `largest` elements are added to their sums."""
    return min(largest, _STREAMS * _CHUNK) * itemsize


class _InFlight(NamedTuple):
    gradient: Tensor
    copied: list[torch.cuda.Event]


class HostGradients:
    """Takes each gradient off the GPU as soon as it is complete. The host neither computes nor waits.

    Side streams fetch the sum so far in chunks, add the gradient, measure the norm, and send the sum back.
    A gradient is freed only once the passes' stream waits for that. With `record_stream` in its place, the
    passes could run ahead of the copies until the GPU is full.
    """

    def __init__(self, device: torch.device, limit: int) -> None:
        self._device = device
        self._limit = limit
        self._streams = [torch.cuda.Stream(device) for _ in range(_STREAMS)]
        self._buffers: list[PinnedBuffer] = []
        self._sums: dict[str, Tensor] = {}
        self._norms: dict[str, list[Tensor]] = {}  # of each chunk, for the sums that this step has begun
        self._in_flight: deque[_InFlight] = deque()
        self._in_flight_bytes = 0

    @property
    def unpinned_bytes(self) -> int:
        return sum(each.nbytes for each in self._buffers if each.was_refused)

    def allocate(self, like: Mapping[str, Tensor]) -> None:
        """Makes room for those of the gradients that have none yet."""
        if new := {name: each for name, each in like.items() if name not in self._sums}:
            tensors = list(new.values())
            self._buffers.append(PinnedBuffer(packed_bytes(tensors), self._device))
            self._sums.update(zip(new, self._buffers[-1].views_like(tensors), strict=True))

    def take(self, name: str, weight: Tensor) -> None:
        """Moves `weight.grad` into the sum of that name. A gradient that has no room is dropped."""
        gradient, weight.grad = weight.grad, None
        if gradient is None or name not in self._sums or not gradient.numel():
            return
        gradient = gradient.reshape(-1)
        parts = gradient.split(_CHUNK)
        streams = self._streams[: len(parts)]
        passes = torch.cuda.current_stream(self._device)
        complete = passes.record_event()
        for stream in streams:
            stream.wait_event(complete)
        norms = []
        try:
            # A chunk always has the same stream, which keeps its micro-batches in order.
            for part, total, stream in zip(parts, self._sums[name].view(-1).split(_CHUNK), cycle(streams)):
                with torch.cuda.stream(stream):
                    norms.append(_add(part, total, is_first=name not in self._norms))
        finally:  # after running out of memory too, the earlier chunks are still being read
            self._in_flight.append(_InFlight(gradient, [each.record_event() for each in streams]))
            self._in_flight_bytes += gradient.nbytes
        self._norms[name] = norms
        self._free_beyond(self._limit)

    def wait_for_copies(self) -> None:
        """Makes the current stream wait, and not the host."""
        self._free_beyond(0)

    def sums(self) -> dict[str, Tensor]:
        """By name, for the weights that have had a gradient since `clear`."""
        return {name: self._sums[name] for name in self._norms}

    def norm(self) -> Tensor:
        """The norm of all `sums`. Call `wait_for_copies` first."""
        norm: Tensor = torch.stack([each for norms in self._norms.values() for each in norms]).norm()
        return norm

    def clear(self) -> None:
        self.wait_for_copies()
        self._norms = {}

    def _free_beyond(self, limit: int) -> None:
        while self._in_flight_bytes > limit:
            oldest = self._in_flight.popleft()
            self._in_flight_bytes -= oldest.gradient.nbytes
            for event in oldest.copied:
                torch.cuda.current_stream(self._device).wait_event(event)


def _add(part: Tensor, total: Tensor, is_first: bool) -> Tensor:
    """Adds `part` to `total` in main memory, or overwrites that. Returns the result's norm, on the GPU."""
    summed = part.to(total.dtype) if is_first else total.to(part.device, non_blocking=True).add_(part)
    total.copy_(summed, non_blocking=True)
    norm: Tensor = torch.linalg.vector_norm(summed, dtype=torch.float32)
    return norm
