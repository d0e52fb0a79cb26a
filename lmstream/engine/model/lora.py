"""Adds, loads and merges LoRA adapters through peft. The model keeps its class."""

import json
import math
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from lmstream.base import phrases
from lmstream.base.config.schema import LoraSettings
from lmstream.base.errors import InputError
from lmstream.base.formats import to_json
from lmstream.base.imports import import_peft
from lmstream.engine.device.host_memory import MappedFiles
from lmstream.engine.model.adapter_names import ADAPTER_WEIGHTS as ADAPTER_WEIGHTS
from lmstream.engine.model.adapter_names import PEFT_PREFIX, named_for
from lmstream.engine.model.experts import experts_per_token, fused_experts, lora_factors, use_grouped_products
from lmstream.engine.model.fp32_math import fp32_math
from lmstream.engine.model.layers import layers_of, uncalled_linears
from lmstream.engine.model.load_errors import loading
from lmstream.engine.model.spec import ADAPTER_SETTINGS
from lmstream.engine.model.transfer import token_weights
from lmstream.engine.model.types import PreTrainedModel

_ADAPTER_REMEDY = "name a checkpoint of a LoRA run, with the run's base/ in place"
# Mamba kernels read the weight of `out_proj` and never call the module, so peft refuses to adapt it.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
# Reformer's layers have a backward pass only if their input requires a gradient.
_NEEDS_INPUT_GRADS = ("reformer",)
# On merging, peft unties a config whose embeddings differ. LUKE's always differ, and it ties other weights.
_STAYS_TIED = ("luke",)
# What the files on the Hub, and so users, call the matrices that transformers fuses into one tensor.
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}
_ROWS_SAMPLED = 8


def add_adapters(
    model: PreTrainedModel, settings: LoraSettings, also_trained: Collection[str], tokens: Sequence[int] = ()
) -> None:
    """Adds the adapters. Only they, the weights in `also_trained` and the embeddings of `tokens` train."""
    peft = import_peft()  # takes a second, which only LoRA runs should pay
    linears, experts, choices = _find_targets(model, settings)
    trained = [model.get_parameter(name) for name in also_trained]
    config = peft.LoraConfig(
        r=settings.rank or 0,
        lora_alpha=settings.alpha,
        lora_dropout=0.0 if experts else settings.dropout,  # peft has no dropout for experts, and refuses it
        target_modules=list(linears),
        target_parameters=experts or None,
        rank_pattern=dict.fromkeys(experts, _expert_rank(model, settings)),
        fan_in_fan_out=any(not isinstance(each, nn.Linear) for each in linears.values()),
        trainable_token_indices={name: list(tokens) for name in _token_tables(model)} if tokens else None,
    )
    with loading(f"LoRA's adapters for a {type(model).__name__}", f"set lora.targets to some of {choices}"):
        peft.inject_adapter_in_model(config, model)
    adapted = _adapted_layers(model)
    if len(shared := _on_shared_weights(adapted)) == len(adapted):
        raise InputError(
            f"lora.targets: the layers of a {type(model).__name__} share {', '.join(settings.targets)},"
            " so adapters on them could not be merged",
            "leave lora.targets out",
        )
    for each in shared:
        each.requires_grad_(False)
    for each in adapted if settings.dropout else ():
        each.lora_dropout["default"] = nn.Dropout(settings.dropout)
    for each in filter(_is_on_parameter, adapted):
        _initialize_on_experts(each)
    use_grouped_products(model)
    _look_up_trained_rows(model)
    if model.config.model_type in _NEEDS_INPUT_GRADS:
        model.enable_input_require_grads()
    for each in trained:
        each.requires_grad_(True)


