"""Lets autograd save how to compute a cheap tensor, in place of the tensor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor


def recomputable(recipe: Callable[[], Tensor]) -> Tensor:
    """Returns the result of `recipe`, which should read only tensors that are saved anyway."""
    result = recipe()
    vars(result)["recipe"] = (cache(recipe), result._version)  # the layers that save it share one copy
    return result


def saving_recipes() -> AbstractContextManager[Any]:
    """Activation checkpointing, which saves still less, overrides this within its layers."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda packed: packed())


def _pack(saved: Tensor) -> Callable[[], Tensor]:
    whole = saved if saved._base is None else saved._base
    recipe, version = vars(whole).get("recipe", (None, None))
    if version != whole._version:
        # Detached, as an output that its own node holds would never be freed.
        return partial(_unchanged, saved.detach(), saved._version)
    view = (saved.size(), saved.stride(), saved.storage_offset())
    return lambda: recipe().as_strided(*view)


def _unchanged(saved: Tensor, version: int) -> Tensor:
    """Autograd skips this check for tensors that go through hooks, and would give a wrong gradient."""
    if saved._version != version:
        raise RuntimeError(
            f"a tensor of shape {list(saved.shape)} that the backward pass needs"
            " has been modified by an inplace operation"
        )
    return saved
