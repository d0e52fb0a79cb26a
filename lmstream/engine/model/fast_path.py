"""Speeds up a model without editing its code: a fused GELU, and fewer GPU syncs."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from torch import nn
from transformers import masking_utils

# These modules compute GELU's tanh approximation in eight operations, which all save their inputs.
_UNFUSED_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


def fuse_activations(model: nn.Module) -> None:
    """Replaces hand-written GELU modules by `nn.GELU`. The function and the weights' names stay the same."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _UNFUSED_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def skip_packing_check() -> AbstractContextManager[Any]:
    """Stops transformers from searching the inputs for packed sequences, which forces a GPU sync."""
    return patch.object(masking_utils, "find_packed_sequence_indices", lambda *_, **__: None)


def skip_mask_checks() -> AbstractContextManager[Any]:
    """Stops transformers from reading each attention mask to see if it is needed, which forces a GPU sync."""
    return patch.object(masking_utils, "is_tracing", lambda mask=None: mask is not None)
