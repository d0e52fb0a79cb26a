"""Speeds up a model without editing its code: CPU kernels, a fused GELU, and fewer GPU syncs."""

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

_LEVELS = 1 << 16  # values of the 16-bit random number that decides whether an element is dropped
_MIN_MATMUL_SIZE = 1 << 24  # multiplications
_MIN_WIDTH = 128  # for narrower models, the Python overhead costs more than these kernels save
_CHUNK = 1 << 19  # elements masked at a time, so that the mask stays in the CPU's cache
# These modules compute GELU's tanh approximation in eight operations, which all save their inputs.
_UNFUSED_GELUS = ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation", "BloomGelu")


@contextmanager
def cpu_kernels(width: int) -> Iterator[None]:
    """Registers faster dropout and matmul kernels in torch's dispatcher, for a hidden size of `width`."""
    if width < _MIN_WIDTH:
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    mm, addmm = _original_kernel("mm"), _original_kernel("addmm")

    def fast_mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        return _onednn(left, right, None) if _suits_onednn(left, right) else mm.call_boxed(keys, left, right)

    def fast_addmm(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        if not factors and bias.shape == right.shape[1:] and _suits_onednn(left, right):
            return _onednn(left, right, bias)
        return addmm.call_boxed(keys, bias, left, right, **factors)

    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced
        library.impl("dropout", _dropout, "AutogradCPU")
        if _is_amd():
            library.impl("mm", fast_mm, "CPU", with_keyset=True)
            library.impl("addmm", fast_addmm, "CPU", with_keyset=True)
    try:
        yield
    finally:
        library._destroy()


def _dropout(values: Tensor, rate: float, train: bool) -> Tensor:
    if not train or not rate:
        return values
    # The seed comes from torch's generator, which training seeds and activation checkpointing rewinds.
    dropped: Tensor = _Dropout.apply(values, rate, int(torch.randint(1 << 62, ())))  # type: ignore[no-untyped-call]
    return dropped


class _Dropout(torch.autograd.Function):
    """Dropout that uses 16 random bits for an element, not torch's 64, and saves a seed, not a mask."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, rate: float, seed: int) -> Tensor:
        ctx.mask = (rate, seed)
        return _apply_dropout(values, rate, seed)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _apply_dropout(grad_output, *ctx.mask), None, None


def _apply_dropout(values: Tensor, rate: float, seed: int) -> Tensor:
    bits, dropped = np.random.SFC64(seed), min(_LEVELS - 1, round(rate * _LEVELS))
    scale = np.float32(_LEVELS / (_LEVELS - dropped))
    masked = torch.empty_like(values, memory_format=torch.contiguous_format)
    for part, result in zip(values.reshape(-1).split(_CHUNK), masked.view(-1).split(_CHUNK), strict=True):
        random = bits.random_raw(math.ceil(len(part) / 4)).view(np.uint16)[: len(part)]
        torch.mul(part, torch.from_numpy((random >= dropped) * scale), out=result)
    return masked


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether oneDNN beats MKL, which on AMD CPUs skips AVX-512 and is slow on a transposed matrix."""
    if left.dtype != torch.float32 or len(left) * right.numel() < _MIN_MATMUL_SIZE:
        return False
    return _has_avx512() or (left.is_contiguous() and right.T.is_contiguous())


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


@cache
def _original_kernel(name: str) -> Any:
    return torch.library.get_kernel(f"aten::{name}", "CPU")


@cache
def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkldnn.is_available()


@cache
def _has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def fuse_activations(model: nn.Module) -> None:
    """Replaces hand-written GELU modules by `nn.GELU`. The function and the weights' names stay the same."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in _UNFUSED_GELUS:
                setattr(parent, name, nn.GELU(approximate="tanh"))


def skip_packing_check() -> AbstractContextManager[None]:
    """Stops transformers from searching the inputs for packed sequences, which forces a GPU sync."""
    return _patch_masking_utils("find_packed_sequence_indices", lambda *_, **__: None)


def skip_mask_checks() -> AbstractContextManager[None]:
    """Stops transformers from reading each attention mask to see if it is needed, which forces a GPU sync."""
    return _patch_masking_utils("is_tracing", lambda mask=None: mask is not None)


@contextmanager
def _patch_masking_utils(function: str, replacement: Callable[..., Any]) -> Iterator[None]:
    original = getattr(masking_utils, function)
    setattr(masking_utils, function, replacement)
    try:
        yield
    finally:
        setattr(masking_utils, function, original)
