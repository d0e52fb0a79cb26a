"""`train.offload=[optimizer]`: one GPU computes, and main memory holds the exact weights and gradients."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lmstream.base import phrases
from lmstream.engine.device.host_gradients import HostGradients, in_flight_limit
from lmstream.engine.device.host_memory import MappedFiles
from lmstream.engine.distributed.parallel import ParallelStrategy


class OptimizerOffload(ParallelStrategy):
    """The optimizer updates master weights in main memory, of which the model has a rounded copy.

    It takes no main memory until `weights_to_update` is called, and until then a pass drops its gradients.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._originals: dict[str, tuple[Tensor, torch.dtype]] = vars(model).pop("originals")
        trained = [each for each in self.weights.values() if each.requires_grad]
        self._gradients = HostGradients(
            trained[0].device, in_flight_limit(sum(each.nbytes for each in trained))
        )
        self._hooked: set[str] = set()
        self._add_hooks()

    def weights_to_update(self) -> dict[str, nn.Parameter]:
        files = MappedFiles()
        while self._originals:
            name, (original, dtype) = self._originals.popitem()
            master = torch.empty(original.shape, dtype=dtype).copy_(original)
            self.masters[name] = nn.Parameter(master)
            files.release(original)
        trained = {name: self.masters[name] for name in super().weights_to_update()}
        self._gradients.allocate(trained)
        self._add_hooks()
        return trained

    def slowdown(self) -> str | None:
        if not (size := self._gradients.unpinned_bytes):
            return None
        return (
            f"the system refuses to pin {phrases.size(size)} of main memory for the gradients, so the passes"
            " wait for every copy: end other programs that pin memory, or try train.weights=bf16"
        )

    @contextmanager
    def syncing_gradients(self, layout: Hashable) -> Iterator[None]:
        """The masters' gradients may be read only after the host has waited for the GPU."""
        self.zero_grad()
        yield
        self._gradients.wait_for_copies()
        for name, gradient in self._gradients.sums().items():
            self.masters[name].grad = gradient

    def zero_grad(self) -> None:
        super().zero_grad()
        self._gradients.clear()
        for each in self.masters.values():
            each.grad = None

    def gradient_norm(self) -> Tensor:
        """It stays on the GPU, which measured each gradient on its way out."""
        return self._gradients.norm()

    @torch.no_grad()
    def upload(self, name: str) -> None:
        """Starts to copy an updated master to the model. Its spent gradient is the pinned memory for that."""
        weight, master = self.weights[name], self.masters[name]
        assert master.grad is not None
        staged = master.grad.view(-1).view(weight.dtype)[: weight.numel()].view(weight.shape)
        master.grad = None
        weight.copy_(staged.copy_(master), non_blocking=True)

    def _add_hooks(self) -> None:
        # A hook must not refer to `self`, or the weights would keep themselves alive.
        for name in super().weights_to_update().keys() - self._hooked:
            self.weights[name].register_post_accumulate_grad_hook(partial(self._gradients.take, name))
            self._hooked.add(name)
