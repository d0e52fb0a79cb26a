"""Keeps the inputs of checkpointed layers in main memory between the forward and the backward pass.

The copies run on a stream of their own while a layer computes, and the host waits for none of them. Device
tensors belong to the computing stream, which waits for a tensor's copy before the tensor is used or freed.
So none needs `record_stream`, which would let the memory in flight grow as far as the host runs ahead.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmstream.base import phrases
from lmstream.base.errors import DoesNotFitError
from lmstream.engine.device.host_memory import spare_memory
from lmstream.engine.device.pinned import PinnedBuffer
from lmstream.engine.model.layers import hidden_size, layers_of
from lmstream.engine.model.types import PreTrainedModel

_PAGE_BYTES = 1 << 25  # pinned memory is taken in such pages, as a pass finds that it needs more
_ALIGNMENT = 512
_SPARE_BYTES = 8 * _PAGE_BYTES  # of main memory, which pinning leaves to everything else
_OFFLOAD_LESS = "lower train.micro_batch or data.block_size"


def offloads_activations(offload: Collection[str], device_type: str) -> bool:
    """Whether train.offload moves them. Only CUDA has memory of its own."""
    return "activations" in offload and device_type == "cuda"


def is_layer_input(saved: Tensor, width: int) -> bool:
    """Whether a tensor that a checkpointed model saves is hidden states that nothing else keeps alive.

    A compiled layer saves its weights too. Autograd holds the output of frozen embeddings, which is a leaf.
    """
    is_held = isinstance(saved, nn.Parameter) or (saved.is_leaf and saved.requires_grad)
    return saved.ndim >= 3 and saved.shape[-1] == width and saved.is_contiguous() and not is_held


@dataclass
class _Offloaded:
    """One layer's input."""

    parts: list[Tensor]  # its elements, in pinned memory
    shape: torch.Size
    previous: "_Offloaded | None"  # the backward pass needs that one next


@dataclass
class _Copy:
    """A copy that may still be running, and the device tensor that it reads or writes."""

    of: _Offloaded
    tensor: Tensor
    done: Any  # a CUDA event


class ActivationOffload:
    """Moves one layer's input at a time, to pinned memory that every pass uses again."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._width = hidden_size(model)
        self._last_layer = (layers_of(model) or [model])[-1]
        self._device = device
        self._cuda = torch.get_device_module(device)
        self._stream = self._cuda.Stream()
        self._pages: list[PinnedBuffer] = []
        self._used = 0  # bytes of the pages, in this pass
        self._newest: _Offloaded | None = None
        self._running: _Copy | None = None
        self._is_collecting = False

    @property
    def pinned_bytes(self) -> int:
        return len(self._pages) * _PAGE_BYTES

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Encloses a forward pass and its backward pass."""
        self._used = 0  # all copies are on one stream, so the last pass's are ahead of this one's
        self._is_collecting = True
        hooks = map(torch.compiler.disable, (self._pack, self._unpack))
        with ExitStack() as stack:
            stack.callback(self._end_pass)
            stack.enter_context(self._last_layer.register_forward_pre_hook(self._stop_collecting))
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            yield

    def _stop_collecting(self, *_: object) -> None:
        """What the last layer and the loss save is needed again at once."""
        self._is_collecting = False

    def _end_pass(self) -> None:
        """After a failure, a copy may still be writing to memory that is about to be freed."""
        self._newest = None
        self._finish_copy()

    def _pack(self, saved: Tensor) -> Tensor | _Offloaded:
        if not self._is_collecting:
            self._finish_copy()
        on_device = saved.device.type == self._device.type
        if not (self._is_collecting and on_device and is_layer_input(saved, self._width)):
            return saved.detach()
        self._newest = _Offloaded(self._reserve(saved), saved.shape, self._newest)
        self._start_copy(self._newest, saved.detach(), to_host=True)
        return self._newest

    def _unpack(self, packed: Tensor | _Offloaded) -> Tensor:
        if isinstance(packed, Tensor):
            if self._newest and packed.shape == self._newest.shape:  # the backward pass nears the layers
                self._fetch(self._newest)
            return packed
        tensor = self._fetch(packed)
        self._finish_copy()
        if packed.previous:
            self._fetch(packed.previous)
        return tensor

    def _fetch(self, wanted: _Offloaded) -> Tensor:
        """Starts the copy back to the device, unless the tensor is there or on its way."""
        self._newest = None
        if self._running and self._running.of is wanted:
            return self._running.tensor
        self._finish_copy()
        tensor = torch.empty(wanted.shape, dtype=wanted.parts[0].dtype, device=self._device)
        self._start_copy(wanted, tensor, to_host=False)
        return tensor

    def _start_copy(self, offloaded: _Offloaded, tensor: Tensor, to_host: bool) -> None:
        self._finish_copy()
        # Queued kernels may still write the tensor, or use its memory for a tensor that has been freed.
        self._stream.wait_stream(self._cuda.current_stream(self._device))
        slices = tensor.view(-1).split([len(each) for each in offloaded.parts])
        with self._cuda.stream(self._stream):
            for host, device in zip(offloaded.parts, slices, strict=True):
                target, source = (host, device) if to_host else (device, host)
                target.copy_(source, non_blocking=True)
        self._running = _Copy(offloaded, tensor, self._stream.record_event())

    def _finish_copy(self) -> None:
        """Makes later kernels wait for the running copy, so that its tensor may be read or freed."""
        if self._running:
            self._cuda.current_stream(self._device).wait_event(self._running.done)
            self._running = None

    def _reserve(self, tensor: Tensor) -> list[Tensor]:
        """Returns room for the tensor's elements, in one part for each page that they lie in."""
        start = self._used
        stop = start + tensor.nbytes
        while self.pinned_bytes < stop:
            self._pages.append(self._new_page())
        self._used = -(-stop // _ALIGNMENT) * _ALIGNMENT
        firsts = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        return [
            self._pages[first // _PAGE_BYTES].bytes[max(0, start - first) : stop - first].view(tensor.dtype)
            for first in firsts
        ]

    def _new_page(self) -> PinnedBuffer:
        held = f"with {phrases.size(self.pinned_bytes)} of activations offloaded to it"
        # Pinned memory cannot be swapped out, so Linux would kill the process without a word.
        if spare_memory() < _PAGE_BYTES + _SPARE_BYTES:
            raise DoesNotFitError(
                f"out of main memory, {held}",
                f"{_OFFLOAD_LESS}, or resume on a machine with more main memory",
            )
        page = PinnedBuffer(_PAGE_BYTES, self._device)
        if page.was_refused:
            raise DoesNotFitError(
                f"the system refuses to pin more main memory, {held}",
                f"{_OFFLOAD_LESS}, or end other programs that pin memory",
            )
        return page
