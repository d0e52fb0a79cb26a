"""Frozen linear layers in 4 bits (NF4), through bitsandbytes."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lmstream import phrases
from lmstream.device.device import is_out_of_memory
from lmstream.errors import InputError
from lmstream.imports import import_bitsandbytes
from lmstream.model.layers import layers_of
from lmstream.model.types import PreTrainedModel

NF4_BYTES = 0.516  # a weight's 4 bits, and its share of the scales


class NF4Linear(nn.Module):
    """A frozen linear layer that keeps its weight in 4 bits, and unpacks it for each matmul.

    Unlike bitsandbytes' Linear4bit, it follows autocast, and never repacks its weight for inference on a CPU.
    """

    def __init__(self, layer: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        bitsandbytes = import_bitsandbytes("lora.base=nf4")
        weight: Tensor = layer.weight if isinstance(layer, nn.Linear) else layer.weight.T  # GPT-2's Conv1D
        packed, self._quant_state = bitsandbytes.functional.quantize_4bit(
            weight.detach().to(device, dtype).contiguous(), quant_type="nf4", compress_statistics=True
        )
        self.out_features, self.in_features = weight.shape
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), layer.bias
        self._matmul = bitsandbytes.matmul_4bit

    def forward(self, inputs: Tensor) -> Tensor:
        kind = inputs.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else inputs.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        outputs: Tensor = self._matmul(inputs.to(dtype), self.weight.T, self._quant_state, bias=bias)
        return outputs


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
        and not name.endswith(".dt_proj")  # Mamba reads this weight without calling the layer
        and ".lora_" not in name
    }


def count_weights(weights: Iterable[Tensor]) -> int:
    """Counts elements. A byte of an NF4 weight holds two."""
    return sum(each.numel() * (2 if each.dtype == torch.uint8 else 1) for each in weights)