def _find_targets(model: PreTrainedModel, settings: LoraSettings) -> tuple[dict[str, Any], list[str], str]:
    """Returns the linear modules to adapt, the names of such expert tensors, and what one may name."""
    kind = type(model).__name__
    inside = {id(each): name for layer in layers_of(model) for name, each in layer.named_modules()}
    linears = {name: each for name, each in model.named_modules() if id(each) in inside and _is_linear(each)}
    if not settings.targets and model.config.model_type in _MAMBAS:
        linears = {name: each for name, each in linears.items() if not _is_target([name], ["out_proj"])}
    names = {name: [name] for name in linears}  # all that each candidate is known by
    choices = [inside[id(each)] for each in linears.values()]
    for experts in fused_experts(model) if settings.expert_rank else ():
        for tensor in experts.weights if id(experts.module) in inside else ():
            known_as = [f"{experts.name}.{each}" for each in (tensor, *_UNFUSED_NAMES.get(tensor, ()))]
            names[known_as[0]] = [*known_as, experts.name]
            choices.append(f"{inside[id(experts.module)]}.{tensor}")
    listed = ", ".join(dict.fromkeys(choices))
    targets = [name for name, known_as in names.items() if _is_target(known_as, settings.targets)]
    unknown = [each for each in settings.targets if not any(_is_target(names[n], [each]) for n in targets)]
    if unknown or not targets:
        hint = ["for the experts, leave lora.expert_rank out"] if fused_experts(model) else []
        raise InputError(
            f"lora.targets: the layers of a {kind} have no {', '.join(unknown) or 'matrix'}",
            f"choose among {listed}",
            *([] if settings.expert_rank else hint),
        )
    tensors = [name for name in targets if name not in linears]
    if settings.expert_rank not in ("auto", 0, None) and not tensors:
        cause = "lora.targets names no expert" if fused_experts(model) else f"a {kind} has no fused experts"
        raise InputError(f"lora.expert_rank has no effect, as {cause}", "leave lora.expert_rank out")
    return {name: linears[name] for name in targets if name in linears}, tensors, listed


