"""Changes to a loaded model that keep its function, and its weights' names."""

from typing import Any

import torch
from torch import nn

from lmstream.model.layers import layers_of

# Each is GELU's tanh approximation, spelt out in eight operations that all keep their inputs.
_SPELT_OUT_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


def fuse_activations(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _SPELT_OUT_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def compile_layers(model: Any) -> None:
    """Layer by layer: one compilation serves them all, and the hooks between them stay outside it."""
    for layer in layers_of(model):
        layer.forward = torch.compile(layer.forward)
