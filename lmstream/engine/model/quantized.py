"""Frozen linear layers and fused experts in 4 bits (NF4), through bitsandbytes."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.imports import import_bitsandbytes
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.model.experts import as_right_operand, compute_dtype, fused_experts, grouped_matmul
from lmstream.engine.model.layers import layers_of, uncalled_linears
from lmstream.engine.model.nf4 import BLOCK_SIZE, quantize_nf4
from lmstream.engine.model.types import PreTrainedModel

NF4_BYTES = 0.516  # a weight's 4 bits, and its share of the scales
MOST_AT_ONCE = 1 << 30  # elements for one kernel of bitsandbytes, which counts them in 32 bits


class NF4Linear(nn.Module):
    """A frozen linear layer that keeps its weight in 4 bits, and unpacks it for each matmul.

    Unlike bitsandbytes' Linear4bit, it follows autocast, and never repacks its weight for inference on a CPU.
    """

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        weight: Tensor = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # GPT-2's Conv1D
        packed, self._quant_state = _quantize(weight, dtype, device)
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), layer.bias
        bitsandbytes = import_bitsandbytes("lora.base=nf4")
        self._matmul = bitsandbytes.matmul_4bit
        self._dequantize = bitsandbytes.functional.dequantize_4bit

    def unpack(self) -> Tensor:
        """Returns the matrix as (outputs, inputs)."""
        matrix: Tensor = self._dequantize(self.weight, self._quant_state)
        return matrix

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = compute_dtype(inputs)
        bias = None if self.bias is None else self.bias.to(dtype)
        outputs: Tensor = self._matmul(inputs.to(dtype), self.weight.T, self._quant_state, bias=bias)
        return outputs


class NF4Experts:
    """One frozen tensor of fused experts in 4 bits. It is unpacked for each product, and freed after it."""

    def __init__(self, experts: Any, name: str, dtype: torch.dtype, device: torch.device) -> None:
        """Replaces the tensor `name` of the module `experts` by its packed bytes."""
        weight = getattr(experts, name)
        parts = weight.split(max(1, MOST_AT_ONCE // weight[0].numel()))
        packed, self._states = zip(
            *(_quantize(each.flatten(0, 1), dtype, device) for each in parts), strict=True
        )
        self._sizes = [len(each) for each in packed]
        self._experts = experts
        self._name = name
        self._shape = weight.shape
        self._dequantize = import_bitsandbytes("lora.base=nf4").functional.dequantize_4bit
        setattr(experts, name, nn.Parameter(torch.cat(packed), requires_grad=False))
        vars(experts).setdefault("nf4_tensors", {})[name] = self

    def unpack(self) -> Tensor:
        """Returns the matrices as (experts, inputs, outputs)."""
        packed = getattr(self._experts, self._name).split(self._sizes)
        parts = [self._dequantize(*each) for each in zip(packed, self._states, strict=True)]
        whole = torch.cat(parts) if len(parts) > 1 else parts[0]
        return as_right_operand(self._experts, whole.view(self._shape))

    def multiply(self, rows: Tensor, ends: Tensor) -> Any:
        return _NF4GroupedMatmul.apply(rows, ends, self)  # type: ignore[no-untyped-call]


class _NF4GroupedMatmul(torch.autograd.Function):
    """Unpacks again in the backward pass, where autograd would keep every layer's experts unpacked."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ends: Tensor, weight: NF4Experts) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(ends)
        return grouped_matmul(rows, weight.unpack(), ends)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        [ends] = ctx.saved_tensors  # activation checkpointing recomputes the layer here, so unpack afterwards
        return grouped_matmul(grad_output, ctx.weight.unpack().mT, ends), None, None


def _quantize(weight: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the packed bytes, and the scales that unpack them to `dtype`."""
    functional = import_bitsandbytes("lora.base=nf4").functional
    weight = weight.detach().to(device, dtype).contiguous()
    if device.type == "cpu" and weight.numel() % BLOCK_SIZE == 0:
        return quantize_nf4(weight, functional)
    return functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)


def check_bitsandbytes(setting: str, device: torch.device) -> None:
    """Runs one kernel, because bitsandbytes imports without error even if it has none for this CUDA."""
    quantize, values = (
        import_bitsandbytes(setting).functional.quantize_blockwise,
        torch.ones(256, device=device),
    )
    try:
        quantize(values)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{setting} needs bitsandbytes, which cannot run on {device}: {phrases.first_line(error)}",
            "`python -m bitsandbytes` says what it lacks",
        ) from error


def quantizable_layers(model: PreTrainedModel, in_fp32: Collection[str]) -> dict[str, Any]:
    """The layers' frozen linear modules, by name, without routers, shared weights and `in_fp32`."""
    config = model.config.get_text_config()
    inside = {id(each) for layer in layers_of(model) for each in layer.modules()}
    inside -= {id(each) for layer in uncalled_linears(model) for each in layer.modules()}
    experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    users = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: each
        for name, each in model.named_modules()
        if id(each) in inside
        and type(each).__name__ in ("Linear", "Conv1D", "FalconLinear")
        and not any(weight.requires_grad for weight in each.parameters())
        and users[id(each.weight)] == 1
        and f"{name}.weight" not in in_fp32
        and not (name.endswith(("gate", "router")) and len(each.weight) == experts)
        and not name.endswith(".dt_proj")  # in any family: it is small, and sets the step of a recurrence
        and ".lora_" not in name
    }


def quantizable_experts(model: PreTrainedModel, in_fp32: Collection[str]) -> dict[str, nn.Parameter]:
    """The frozen tensors of fused experts, by name, without shared ones, packed ones and `in_fp32`."""
    stacked = {id(each) for experts in fused_experts(model) for each in experts.weights.values()}
    users = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    return {
        name: each
        for name, each in model.named_parameters()
        if id(each) in stacked
        and each.is_floating_point()
        and not each.requires_grad
        and users[id(each)] == 1
        and name not in in_fp32
    }


def count_weights(weights: Iterable[Tensor]) -> int:
    """Counts elements. A byte of an NF4 weight holds two."""
    return sum(each.numel() * (2 if each.dtype == torch.uint8 else 1) for each in weights)