def _expert_rank(model: PreTrainedModel, settings: LoraSettings) -> int:
    """By default the experts that one token uses share the rank between them."""
    if isinstance(settings.expert_rank, int):
        return settings.expert_rank
    return max(1, (settings.rank or 0) // max(2, experts_per_token(model)))


@torch.no_grad()
def _initialize_on_experts(adapter: Any) -> None:
    """As for a linear layer, the inputs meet the random factor, whichever of the two peft calls A."""
    first, second = lora_factors(adapter)
    bound = 1 / math.sqrt(first.shape[1])
    first.copy_(torch.empty(first.shape).uniform_(-bound, bound))
    second.zero_()


def _token_tables(model: PreTrainedModel) -> list[str]:
    """Names the modules with a row for each token. peft follows a tie to the input embeddings itself."""
    embeddings = model.get_input_embeddings()
    owners = {name.removesuffix(".weight") for name in token_weights(model)}
    return [
        name
        for name, each in model.named_modules()
        if name in owners and (each is embeddings or each.weight is not embeddings.weight)
    ]


def _look_up_trained_rows(model: PreTrainedModel) -> None:
    """peft would copy each table in each pass, with a gradient. Gemma 4's has billions of weights."""
    for layer in model.modules():
        if hasattr(layer, "trainable_tokens_delta") and isinstance(layer.base_layer, nn.Embedding):
            tokens = torch.tensor(layer.token_indices["default"], device=layer.base_layer.weight.device)
            layer.register_buffer("trained_ids", tokens, persistent=False)
            layer.forward = MethodType(_embed_with_trained_rows, layer)


def _embed_with_trained_rows(layer: Any, ids: Tensor) -> Tensor:
    table = layer.base_layer
    is_trained, slots = (ids[..., None] == layer.trained_ids).max(-1)
    stored = functional.embedding(ids, table.weight, table.padding_idx)
    trained = functional.embedding(slots, layer.trainable_tokens_delta["default"]).to(stored.dtype)
    rows = torch.where(is_trained[..., None], trained, stored)
    scale = layer._get_embed_scale()
    return rows if scale is None else rows * scale.to(rows.dtype)


def trained_tokens(checkpoint: Path) -> list[int]:
    """Returns the ids whose embeddings an adapter holds."""
    stored = json.loads((checkpoint / ADAPTER_SETTINGS).read_bytes()).get("trainable_token_indices")
    return sorted({*chain(*stored.values())} if isinstance(stored, dict) else stored or ())


def _adapted_layers(model: PreTrainedModel) -> list[Any]:
    return [each for each in model.modules() if hasattr(each, "lora_A")]


def _is_on_parameter(layer: Any) -> bool:
    """Whether the adapter is on one tensor of a module, as for experts, rather than on a linear layer."""
    return hasattr(layer, "parameter_name")


def _adapted_weight(layer: Any) -> Any:
    return layer.get_param() if _is_on_parameter(layer) else layer.weight


def adapted_weight_rms(model: PreTrainedModel) -> float | None:
    """The median root mean square of the adapted weights. It reads only a few rows of each."""
    weights = (_adapted_weight(each).detach().flatten(end_dim=-2) for each in _adapted_layers(model))
    samples = (each[:: max(1, len(each) // _ROWS_SAMPLED)].float() for each in weights)
    sizes = [float(each.square().mean().sqrt()) for each in samples]
    return statistics.median(sizes) if sizes else None


def _on_shared_weights(adapted: list[Any]) -> list[Any]:
    """Returns the adapted layers that share a weight, as in Zamba2. Their adapters could not be merged."""
    users = Counter(id(_adapted_weight(each)) for each in adapted)
    return [each for each in adapted if users[id(_adapted_weight(each))] > 1]


@torch.no_grad()
def load_adapters(model: PreTrainedModel, folder: Path) -> None:
    """Loads saved weights into a model that has adapters, and makes exactly those weights trainable."""
    weights = {peft_key(name): each for name, each in model.named_parameters()}
    model.requires_grad_(False)  # an adapter that the run began without stays at zero
    for name, stored in load_file(folder / ADAPTER_WEIGHTS).items():
        if name not in weights or weights[name].shape != stored.shape:
            raise InputError(
                f"{folder} does not fit the model, which has no {name} of shape {list(stored.shape)}",
                "resume with the versions of lmstream, peft and transformers that wrote it",
            )
        weights[name].data = weights[name].data.float()
        weights[name].copy_(stored).requires_grad_(True)


def attach_adapters(model: PreTrainedModel, folder: str) -> list[str]:
    """Loads the adapters in `folder` through peft, and returns the names of those that peft missed.

    Afterwards the weights that the folder holds are the trainable ones, and `model.merge_adapters` merges.
    """
    with loading(f"the adapter {folder}", _ADAPTER_REMEDY):
        if not Path(folder, ADAPTER_WEIGHTS).exists():
            raise ValueError(f"it has no {ADAPTER_WEIGHTS}")
        with named_for(model, Path(folder)) as fitting:
            stored = load_file(fitting / ADAPTER_WEIGHTS).keys()
            adapted, unused, empty = load_with_peft(model, fitting)
            for name in empty:  # a target may also match in a tower, where peft would leave random values
                adapted.get_parameter(name).data.zero_()
            missed = _load_missed(model, fitting)
    known = {peft_key(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    if unused and stored - known:
        raise InputError(
            f"the adapter {folder} has weights that a {type(model).__name__} has no place for,"
            f" such as {unused[0]}",
            "merge it with peft into the class of model that it was trained on, and name that as model.name",
        )
    for name, weight in model.named_parameters():
        weight.requires_grad_(peft_key(name) in stored)
    model.merge_adapters = partial(_merge, adapted, folder)
    return missed


def load_with_peft(model: PreTrainedModel, folder: Path) -> tuple[Any, list[str], list[str]]:
    """Returns peft's model, the stored tensors that it has not used, and its weights that got no tensor."""
    peft = import_peft()
    stored = load_file(folder / ADAPTER_WEIGHTS).keys()
    # A stored weight, such as a head, would otherwise be rounded to the base's dtype.
    for name, weight in model.named_parameters():
        weight.data = weight.data.float() if peft_key(name) in stored else weight.data
    with warnings.catch_warnings(action="ignore"):  # its warnings repeat the report
        # The two steps of `PeftModel.from_pretrained`, which drops the report.
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        adapted = peft.get_peft_model(model, config)
        report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    return adapted, list(report.unexpected_keys), list(report.missing_keys)


def _merge(
    adapted: Any, folder: str, dtype: torch.dtype, to_dtype: Callable[[Tensor], Tensor] | None = None
) -> None:
    """Adds each adapter to its weight in fp32, and rounds the sum to `dtype`, or has `to_dtype` do that."""
    model, files = adapted.get_base_model(), MappedFiles()
    ties_others = model.config.model_type in _STAYS_TIED and model.config.tie_word_embeddings
    explained = partial(loading, f"the adapter {folder}", _ADAPTER_REMEDY)
    with warnings.catch_warnings(action="ignore"):
        for layer in _adapted_layers(model):
            weights = (
                [layer.get_param()] if _is_on_parameter(layer) else [*layer.get_base_layer().parameters()]
            )
            stored = [each.data for each in weights if each.dtype != torch.float32]
            for each in weights:
                each.data = each.data.float()
            with explained():
                layer.merge()
            for each in weights:
                each.data = to_dtype(each.data) if to_dtype else each.data.to(dtype)
            for each in stored:
                files.release(each)
        for layer in (each for each in model.modules() if hasattr(each, "trainable_tokens_delta")):
            layer.get_base_layer().to(dtype)  # or the trained rows would be rounded to the base's dtype
        with explained():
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
    return PEFT_PREFIX + name.replace(".default.", ".").removesuffix(".default")


def adapter_settings(model: PreTrainedModel, base: Path) -> bytes:
    """Names each trained adapter in full. peft's suffixes would also match in a tower, or on the experts."""
    trained = {name: each for name, each in _adapters_by_target(model).items() if _is_trained(each)}
    tensors = [name for name, each in trained.items() if _is_on_parameter(each)]
    config = model.peft_config["default"]
    settings = config.to_dict() | {
        "base_model_name_or_path": str(base),
        "target_modules": [name for name in trained if name not in tensors],
        "target_parameters": tensors or None,
        "rank_pattern": {name: trained[name].r["default"] for name in tensors},
        "trainable_token_indices": _trained_rows(model) or None,
    }
    plain = {key: sorted(value) if isinstance(value, set) else value for key, value in settings.items()}
    return f"{to_json(plain, indent=2)}\n".encode()


def _adapters_by_target(model: PreTrainedModel) -> dict[str, Any]:
    """The adapted layers, by the name of their module or tensor in the model without adapters."""
    found = {name: each for name, each in model.named_modules() if hasattr(each, "lora_A")}
    return {
        f"{name.replace('.base_layer', '')}.{each.parameter_name}" if _is_on_parameter(each) else name: each
        for name, each in found.items()
    }


def _trained_rows(model: PreTrainedModel) -> dict[str, list[int]]:
    """The tokens whose rows train, by table. An older run may have begun without some table."""
    tables = model.peft_config["default"].trainable_token_indices or {}
    delta = "{}.token_adapter.trainable_tokens_delta.default"
    return {
        name: ids for name, ids in tables.items() if model.get_parameter(delta.format(name)).requires_grad
    }


def _is_trained(layer: Any) -> bool:
    return bool(layer.lora_A["default"].weight.requires_grad)


def describe_adapters(model: PreTrainedModel) -> str:
    adapted = _adapted_layers(model)
    trained = [each for each in adapted if _is_trained(each)]
    ranks = [each.r["default"] for each in trained if _is_on_parameter(each)]
    config = model.peft_config["default"]
    parts = []
    if linears := len(trained) - len(ranks):
        parts.append(f"of rank {config.r} on {phrases.count(linears, 'weight')}")
    if ranks:
        parts.append(f"of rank {ranks[0]} on {phrases.count(len(ranks), 'expert tensor')}")
    shared = sum(not _is_trained(each) for each in _on_shared_weights(adapted))
    exception = f", not on {shared} that layers share" if shared else ""
    if idle := sum(each in trained for each in uncalled_linears(model)):
        exception += f", without effect on {idle} (dt_proj, which the model reads directly)"
    if left := _count_experts_left(model, {id(_adapted_weight(each)) for each in trained}):
        exception += f", not on {phrases.count(left, 'expert tensor')}"
    tokens = next(iter((config.trainable_token_indices or {}).values()), ())
    rows = f", and the embeddings of {phrases.count(len(tokens), 'token')}" if tokens else ""
    return f"LoRA {' and '.join(parts)}{exception}{rows}"


def _count_experts_left(model: PreTrainedModel, adapted: Collection[int]) -> int:
    """Counts the expert tensors without an adapter. A few families stack theirs in ways of their own."""
    known = [each for experts in fused_experts(model) for each in experts.weights.values()]
    modules = [each for each in model.modules() if "Expert" in type(each).__name__]
    others = [each for module in modules for each in module.parameters(recurse=False) if each.ndim == 3]
    return len({id(each) for each in [*known, *others]} - set(adapted))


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


def _is_target(names: Collection[str], targets: Collection[str]) -> bool:
    return not targets or any(f".{name}".endswith(f".{each}") for name in names for each in targets)
