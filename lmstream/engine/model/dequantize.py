"""Models that are published in MXFP4 or FP8 are trained, saved and exported in bf16."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from lmstream.base.errors import InputError

DEQUANTIZED_FROM = "lmstream_dequantized_from"  # a config.json entry that names the base model's format

_METHODS = ("mxfp4", "fp8")
BLOCK_SCALE = "_scale_inv"
_SCALES = ("_scales", BLOCK_SCALE, "activation_scale")
_USE_ORIGINAL = "set model.name to the model that it was made from; lora.base=nf4 holds that in 4 bits"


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
        raise InputError(f"{name} is already quantized, with {_method(quantization)}", _USE_ORIGINAL)


def dequantized_headers(model: str, headers: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Given a quantized model's tensors on the meta device, returns those that dequantizing makes of them."""
    found = {}
    for name, each in headers.items():
        if name.endswith(_SCALES):
            continue
        if name.endswith("_blocks"):  # MXFP4: a transposed matrix, in groups of two values a byte
            *experts, columns, groups, size = each.shape
            shape = (*experts, 2 * groups * size, columns)
            found[name.removesuffix("_blocks")] = each.new_empty(shape, dtype=torch.bfloat16)
        elif not _is_packed(each):
            found[name] = each
        elif each.is_floating_point() and name + BLOCK_SCALE in headers:
            found[name] = each.to(torch.bfloat16)
        else:  # transformers would load it without its scale, in silence
            cause = f"{name} is not in FP8 with a {name}{BLOCK_SCALE} beside it"
            raise InputError(f"{model} is quantized in a form that cannot be undone: {cause}", _USE_ORIGINAL)
    return found


def dequantize_tensor(name: str, stored: Mapping[str, Tensor], config: PreTrainedConfig) -> Tensor | None:
    """Dequantizes a tensor that transformers does not load. Returns None for one in MXFP4."""
    tensor = stored.get(name)
    if tensor is None or not _is_packed(tensor):
        return tensor
    scales = stored[name + BLOCK_SCALE]
    scales = (scales - 127.0).exp2() if scales.dtype == torch.uint8 else scales.float()  # bytes are exponents
    if scales.numel() > 1:
        rows, columns = _quantization(config).get("weight_block_size") or (1, 1)
        scales = scales.repeat_interleave(rows, -2)[..., : tensor.shape[-2], :]
        scales = scales.repeat_interleave(columns, -1)[..., : tensor.shape[-1]]
    return (tensor.float() * scales).to(torch.bfloat16)


def _is_packed(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.dtype != torch.bool


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    return dict(next(filter(None, found), {}))


def _method(quantization: Mapping[str, Any]) -> str:
    return str(quantization.get("quant_method", "bitsandbytes"))
