"""How a model is spread over the processes: not at all, as replicas (DDP), or in shards (FSDP2)."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from lmstream.cluster.cluster import Cluster
from lmstream.cluster.device import DTYPES, Device
from lmstream.errors import InputError

Result = TypeVar("Result")


class _Root(nn.Module):
    """All work on the model is this module's forward pass, during which FSDP holds the embeddings."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


class Parallel:
    """One process, with the whole model."""

    name = "ddp"
    shards = 1  # that the weights, gradients and optimizer state are divided into

    def __init__(self, model: nn.Module) -> None:
        self.weights = dict(model.named_parameters())

    def run(self, work: Callable[[], Result]) -> Result:
        return work()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Starts from no gradient, and leaves the mean of the processes' gradients."""
        self.clear()
        yield

    def clear(self) -> None:
        """Drops the gradients, and whatever a pass that was broken off has left."""
        for each in self.weights.values():
            each.grad = None


class Replicated(Parallel):
    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        super().__init__(model)
        self._root, self._cluster = _Root(model), cluster
        self._ddp: nn.parallel.DistributedDataParallel | None = None
        self._trained: list[str] = []

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """DDP reduces in a pass of its own, once every process has done its share.

        Reducing during the last backward pass would leave the others waiting for good on one that
        has run out of memory, has been told to stop, or has no block.
        """
        trained = {name: each for name, each in self.weights.items() if each.requires_grad}
        if self._ddp is None or list(trained) != self._trained:
            self._ddp, self._trained = None, list(trained)
            super().clear()
            gc.collect()  # the old buckets go before the new ones come
            self._cluster.gather(None, "wrapping the model")
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # older versions lack its successor
                self._ddp = nn.parallel.DistributedDataParallel(
                    self._root, broadcast_buffers=False, gradient_as_bucket_view=True
                )
            # DDP lays its buckets out anew at its second reduction, and with them the order of its sums.
            for _ in range(2):
                super().clear()  # or the old buckets would stay beside the new
                self._reduce(list(trained.values()))
        self.clear()
        yield
        self._reduce(list(trained.values()))

    def clear(self) -> None:
        # The gradients lie in DDP's buckets, and new ones would take as much again.
        for each in self.weights.values():
            if each.grad is not None and self._ddp:
                each.grad.zero_()
            else:
                each.grad = None

    def _reduce(self, trained: Sequence[Tensor]) -> None:
        assert self._ddp
        self._cluster.gather(None, "reducing gradients")
        self._ddp(lambda: torch.stack([each.sum() for each in trained]).sum() * 0).backward()


class Sharded(Parallel):
    name = "fsdp"

    def __init__(
        self, model: nn.Module, layers: Sequence[nn.Module], device: Device, cluster: Cluster
    ) -> None:
        from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

        if not (hasattr(distributed, "all_gather_single") and hasattr(FSDPModule, "reset_iter_state")):
            raise InputError(
                f"sharding a model (train.parallel=fsdp) needs torch 2.13 or later, not {torch.__version__}",
                "upgrade torch, or set train.parallel=ddp",
            )
        mesh = distributed.device_mesh.init_device_mesh(device.where.type, (cluster.size,))
        policy = MixedPrecisionPolicy(DTYPES[device.precision], torch.float32, cast_forward_inputs=False)
        self._root: Any = _Root(model)
        for module in [*layers, self._root]:
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            sharded.set_custom_all_gather(_Announced("gathering weights", cluster))
            sharded.set_custom_reduce_scatter(_Announced("reducing gradients", cluster))
        self.shards = cluster.size
        with torch.no_grad():
            # Its first pass settles how gradients are reduced, for the layers that are not frozen then.
            self._root(lambda: None)
        super().__init__(model)

    def run(self, work: Callable[[], Result]) -> Result:
        result: Result = self._root(work)
        return result

    def clear(self) -> None:
        self._root.reset_iter_state()
        super().clear()


class _Announced:
    """FSDP's collectives, each after a meeting: a process that has left the pass says so there."""

    def __init__(self, about: str, cluster: Cluster) -> None:
        self._about, self._cluster = about, cluster

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._cluster.gather(None, self._about)
        collective = distributed.reduce_scatter_single if "op" in options else distributed.all_gather_single
        return collective(output_tensor, input_tensor, **options)


def spread(
    model: nn.Module, layers: Sequence[nn.Module], sharded: bool, device: Device, cluster: Cluster
) -> Parallel:
    if cluster.size == 1:
        return Parallel(model)
    return Sharded(model, layers, device, cluster) if sharded else Replicated(model, cluster)


def local_part(tensor: Tensor) -> Tensor:
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def whole(tensor: Tensor, cluster: Cluster) -> Tensor:
    """Every process must ask for a sharded tensor, in the same order."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    cluster.gather(None, "gathering a tensor")
    gathered: Tensor = tensor.full_tensor()
    return gathered


def fill(tensor: Tensor, stored: Tensor) -> None:
    """Copies this process's part of a whole tensor."""
    if mesh := getattr(tensor, "device_mesh", None):
        rows = -(-len(stored) // mesh.size())
        stored = stored[rows * mesh.get_local_rank() :][:rows]
    local_part(tensor.detach()).copy_(stored)
