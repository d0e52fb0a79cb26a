"""FSDP2: each process holds a shard of the weights, and all-gathers a layer while it computes with it."""

import gc
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn

from lmstream.base.errors import InputError
from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.parallel import ParallelStrategy, Result

_COLLECTIVES_DIFFER = "under train.parallel=fsdp, a model must use the same weights in every step"


class _Root(nn.Module):
    """Runs any function as its forward pass, so that FSDP keeps the embeddings gathered during the call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


class FSDP(ParallelStrategy):
    """Shards the model with `fully_shard`, and keeps the ranks in sync even if one fails during a pass.

    The first step of each layout records FSDP's collectives, and precedes each with a `dist.all_gather` in
    which a rank can report a failure. Later steps skip those. There, a rank that fails runs the rest of the
    recorded collectives on zeros, and reports its failure in the next `dist.all_gather`.
    """

    name = "fsdp"

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Any],
        device: Device,
        dist: DistContext,
        place: Callable[[nn.Module], None],
    ) -> None:
        """`place` moves a module's weights to the device. Only one layer at a time is whole there."""
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        if not (hasattr(distributed, "all_gather_single") and hasattr(FSDPModule, "reset_iter_state")):
            raise InputError(
                f"sharding a model (train.parallel=fsdp) needs torch 2.13 or later, not {torch.__version__}",
                "upgrade torch, or set train.parallel=ddp",
            )
        mesh = distributed.device_mesh.init_device_mesh(device.torch_device.type, (dist.world_size,))
        policy = MixedPrecisionPolicy(DTYPES[device.precision], torch.float32, cast_forward_inputs=False)
        self._root: Any = _Root(model)
        self._dist, self._hook = dist, _CollectiveHook(dist)
        self._records: dict[Hashable, list[_Call]] = {}
        for module in [*layers, self._root]:
            place(module)
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            sharded.set_custom_all_gather(self._hook)
            sharded.set_custom_reduce_scatter(self._hook)
        for layer, following in pairwise(layers):  # FSDP prefetches in the backward pass by itself
            layer.set_modules_to_forward_prefetch([following])
        self.shards = dist.world_size
        with torch.no_grad():
            # FSDP's first forward pass fixes how gradients are reduced, for the layers not frozen by then.
            self._root(lambda: None)
        super().__init__(model)

    def wrap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        # The arguments stay inside the closure, or FSDP would move and hook their tensors.
        return lambda *arguments: self._root(partial(function, *arguments))

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        key = (layout, tuple(each.requires_grad for each in self.weights.values()))
        with self._replaying(self._records[key]) if key in self._records else self._recording(key):
            self.zero_grad()
            yield

    def zero_grad(self) -> None:
        for each in self._root.parameters():  # a failed pass leaves gradients on unsharded parameters
            each.grad = None
        self._root.reset_iter_state()
        super().zero_grad()

    @contextmanager
    def _recording(self, key: Hashable) -> Iterator[None]:
        record: list[_Call] = []
        self._hook.recorded = record
        try:
            yield
        finally:
            self._hook.recorded = None
        self._dist.all_gather(None, "recording a step")  # every rank keeps the record, or none does
        self._records[key] = record

    @contextmanager
    def _replaying(self, record: Sequence["_Call"]) -> Iterator[None]:
        self._hook.expected = remaining = deque(record)
        try:
            yield
            if remaining:
                raise RuntimeError(_COLLECTIVES_DIFFER)
        except BaseException as error:
            with self._dist.tensor_collective():
                # Frees the failed pass's memory first, because it may have run out of memory.
                traceback.clear_frames(error.__traceback__)
                self.zero_grad()
                gc.collect()
                for call in remaining:
                    call.run_with_zeros()
            raise
        finally:
            self._hook.expected = None


class _Call(NamedTuple):
    """One collective: a reduce-scatter if it has an `op`, otherwise an all-gather."""

    output_size: int
    input_size: int
    dtype: torch.dtype
    device: torch.device
    op: Any
    group: Any

    def run(self, output: Tensor, given: Tensor, async_op: bool = False) -> Any:
        if self.op is None:
            return distributed.all_gather_single(output, given, group=self.group, async_op=async_op)
        return distributed.reduce_scatter_single(output, given, self.op, self.group, async_op)

    def run_with_zeros(self) -> None:
        sizes = (self.output_size, self.input_size)
        output, given = (torch.zeros(size, dtype=self.dtype, device=self.device) for size in sizes)
        self.run(output, given)


class _CollectiveHook:
    """Runs FSDP's all-gathers and reduce-scatters, and records them or checks them against a record."""

    def __init__(self, dist: DistContext) -> None:
        self._dist = dist
        self.recorded: list[_Call] | None = None
        self.expected: deque[_Call] | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any = None, async_op: bool = False
    ) -> Any:
        sizes = (output_tensor.numel(), input_tensor.numel())
        call = _Call(*sizes, input_tensor.dtype, input_tensor.device, op, group)
        if self.expected is None:
            self._dist.all_gather(None, "gathering weights" if op is None else "reducing gradients")
        elif self.expected and self.expected[0][:3] == call[:3]:
            self.expected.popleft()
        else:
            raise RuntimeError(_COLLECTIVES_DIFFER)
        if self.recorded is not None:
            self.recorded.append(call)
        with self._dist.tensor_collective():
            return call.run(output_tensor, input_tensor, async_op)
