"""A model's layers. Following a pass through them lets a long step show progress, and be left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of its largest list of modules, whatever the architecture calls that."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [layer for layer in max(stacks, key=_weights, default=[]) if _weights(layer)]


def weights_by_layer(model: nn.Module) -> list[list[nn.Parameter]]:
    return [list(layer.parameters()) for layer in layers_of(model)]


class LayerProgress:
    def __init__(self, model: nn.Module) -> None:
        layers = layers_of(model) or [model]
        for layer in layers:
            layer.register_forward_hook(self._passed)
        self._ticks_a_pass = len(layers)
        self._ticks = 0
        self._listener: Callable[[float], None] | None = None

    @contextmanager
    def reporting(self, listener: Callable[[float], None]) -> Iterator[None]:
        """After each layer, `listener` hears how many passes are done; a backward pass counts too."""
        self._ticks, self._listener = 0, listener
        try:
            listener(0)
            yield
        finally:
            self._listener = None

    def _passed(self, _layer: nn.Module, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if self._listener and isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(self._tick)
        self._tick()

    def _tick(self, *_: object) -> None:
        if self._listener:
            self._ticks += 1
            self._listener(self._ticks / self._ticks_a_pass)


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
