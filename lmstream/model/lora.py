"""Adds, loads and merges LoRA adapters through peft. The model keeps its class."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from lmstream import phrases
from lmstream.config.schema import LoraSettings
from lmstream.device.host_memory import MappedFiles
from lmstream.errors import InputError
from lmstream.formats import to_json
from lmstream.imports import import_peft
from lmstream.model.fp32_math import fp32_math
from lmstream.model.layers import layers_of
from lmstream.model.load_errors import loading
from lmstream.model.spec import ADAPTER_SETTINGS
from lmstream.model.types import PreTrainedModel

ADAPTER_WEIGHTS = "adapter_model.safetensors"

_ADAPTER_REMEDY = "name a checkpoint of a LoRA run, with the run's base/ in place"
# Mamba kernels read the weight of `out_proj` and never call the module, so peft refuses to adapt it.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# Reformer's layers have a backward pass only if their input requires a gradient.
_NEEDS_INPUT_GRADS = ("reformer",)
# On merging, peft unties a config whose embeddings differ. LUKE's always differ, and it ties other weights.
_STAYS_TIED = ("luke",)


def add_adapters(
    model: PreTrainedModel, settings: LoraSettings, also_trained: Collection[str], tokens: Sequence[int] = ()
) -> None:
    """Adds the adapters. Only they, the weights in `also_trained` and the embeddings of `tokens` train."""
    peft = import_peft()  # takes a second, which only LoRA runs should pay
    in_layers = [pair for layer in layers_of(model) for pair in layer.named_modules() if _is_linear(pair[1])]
    choices = ", ".join(dict(in_layers))
    linears = {id(each) for _, each in in_layers}
    names = [name for name, each in model.named_modules() if id(each) in linears]
    targets = [name for name in names if _is_target(name, settings.targets)]
    if not settings.targets and model.config.model_type in _MAMBAS:
        targets = [name for name in targets if not _is_target(name, ["out_proj"])]
    unknown = [each for each in settings.targets if not any(_is_target(name, [each]) for name in targets)]
    if unknown or not targets:
        raise InputError(
            f"lora.targets: the layers of a {type(model).__name__} have no {', '.join(unknown) or 'matrix'}",
            f"choose among {choices}",
        )
    trained = [model.get_parameter(name) for name in also_trained]
    config = peft.LoraConfig(
        r=settings.rank or 0,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        fan_in_fan_out=not isinstance(model.get_submodule(targets[0]), nn.Linear),
        trainable_token_indices={name: list(tokens) for name in _token_tables(model)} if tokens else None,
    )
    with loading(f"LoRA's adapters for a {type(model).__name__}", f"set lora.targets to some of {choices}"):
        peft.inject_adapter_in_model(config, model)
    if len(shared := _on_shared_weights(_adapted_layers(model))) == len(targets):
        raise InputError(
            f"lora.targets: the layers of a {type(model).__name__} share {', '.join(settings.targets)},"
            " so adapters on them could not be merged",
            "leave lora.targets out",
        )
    for each in shared:
        each.requires_grad_(False)
    if model.config.model_type in _NEEDS_INPUT_GRADS:
        model.enable_input_require_grads()
    for each in trained:
        each.requires_grad_(True)


def _token_tables(model: PreTrainedModel) -> list[str]:
    """Names the embedding layer, and the output layer unless it is tied: peft then follows the tie itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings, head] if head and head.weight is not embeddings.weight else [embeddings]
    return [name for name, each in model.named_modules() if any(each is layer for layer in layers)]


def trained_tokens(checkpoint: Path) -> list[int]:
    """Returns the ids whose embeddings a LoRA checkpoint holds."""
    stored = json.loads((checkpoint / ADAPTER_SETTINGS).read_bytes()).get("trainable_token_indices")
    return list(next(iter(stored.values()))) if stored else []


def _adapted_layers(model: PreTrainedModel) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "lora_A")]


def _on_shared_weights(adapted: list[Any]) -> list[Any]:
    """Returns the adapted layers that share a weight, as in Zamba2. Their adapters could not be merged."""
    users = Counter(id(each.weight) for each in adapted)
    return [each for each in adapted if users[id(each.weight)] > 1]


@torch.no_grad()
def load_adapters(model: PreTrainedModel, folder: Path) -> None:
    """Loads saved weights into a model that has adapters, and makes exactly those weights trainable."""
    weights = {peft_key(name): each for name, each in model.named_parameters()}
    model.requires_grad_(False)  # an adapter that the run began without stays at zero
    for name, stored in load_file(folder / ADAPTER_WEIGHTS).items():
        weights[name].data = weights[name].data.float()
        weights[name].copy_(stored).requires_grad_(True)


