"""Follows a pass through the model's layers, so that a long step shows progress and can be left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn


class LayerClock:
    def __init__(self, model: nn.Module) -> None:
        stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        stack = max(stacks, key=_weights, default=[model])
        layers = [layer for layer in stack if _weights(layer)] or [model]
        for layer in layers:
            layer.register_forward_hook(self._tick)
            trained = next((each for each in layer.parameters() if each.requires_grad), None)
            if trained is not None:
                trained.register_post_accumulate_grad_hook(self._tick)
        self._ticks_a_pass = len(layers)
        self._ticks = 0
        self._listener: Callable[[float], None] | None = None

    @contextmanager
    def telling(self, listener: Callable[[float], None]) -> Iterator[None]:
        """After each layer, `listener` hears how many passes are done; a backward pass counts too."""
        self._ticks, self._listener = 0, listener
        try:
            listener(0)
            yield
        finally:
            self._listener = None

    def _tick(self, *_: object) -> None:
        if self._listener:
            self._ticks += 1
            self._listener(self._ticks / self._ticks_a_pass)


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
