"""Faster kernels for the CPU, in torch's dispatcher, so that no model's code has to change."""
# MERGED: """Changes to a loaded model that keep its function, and its weights' names."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import masking_utils

_LEVELS = 1 << 16  # of the random number that decides an element
_WORTHWHILE_PRODUCT = 1 << 24  # multiplications
_WORTHWHILE_WIDTH = 128  # under this, the way through Python costs more than these kernels save
_AT_ONCE = 1 << 19  # elements whose mask stays in the processor's cache
# Each is GELU's tanh approximation, spelt out in eight operations that all keep their inputs.
_SPELT_OUT_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


@contextmanager
def cpu_kernels(width: int) -> Iterator[None]:
    """For the passes of a model with hidden states so wide."""
    if width < _WORTHWHILE_WIDTH:
        yield
        return
    library, mm, addmm = torch.library.Library("aten", "IMPL"), _original("mm"), _original("addmm")

    def product(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _onednn(left, right, None) if _suits_onednn(left, right) else mm.call_boxed(keys, left, right)

    def affine(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        if not factors and bias.shape == right.shape[1:] and _suits_onednn(left, right):
            return _onednn(left, right, bias)
        return addmm.call_boxed(keys, bias, left, right, **factors)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        library.impl("dropout", _dropout, "AutogradCPU")
        if _is_amd():
            library.impl("mm", product, "CPU", with_keyset=True)
            library.impl("addmm", affine, "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _dropout(values: Tensor, rate: float, train: bool) -> Tensor:
    if not train or not rate:
        return values
    # From torch's generator, which training seeds and activation checkpointing rewinds.
    dropped: Tensor = _Dropout.apply(values, rate, int(torch.randint(1 << 62, ())))  # type: ignore[no-untyped-call]
    return dropped


class _Dropout(torch.autograd.Function):
    """Takes 16 random bits an element where torch takes 64, and keeps a seed where torch keeps a mask."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = (rate, seed)
        return _masked(values, rate, seed)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor, None, None]:
        return _masked(given, *ctx.mask), None, None


def _masked(values: Tensor, rate: float, seed: int) -> Tensor:
    bits, dropped = np.random.SFC64(seed), min(_LEVELS - 1, round(rate * _LEVELS))
    scale = np.float32(_LEVELS / (_LEVELS - dropped))
    masked = torch.empty_like(values, memory_format=torch.contiguous_format)
    for part, result in zip(values.reshape(-1).split(_AT_ONCE), masked.view(-1).split(_AT_ONCE), strict=True):
        drawn = bits.random_raw(math.ceil(len(part) / 4)).view(np.uint16)[: len(part)]
        torch.mul(part, torch.from_numpy((drawn >= dropped) * scale), out=result)
    return masked


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """On AMD's processors, torch's default, MKL, leaves AVX-512 unused and is slow on a transposed matrix."""
    if left.dtype != torch.float32 or len(left) * right.numel() < _WORTHWHILE_PRODUCT:
        return False
    return _has_avx512() or (left.is_contiguous() and right.T.is_contiguous())


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


@cache
def _original(name: str) -> Any:
    return torch.library.get_kernel(f"aten::{name}", "CPU")


@cache
def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkldnn.is_available()


@cache
def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def fuse_activations(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _SPELT_OUT_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def whole_rows() -> AbstractContextManager[None]:
    """Spares transformers its search for packed texts, for whose answer the host waits on the device."""
    return _masking_with("find_packed_sequence_indices", lambda *_, **__: None)


def masks_unread() -> AbstractContextManager[None]:
    """Stops transformers from reading each mask to see whether it is needed, which waits for the device."""
    return _masking_with("is_tracing", lambda mask=None: mask is not None)


@contextmanager
def _masking_with(function: str, replacement: Callable[..., Any]) -> Iterator[None]:
    original = getattr(masking_utils, function)
    setattr(masking_utils, function, replacement)
    try:
        yield
    finally:
        setattr(masking_utils, function, original)
