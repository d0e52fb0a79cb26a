"""The interface that DDP, FSDP and offloading implement, and functions for tensors that may be sharded."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from lmstream.engine.distributed.context import DistContext

Result = TypeVar("Result")


class ParallelStrategy:
    """How a model is spread over the processes. This base class is for one process with the whole model."""

    name = "ddp"
    shards = 1  # the number of parts that the weights, gradients and optimizer state are divided into

    def __init__(self, model: nn.Module) -> None:
        self.weights = dict(model.named_parameters())
        self.masters: dict[str, nn.Parameter] = {}  # the exact values of weights that the model only copies

    def weights_to_update(self) -> dict[str, nn.Parameter]:
        """By name, the weights that the optimizer changes now, with the gradients that it reads."""
        return {name: each for name, each in self.weights.items() if each.requires_grad}

    def slowdown(self) -> str | None:
        """A warning, if the memory that `weights_to_update` took makes steps slower than they need be."""
        return None

    def wrap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Every function that calls the model must be wrapped in this, so that FSDP gathers the weights."""
        return function

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        """Zeroes the gradients. After the block they hold the sum over all ranks, split into `shards` parts.

        Steps with the same `layout` must make the same passes. Every rank must call `dist.all_gather` just
        before the block, and again after it to learn whether a rank has failed inside it.
        """
        self.zero_grad()
        yield

    def before_last_pass(self) -> None:
        """Announces the step's last backward pass, in which each gradient can be reduced once it is ready."""

    def zero_grad(self) -> None:
        """Drops the gradients, and any state that an interrupted pass has left."""
        for each in self.weights.values():
            each.grad = None


def local_shard(tensor: Tensor) -> Tensor:
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def full_tensor(tensor: Tensor, dist: DistContext) -> Tensor:
    """All-gathers a tensor if it is sharded. Every rank must ask for the same tensors in the same order."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    dist.all_gather(None, "gathering a tensor")
    gathered: Tensor = tensor.full_tensor()
    return gathered


def copy_local_shard(tensor: Tensor, stored: Tensor) -> None:
    """Copies this rank's shard of the full tensor `stored` into `tensor`."""
    if mesh := getattr(tensor, "device_mesh", None):
        rows = -(-len(stored) // mesh.size())
        stored = stored[rows * mesh.get_local_rank() :][:rows]
    local_shard(tensor.detach()).copy_(stored)