def attach_adapters(model: PreTrainedModel, folder: str) -> list[str]:
    """Loads the adapters in `folder` through peft, and returns the names of those that peft missed.

    Afterwards the weights that the folder holds are the trainable ones, and `model.merge_adapters` merges.
    """
    peft = import_peft()
    with loading(f"the adapter {folder}", _ADAPTER_REMEDY):
        if not (path := Path(folder) / ADAPTER_WEIGHTS).exists():
            raise ValueError(f"it has no {ADAPTER_WEIGHTS}")
        stored = load_file(path).keys()
        for name, weight in model.named_parameters():
            weight.data = weight.data.float() if peft_key(name) in stored else weight.data
        adapted = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu")
        missed = _load_missed(model, Path(folder))
    for name, weight in model.named_parameters():
        weight.requires_grad_(peft_key(name) in stored)
    model.merge_adapters = partial(_merge, adapted, folder)
    return missed


def _merge(adapted: Any, folder: str, dtype: torch.dtype) -> None:
    """Adds each adapter to its weight in fp32, and rounds the sum to `dtype`, one weight at a time."""
    model, files = adapted.get_base_model(), MappedFiles()
    ties_others = model.config.model_type in _STAYS_TIED and model.config.tie_word_embeddings
    with loading(f"the adapter {folder}", _ADAPTER_REMEDY), warnings.catch_warnings(action="ignore"):
        for layer in _adapted_layers(model):
            base = layer.get_base_layer()
            stored = [each.data for each in base.parameters() if each.dtype != torch.float32]
            base.float()
            layer.merge()
            base.to(dtype)
            for each in stored:
                files.release(each)
        for layer in (each for each in model.modules() if hasattr(each, "trainable_tokens_delta")):
            layer.get_base_layer().to(dtype)  # or the trained rows would be rounded to the base's dtype
        adapted.merge_and_unload()
    if ties_others:
        model.config.tie_word_embeddings = True
    del model.merge_adapters
    vars(model).pop("peft_config", None)
    model.requires_grad_(True)


@torch.no_grad()
def _load_missed(model: PreTrainedModel, folder: Path) -> list[str]:
    """Loads the adapters that peft skips in a few families, where it wrongly renames them as legacy keys."""
    weights, missed = {peft_key(name): each for name, each in model.named_parameters()}, []
    for name, stored in load_file(folder / ADAPTER_WEIGHTS).items():
        if name in weights and not torch.equal(weights[name], stored.to(weights[name].dtype)):
            weights[name].copy_(stored)
            missed.append(name)
    return missed


def skip_input_casts(model: PreTrainedModel) -> None:
    """Stops peft from copying each adapter's input to fp32, which autocast would only cast back."""
    for layer in _adapted_layers(model):
        layer.cast_input_dtype_enabled = False


def has_adapters(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def peft_key(name: str) -> str:
    """Returns the name that peft gives a weight in its adapter file."""
    return f"base_model.model.{name.replace('.default.', '.').removesuffix('.default')}"


def adapter_settings(model: PreTrainedModel, base: Path) -> bytes:
    settings = replace(model.peft_config["default"], base_model_name_or_path=str(base)).to_dict()
    plain = {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}
    return f"{to_json(plain, indent=2)}\n".encode()


def describe_adapters(model: PreTrainedModel) -> str:
    adapted = _adapted_layers(model)
    shared = sum(not each.lora_A["default"].weight.requires_grad for each in _on_shared_weights(adapted))
    weights = phrases.count(len(adapted) - shared, "weight")
    exception = f", not on {shared} that layers share" if shared else ""
    config = model.peft_config["default"]
    tokens = next(iter((config.trainable_token_indices or {}).values()), ())
    rows = f", and the embeddings of {phrases.count(len(tokens), 'token')}" if tokens else ""
    return f"LoRA of rank {config.r} on {weights}{exception}{rows}"


def _is_linear(module: nn.Module) -> bool:
    """Whether the module acts as a plain linear layer. Falcon's subclass does; many MoE routers do not."""
    if type(module) is nn.Linear or type(module).__name__ == "Conv1D":
        return True
    if not isinstance(module, nn.Linear):
        return False
    probe = torch.linspace(-1, 1, module.in_features, device=module.weight.device).expand(1, 2, -1)
    try:
        with torch.no_grad(), fp32_math(module):
            out, plain = module(probe), nn.Linear.forward(module, probe)
        return isinstance(out, torch.Tensor) and out.shape == plain.shape and out.allclose(plain, atol=1e-4)
    except (RuntimeError, TypeError, ValueError):
        return False


def _is_target(name: str, targets: Collection[str]) -> bool:
    return not targets or any(f".{name}".endswith(f".{each}") for each in targets)
