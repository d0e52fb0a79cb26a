"""Changes to a loaded model that keep its function, and its weights' names."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import masking_utils

from lmstream import phrases
from lmstream.errors import InputError
from lmstream.model.layers import layers_of

# Each is GELU's tanh approximation, spelt out in eight operations that all keep their inputs.
_SPELT_OUT_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")
_MOST_SHAPES = 64


def fuse_activations(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _SPELT_OUT_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def compile_layers(model: Any) -> None:
    """Layer by layer: one compilation serves them all, and the hooks between them stay outside it."""
    for layer in layers_of(model):
        # For each shape anew: what shapes came before must not change the kernels, or a resume would.
        layer.forward = torch.compile(layer.forward, dynamic=False)


@contextmanager
def compiling(wanted: bool) -> Iterator[None]:
    """Only training's passes are compiled. Samples alone would use up the compilations that torch allows."""
    from torch._dynamo import config, exc

    try:
        with (
            config.patch(recompile_limit=_MOST_SHAPES),
            torch.compiler.set_stance("default" if wanted else "force_eager"),
        ):
            yield
    except exc.TorchDynamoException as error:
        raise InputError(
            f"torch cannot compile the model: {phrases.first_line(error)}",
            "install a C++ compiler, or set train.compile=false",
        ) from error


@contextmanager
def whole_rows() -> Iterator[None]:
    """Spares transformers its search for packed texts, for whose answer the host waits on the device."""
    search = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = lambda *_, **__: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search
