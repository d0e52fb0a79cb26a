"""Checks the model object that `lmstream.train` is given. The run trains a stored copy, and writes back."""

import hashlib
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.model.types import PreTrainedModel

_LIBRARIES = ("transformers", "torch", "accelerate", "kernels")  # whose hooks change no result


def check_nothing_is_ignored(model: PreTrainedModel) -> None:
    """Raises if the object differs from a new one of its class in more than its weights and its config."""
    if ignored := list(_differences(getattr(model, "_orig_mod", model))):  # as torch.compile wraps it
        raise InputError(
            "lmstream trains a copy with only the model's weights and config, and would ignore this:",
            *phrases.first_few(ignored),
            "pass the model as transformers builds it; the unfreeze settings or lora.rank keep layers frozen",
            "for a forward pass or a loss of your own, train with lmstream.DataLoader",
        )


def _differences(model: PreTrainedModel) -> Iterator[str]:
    if not type(model).__module__.startswith("transformers."):
        yield f"{type(model).__name__} is a class of your own"
        return
    with torch.device("meta"):
        plain = type(model)(deepcopy(model.config))
    if hasattr(model, "_loss_function") and not hasattr(plain, "_loss_function"):
        yield "it has its own loss_function"
    for name, module in model.named_modules():
        if not _is_from_library(vars(module).get("forward", nn.Module.forward)):
            yield f"{name or 'the model'} has its own forward"
        if not all(_is_from_library(hook) for hook in _hooks(module)):
            yield f"{name or 'the model'} has a hook"
    if getattr(model, "is_quantized", False):  # its layers are replaced and frozen by transformers itself
        return
    classes = {name: type(module).__name__ for name, module in plain.named_modules()}
    for name, module in model.named_modules():
        if classes.get(name) != type(module).__name__:
            yield f"{name} has been set to a {type(module).__name__}"
    # peft's merge_and_unload leaves every weight frozen, and nobody means to train none.
    if any(each.requires_grad for each in model.parameters()):
        trainable = {name for name, each in plain.named_parameters() if each.requires_grad}
        frozen = (name for name, each in model.named_parameters() if not each.requires_grad)
        yield from (f"{name} is frozen" for name in frozen if name in trainable)


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    kinds = (module._forward_pre_hooks, module._forward_hooks, module._backward_hooks)
    on_weights = (each._backward_hooks or {} for each in module.parameters(recurse=False))
    return [hook for hooks in (*kinds, *on_weights) for hook in hooks.values()]


def _is_from_library(function: Any) -> bool:
    function = getattr(function, "func", function)  # of a partial
    return str(getattr(function, "__module__", "")).partition(".")[0] in _LIBRARIES


def check_is_the_runs_model(model: PreTrainedModel, run: RunDirectory, stored: Path) -> None:
    """Raises unless the object has the weights that the run began with, or those that it finished with."""
    digest = weights_digest(model)
    first = run.python_model.read_text() if run.python_model.exists() else None
    if digest == first or not (first or stored.exists()):
        return
    if not any(_digest_of_folder(folder, model) == digest for folder in (run.model, stored)):
        raise InputError(
            f"{run.path} began with another model, and its result would overwrite this one's weights",
            "set another `run` to train this model, or go on with that run through lmstream.resume",
        )


def weights_digest(model: PreTrainedModel, like: PreTrainedModel | None = None) -> str:
    """Identifies the weights, in the dtypes that `like` has them in.

    It leaves out what a script draws anew whenever it runs: a head, a pooler, and the rows of added tokens.
    """
    dtypes = {name: each.dtype for name, each in (like or model).base_model.named_parameters()}
    digest = hashlib.sha256()
    for name, weight in sorted(model.base_model.named_parameters(), key=lambda pair: pair[0]):
        if not (name.startswith("pooler.") or weight.is_meta):  # offloaded weights are not in memory
            is_embedding = weight is model.get_input_embeddings().weight
            kept = weight.detach()[: len(weight) // 2] if is_embedding else weight.detach()
            digest.update(kept.to("cpu", dtypes.get(name)).flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _digest_of_folder(folder: Path, model: PreTrainedModel) -> str | None:
    if not folder.exists():
        return None
    if transformers.PreTrainedConfig.get_config_dict(folder)[0]["architectures"] != [type(model).__name__]:
        return None
    return weights_digest(type(model).from_pretrained(folder, use_kernels=False), like=model)
