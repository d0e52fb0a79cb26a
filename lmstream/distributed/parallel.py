"""How a model is spread over the processes. Here it is not; `ddp` and `fsdp` have the two ways."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from lmstream.distributed.context import DistContext

Result = TypeVar("Result")


class ParallelStrategy:
    """One process, with the whole model."""

    name = "ddp"
    shards = 1  # that the weights, gradients and optimizer state are divided into

    def __init__(self, model: nn.Module) -> None:
        self.weights = dict(model.named_parameters())

    def wrap(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Every function that calls the model must be wrapped in this, so that FSDP gathers the weights."""
        return function

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        """Starts from no gradient, and leaves the sum of the processes' gradients, divided by `shards`.

        Steps with the same `layout` make the same passes. All processes enter this straight from a
        meeting, and hold another after it, at which they hear if one of them has failed within.
        """
        self.zero_grad()
        yield

    def before_last_pass(self) -> None:
        """Each gradient that the next backward pass reaches is complete, and may be exchanged."""

    def zero_grad(self) -> None:
        """Drops the gradients, and whatever a pass that was broken off has left."""
        for each in self.weights.values():
            each.grad = None


def local_part(tensor: Tensor) -> Tensor:
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


def full_tensor(tensor: Tensor, dist: DistContext) -> Tensor:
    """Every process must ask for a sharded tensor, in the same order."""
    if not hasattr(tensor, "full_tensor"):
        return tensor
    dist.all_gather(None, "gathering a tensor")
    gathered: Tensor = tensor.full_tensor()
    return gathered


def copy_local_part(tensor: Tensor, stored: Tensor) -> None:
    """Copies this process's part of a whole tensor."""
    if mesh := getattr(tensor, "device_mesh", None):
        rows = -(-len(stored) // mesh.size())
        stored = stored[rows * mesh.get_local_rank() :][:rows]
    local_part(tensor.detach()).copy_(stored)
