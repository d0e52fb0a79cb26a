"""Models that are published in MXFP4 or FP8 are trained, saved and exported in bf16."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lmstream.errors import InputError

DEQUANTIZED_FROM = "lmstream_dequantized_from"  # a config.json entry that names the base model's format

_METHODS = ("mxfp4", "fp8")
_SCALE = re.compile(r"(_scales|_scale_inv|activation_scale|\.qscale_\w+)$")
_BLOCK_SCALE = "_scale_inv"


def without_quantization(config: PreTrainedConfig) -> PreTrainedConfig:
    """Returns the config of the model as it is once dequantized. Other formats stay as they are."""
    if (method := _method(_quantization(config))) not in _METHODS:
        return config
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    config.dtype = torch.bfloat16
    setattr(config, DEQUANTIZED_FROM, method.upper())
    return config


def dequantizing(config: PreTrainedConfig, stored: PreTrainedConfig) -> PreTrainedConfig:
    """Returns a config with which `from_pretrained` dequantizes the files whose own config is `stored`."""
    config = copy.deepcopy(config)
    config.quantization_config = _quantization(stored) | {"dequantize": True}
    return config


def is_quantized(config: PreTrainedConfig) -> bool:
    return bool(_quantization(config))


def check_not_quantized(name: str, config: PreTrainedConfig) -> None:
    if quantization := _quantization(config):
        raise InputError(
            f"{name} is already quantized, with {_method(quantization)}",
            "set model.name to the model that it was made from; lora.base=nf4 holds that in 4 bits",
        )


def dequantized_headers(headers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Given a quantized model's tensors on the meta device, returns those that dequantizing makes of them."""
    found = {}
    for name, each in headers.items():
        # DeepSeek calls the scale of `x.weight` just `x.scale`.
        scaled = headers.get(f"{name.removesuffix('scale')}weight")
        if _SCALE.search(name) or (scaled is not None and scaled.element_size() == 1):
            continue
        if name.endswith("_blocks"):  # MXFP4: a transposed matrix, in groups of two values a byte
            *experts, columns, groups, size = each.shape
            name, each = name.removesuffix("_blocks"), each.new_empty(*experts, 2 * groups * size, columns)
        elif each.dtype == torch.int8:  # FP4: two values a byte
            each = each.new_empty(*each.shape[:-1], 2 * each.shape[-1])
        is_packed = each.element_size() == 1 and each.dtype != torch.bool
        found[name] = each.to(torch.bfloat16) if is_packed else each
    return found


def dequantize_tensor(name: str, stored: Mapping[str, Tensor], config: PreTrainedConfig) -> Tensor | None:
    """Dequantizes a tensor that transformers does not load. Returns None if it is not in plain FP8."""
    tensor, scales = stored.get(name), stored.get(name + _BLOCK_SCALE)
    if tensor is not None and (tensor.element_size() > 1 or tensor.dtype == torch.bool):
        return tensor
    if tensor is None or scales is None or not (tensor.is_floating_point() and scales.is_floating_point()):
        return None
    scales = scales.float()
    if scales.numel() > 1:
        rows, columns = _quantization(config).get("weight_block_size") or (1, 1)
        scales = scales.repeat_interleave(rows, -2)[..., : tensor.shape[-2], :]
        scales = scales.repeat_interleave(columns, -1)[..., : tensor.shape[-1]]
    return (tensor.float() * scales).to(torch.bfloat16)


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def _method(quantization: Mapping[str, Any]) -> str:
    return str(quantization.get("quant_method", "bitsandbytes"))
