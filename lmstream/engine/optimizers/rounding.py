"""Stochastic rounding to half precision. Rounding to the nearest value would drop most small updates."""

import torch
from torch import Tensor

from lmstream.data.order import random_keys
from lmstream.engine.device.device import Device
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.optimizers.spec import embedding_weights

_NOISE_LENGTH = 65_537  # a prime, so that the rows of a matrix do not all get the same noise
_CHUNK = 32 * _NOISE_LENGTH  # the most elements that `rounded` copies at once
_LOW_BITS = {torch.bfloat16: 0xFFFF, torch.float16: 0x1FFF}  # those that each drops from an fp32 value


def rounding_noise(seed: int, device: Device) -> Tensor:
    """The random bits for one step. They are drawn on the host, so that every make of GPU rounds alike."""
    bits = random_keys(-(-_NOISE_LENGTH // 4), seed).view("<u2")[:_NOISE_LENGTH]
    return device.to_tensors({"noise": bits})["noise"].int()


def round_into(weight: Tensor, exact: Tensor, noise: Tensor) -> None:
    """Rounds each value of `exact` up or down, with chances that keep its mean. It overwrites `exact`."""
    if weight.dtype in _LOW_BITS:
        exact = exact.contiguous()
        bits = exact.view(torch.int32).view(-1)
        whole = len(bits) - len(bits) % len(noise)
        bits[:whole].view(-1, len(noise)).add_(noise)
        bits[whole:].add_(noise[: len(bits) - whole])
        bits.bitwise_and_(~_LOW_BITS[weight.dtype])
    weight.copy_(exact)


def rounded(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """A copy of a CPU tensor in half precision. A value that `dtype` can hold stays as it is."""
    noise = rounding_noise(seed, Device(exact.device, "fp32")) & _LOW_BITS[dtype]
    result = torch.empty(exact.shape, dtype=dtype)
    for part, source in zip(result.view(-1).split(_CHUNK), exact.reshape(-1).split(_CHUNK), strict=True):
        round_into(part, source.to(torch.float32, copy=True), noise)
    return result


def cast_matrices(model: PreTrainedModel) -> set[str]:
    """Names the matrices that autocast rounds in each pass. It leaves a table that is only looked up."""
    head = model.get_output_embeddings()
    tables = embedding_weights(model) - set(head.parameters() if head else ())
    return {name for name, each in model.named_parameters() if each.ndim > 1 and each not in tables}


def fits_bf16(weight: Tensor) -> bool:
    """Whether bf16 holds every value of an fp32 tensor exactly."""
    parts = weight.reshape(-1).view(torch.int32).split(_CHUNK)
    return not any((part & _LOW_BITS[torch.bfloat16]).any() for part in parts)


def dither(weight: Tensor, noise: Tensor) -> None:
    """Moves each value of an fp32 weight that `fits_bf16` to a random place among those that round to it.

    Autocast rounds to the nearest value, so it would hide every update until it had grown to half the gap
    between two values of bf16. From a random place, an update shows with a chance in proportion to its size.
    """
    offsets = (noise - 0x8000).clamp_(min=-0x7FFF).repeat(_CHUNK // _NOISE_LENGTH)
    for part in weight.view(-1).split(_CHUNK):
        part.view(torch.int32).add_(offsets[: len(part)] * (part != 0))
