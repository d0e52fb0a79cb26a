"""Finds the races that a real GPU would have. The simulated one does all work at once, and so hides them.

Each stream, and the host, has a vector clock. Two uses of the same memory race if one of them writes, and
no event or wait puts them in order. Freeing counts as a write on the stream that allocated, because torch's
allocator hands the memory out again at once.
"""

import weakref
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.simulated_cuda.api import Event
from tests.simulated_cuda.device import simulated

HOST = "host"


class _Use(NamedTuple):
    name: str
    timeline: object
    time: int
    span: range  # in bytes
    writes: bool


class _Detector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.races, self.clocks, self._uses = set(), defaultdict(Counter), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view:
            return result
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        changed = [named.get(each.name) for each in op._schema.arguments if each.is_write]
        written = {id(each) for each in tree_leaves([changed, result])}
        tensors = [each for each in tree_leaves([named, result]) if isinstance(each, torch.Tensor)]
        timeline = torch.cuda.current_stream() if any(each.is_cuda for each in tensors) else HOST
        waits = op.__name__.startswith(("copy_", "_to_copy")) and not (kwargs.get("non_blocking") or args[2:])
        for each in filter(torch.numel, tensors):
            self._use(str(op), timeline, each, id(each) in written)
        if waits and not all(each.is_cuda for each in tensors):
            self.clocks[HOST] |= self.clocks[timeline]
        return result

    def record(self, event, stream=None):
        event.clock = self.clocks[stream or torch.cuda.current_stream()] | self.clocks[HOST]

    def wait_for(self, event, stream=None):
        self.clocks[stream or torch.cuda.current_stream()] |= event.clock

    def host_waits(self, kind):
        for each in list(self.clocks) if kind == "synchronize" else [torch.cuda.current_stream()]:
            self.clocks[HOST] |= self.clocks[each]

    def _use(self, name, timeline, tensor, writes):
        storage = tensor.untyped_storage()
        if id(storage) not in self._uses:
            self._uses[id(storage)] = []
            weakref.finalize(storage, self._free, id(storage), timeline if tensor.is_cuda else None)
        start = tensor.storage_offset() * tensor.itemsize
        span = range(start, start + tensor.nbytes) if tensor.is_contiguous() else range(storage.nbytes())
        self._add(self._uses[id(storage)], name, timeline, span, writes)

    def _free(self, key, stream):
        uses = self._uses.pop(key)
        if stream and stream is torch.cuda.default_stream():
            self._add(uses, "free", stream, range(2**62), writes=True)

    def _add(self, uses, name, timeline, span, writes):
        clock = self.clocks[timeline]
        clock |= self.clocks[HOST]
        clock[timeline] += 1
        for earlier in uses:
            overlaps = earlier.span.start < span.stop and span.start < earlier.span.stop
            if overlaps and (writes or earlier.writes) and clock[earlier.timeline] < earlier.time:
                self.races.add((earlier.name, name))
        uses.append(_Use(name, timeline, clock[timeline], span, writes))


@contextmanager
def recorded_races():
    """Gives a set that grows by the names of each two operations that race."""
    detector = _Detector()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Event, "record", lambda *given: detector.record(*given)))
        stack.enter_context(mock.patch.object(Event, "wait", lambda *given: detector.wait_for(*given)))
        stack.enter_context(mock.patch.object(simulated, "wait", detector.host_waits))
        stack.enter_context(detector)
        yield detector.races
