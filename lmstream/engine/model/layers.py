"""Finds a model's transformer layers, whatever its architecture, and tracks a pass through them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lmstream.base.errors import InputError
from lmstream.engine.model.types import PreTrainedModel


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Returns the modules with weights in the model's largest `nn.ModuleList`."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not stacks:
        return []
    largest = stacks[0] if len(stacks) == 1 else max(stacks, key=_parameter_count)
    return [layer for layer in largest if any(each.numel() for each in layer.parameters())]


def hidden_size(model: PreTrainedModel) -> int:
    """The width of the hidden states between the layers."""
    size = getattr(model.config.get_text_config(), "hidden_size", None)
    return int(size or model.get_input_embeddings().weight.shape[1])


def uncalled_linears(model: nn.Module) -> list[nn.Module]:
    """Returns the linear layers whose weight the model reads without calling them: Mamba's `dt_proj`."""
    mixers = [each for each in model.modules() if type(each).__name__.endswith("MambaMixer")]
    return [layer for mixer in mixers for name, layer in mixer.named_children() if name == "dt_proj"]


def weights_by_layer(model: nn.Module) -> list[list[nn.Parameter]]:
    return [list(layer.parameters()) for layer in layers_of(model)]


class LayerProgress:
    """Calls a listener after each layer, so that a long step can show progress and be interrupted."""

    def __init__(self, model: nn.Module) -> None:
        layers = layers_of(model) or [model]
        for layer in layers:
            layer.register_forward_hook(self._forward_hook)
        self._ticks_per_pass = len(layers)
        self._ticks = 0
        self._listener: Callable[[float], None] | None = None

    @contextmanager
    def reporting(self, listener: Callable[[float], None]) -> Iterator[None]:
        """Calls `listener` after each layer with the passes done so far, counting forward and backward."""
        self._ticks, self._listener = 0, listener
        try:
            listener(0)
            yield
        finally:
            self._listener = None

    def _forward_hook(self, _layer: nn.Module, _inputs: object, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if self._listener and isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(self._tick)
        self._tick()

    def _tick(self, *_: object) -> None:
        if self._listener:
            self._ticks += 1
            self._listener(self._ticks / self._ticks_per_pass)


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


class CannotCheckpointError(InputError):
    """The settings ask for activation checkpointing, which this model's family lacks."""

    def __init__(self, model: str, offloading: bool) -> None:
        super().__init__(
            f"{model} cannot checkpoint its activations",
            "set train.activation_checkpointing=false" + ", and take them out of train.offload" * offloading,
        )


def set_checkpointing(model: nn.Module, wanted: bool, **options: object) -> None:
    """Turns activation checkpointing on or off. `options` go to torch's `checkpoint`."""
    # transformers has renamed these methods, and the supported versions have either name.
    word = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if wanted:
        getattr(model, f"{word}_checkpointing_enable")({"use_reentrant": False, **options})
    else:
        getattr(model, f"{word}_checkpointing_disable")()


def task_head_weights(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """The weights of a task's own small head, by name. A model that predicts tokens has none."""
    if model.get_output_embeddings():
        return {}
    body = set(model.base_model.parameters())
    return {name: each for name, each in model.named_parameters() if each not in body}
