"""Runs a layer's fused experts as grouped matmuls: under autocast, with LoRA adapters, and from 4 bits.

transformers ignores autocast there. peft adds each adapter to a copy of its whole tensor, which rounds small
changes away and keeps that copy for the backward pass. Here the two factors are multiplied on their own.

These products stay out of torch.compile. It chooses strides that grouped_mm refuses, has no grouped_mm in
fp16, and could keep a tensor that both passes unpack from 4 bits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmstream.engine.model.types import PreTrainedModel

_ALIGNMENT = 8  # elements; grouped_mm needs rows of a multiple of 16 bytes
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


@dataclass(frozen=True)
class FusedExperts:
    """A module that stacks the matrices of all a layer's experts, in tensors of three dimensions."""

    name: str
    outermost: Any  # the module that the layer calls: peft puts a wrapper around it for each adapted tensor

    @property
    def module(self) -> Any:
        return _unwrapped(self.outermost)

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        """The stacked tensors, by their names in the module."""
        return {name: each for name, each in self.module.named_parameters(recurse=False) if name in _MATRICES}


def fused_experts(model: nn.Module) -> list[FusedExperts]:
    return [
        FusedExperts(name, each)
        for name, each in model.named_modules()
        if not name.endswith(".base_layer") and _is_fused(_unwrapped(each))
    ]


def experts_per_token(model: PreTrainedModel) -> int:
    config = model.config.get_text_config()
    found = next(filter(None, (getattr(config, name, None) for name in _PER_TOKEN)), 1)
    return int(max(found) if isinstance(found, list) else found)


def use_grouped_products(model: nn.Module) -> None:
    """Replaces the forward pass of the model's fused experts. Their weights keep their names."""
    for each in fused_experts(model):
        forward = _forward_every_expert if _is_llama4(each.module) else _forward_routed
        each.module.forward = partial(forward, each.outermost)
        if each.outermost is not each.module:
            each.outermost.forward = partial(nn.Module.__call__, each.module)


def compute_dtype(inputs: Tensor) -> torch.dtype:
    """The dtype of a matmul on `inputs`, for the operations that autocast does not know."""
    kind = inputs.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its matrix, in the dtype of `rows`. `ends` is where its rows end."""
    # It calls torch's grouped_mm, or a loop on the cards that lack it.
    from transformers.integrations.moe import _grouped_mm

    _, inputs, outputs = matrices.shape
    matrices = matrices.to(rows.dtype)
    if inputs % _ALIGNMENT:
        rows = functional.pad(rows, (0, -inputs % _ALIGNMENT))
    if inputs % _ALIGNMENT or outputs % _ALIGNMENT:
        matrices = functional.pad(matrices, (0, -outputs % _ALIGNMENT, 0, -inputs % _ALIGNMENT)).contiguous()
    products: Tensor = _grouped_mm(rows.contiguous(), matrices, ends)
    return products[:, :outputs] if outputs % _ALIGNMENT else products


def as_right_operand(experts: Any, weight: Tensor) -> Tensor:
    """Views one of the module's tensors as (experts, inputs, outputs)."""
    return weight if _inputs_come_first(experts) else weight.mT


def lora_factors(adapter: Any) -> tuple[Tensor, Tensor]:
    """Views the weights of peft's ParamWrapper as (experts, inputs, rank) and (experts, rank, outputs)."""
    count = adapter.num_experts
    a = adapter.lora_A["default"].weight.unflatten(0, (count, -1))
    b = adapter.lora_B["default"].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
    # peft adds either B @ A or its transpose to the stored tensor, and for Llama 4 it mistakes the inputs.
    adds_transpose = not getattr(adapter, "_did_swap_in_out_features", False)
    return (a.mT, b.mT) if adds_transpose == _inputs_come_first(_unwrapped(adapter)) else (b, a)


def _forward_routed(outermost: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    experts = _unwrapped(outermost)
    # With nothing to cast, add or unpack, transformers does the same, and has faster ways to decode.
    is_plain = outermost is experts and experts.down_proj.dtype == compute_dtype(hidden_states)
    forward = type(experts).forward if is_plain else _routed_in_groups
    return forward(outermost, hidden_states, top_k_index, top_k_weights)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _routed_in_groups(
    outermost: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts = _unwrapped(outermost)
    dtype = compute_dtype(hidden_states)
    tokens, per_token = top_k_index.shape
    ids, order = top_k_index.flatten().sort(stable=True)
    every_id = torch.arange(experts.num_experts, device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(ids, every_id, right=True, out_int32=True)
    # Both gathers are permutations, so their backward passes add nothing up, and are deterministic.
    rows = hidden_states.to(dtype).repeat_interleave(per_token, dim=0).index_select(0, order)

    def project(name: str, rows: Tensor) -> Tensor:
        products = _product(outermost, name, rows, ends)
        if not experts.has_bias:
            return products
        return products + functional.embedding(ids, getattr(experts, f"{name}_bias")).to(dtype)

    if experts.has_gate:
        rows = experts._apply_gate(project("gate_up_proj", rows))
    else:
        rows = experts.act_fn(project("up_proj", rows))
    rows = project("down_proj", rows.to(dtype))
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, ids)
    rows = rows.index_select(0, order.argsort()).view(tokens, per_token, -1)
    return (rows * top_k_weights.to(rows.dtype)[..., None]).sum(1).to(hidden_states.dtype)


def _forward_every_expert(outermost: Any, hidden_states: Tensor) -> Any:
    """Llama 4 gives every expert a copy of every token, scaled by the router. Its matmuls follow autocast."""
    experts = _unwrapped(outermost)
    is_plain = outermost is experts and experts.down_proj.is_floating_point()
    forward = type(experts).forward if is_plain else _every_expert_in_groups
    return forward(outermost, hidden_states)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _every_expert_in_groups(outermost: Any, hidden_states: Tensor) -> Tensor:
    experts = _unwrapped(outermost)
    rows = hidden_states.to(compute_dtype(hidden_states))
    ends = torch.arange(1, experts.num_experts + 1, device=rows.device, dtype=torch.int32)
    ends = ends * (len(rows) // experts.num_experts)
    gate, up = _product(outermost, "gate_up_proj", rows, ends).chunk(2, dim=-1)
    return _product(outermost, "down_proj", (up * experts.act_fn(gate)).to(rows.dtype), ends)


def _product(outermost: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    """Multiplies sorted rows by the tensor `name`, and adds the output of its adapter."""
    experts = _unwrapped(outermost)
    if packed := getattr(experts, "nf4_tensors", {}).get(name):
        products: Tensor = packed.multiply(rows, ends)
    else:
        products = grouped_matmul(rows, as_right_operand(experts, getattr(experts, name)), ends)
    adapter = outermost
    while adapter is not experts and adapter.parameter_name != name:
        adapter = adapter.base_layer
    if adapter is experts:
        return products
    first, second = (each.contiguous() for each in lora_factors(adapter))
    narrow = grouped_matmul(adapter.lora_dropout["default"](rows), first, ends)
    return products + grouped_matmul(narrow * adapter.scaling["default"], second, ends)


def _unwrapped(module: Any) -> Any:
    while hasattr(module, "parameter_name"):
        module = module.base_layer
    return module


def _is_fused(module: nn.Module) -> bool:
    """`has_gate` marks the modules that follow transformers' experts interface."""
    return "down_proj" in module._parameters and (hasattr(module, "has_gate") or _is_llama4(module))


def _is_llama4(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _inputs_come_first(experts: Any) -> bool:
    return _is_llama4(experts) or bool(experts.is_transposed)
