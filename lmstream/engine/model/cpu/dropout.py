"""Dropout that uses 16 random bits for an element, not torch's 64, and saves a seed, not a mask."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 1 << 16  # values of the random number that decides whether an element is dropped
_CHUNK = 1 << 19  # elements masked at a time, so that the mask stays in the CPU's cache


def dropout(values: Tensor, rate: float, train: bool) -> Any:
    if not train or not rate:
        return values
    if rate == 1:
        return values * 0
    return _Dropout.apply(values, rate, new_seed())  # type: ignore[no-untyped-call]


def new_seed() -> int:
    """It comes from torch's generator, which training seeds and activation checkpointing rewinds."""
    return int(torch.randint(1 << 62, ()))


def next_mask(bits: np.random.SFC64, like: Tensor, rate: float) -> Tensor:
    """Returns the factor of each element: 0 if it is dropped, or else the one that keeps the mean."""
    dropped = min(_LEVELS - 1, round(rate * _LEVELS))
    random = bits.random_raw(math.ceil(like.numel() / 4)).view(np.uint16)[: like.numel()]
    return torch.from_numpy((random >= dropped) * np.float32(_LEVELS / (_LEVELS - dropped))).view(like.shape)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = (rate, seed)
        return _masked(values, rate, seed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _masked(grad_output, *ctx.mask), None, None


def _masked(values: Tensor, rate: float, seed: int) -> Tensor:
    bits = np.random.SFC64(seed)
    masked = torch.empty_like(values, memory_format=torch.contiguous_format)
    for part, result in zip(values.reshape(-1).split(_CHUNK), masked.view(-1).split(_CHUNK), strict=True):
        torch.mul(part, next_mask(bits, part, rate), out=result)
    return masked
