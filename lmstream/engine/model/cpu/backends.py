"""The kernels of `train.cpu_kernels`, which win on some processors only, and the trial that picks them."""

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from lmstream.base import atomic, locks
from lmstream.data.cache import default_cache_folder
from lmstream.engine.model.cpu.attention import causal_attention

_MIN_MATMUL_SIZE = 1 << 24  # multiplications
_MARGIN = 1.1  # a kernel must be this much faster, so that noise does not choose it
_TRIES = 4


@contextmanager
def replacing_operators(key: str, with_keyset: bool = False, **kernels: Callable[..., Any]) -> Iterator[None]:
    """Registers kernels in torch's dispatcher, where the backward pass finds them too."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is being replaced
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=with_keyset)
    try:
        yield
    finally:
        library._destroy()


def _onednn_products() -> AbstractContextManager[None]:
    """torch multiplies fp32 matrices with MKL, which does not use AVX-512 on AMD's processors."""
    if not torch.backends.mkldnn.is_available():
        return nullcontext()
    original_mm = _original_kernel("mm")
    original_addmm = _original_kernel("addmm")
    original_addmm_ = _original_kernel("addmm_")

    def suits(left: Tensor, right: Tensor) -> bool:
        return left.dtype == torch.float32 and len(left) * right.numel() >= _MIN_MATMUL_SIZE

    def onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")

    def mm(keys: Any, left: Tensor, right: Tensor) -> Any:
        return onednn(left, right, None) if suits(left, right) else original_mm.call_boxed(keys, left, right)

    def addmm(keys: Any, bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        if not factors and bias.shape == right.shape[1:] and suits(left, right):
            return onednn(left, right, bias.contiguous())  # oneDNN ignores the strides of a bias
        return original_addmm.call_boxed(keys, bias, left, right, **factors)

    def addmm_(keys: Any, total: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
        if factors in ({}, {"beta": 0}) and suits(left, right):
            return (total.copy_ if factors else total.add_)(onednn(left, right, None))
        return original_addmm_.call_boxed(keys, total, left, right, **factors)

    return replacing_operators("CPU", with_keyset=True, mm=mm, addmm=addmm, addmm_=addmm_)


@cache
def _original_kernel(name: str) -> Any:
    return torch.library.get_kernel(f"aten::{name}", "CPU")


def _attention_from_products() -> AbstractContextManager[Any]:
    return patch.object(functional, "scaled_dot_product_attention", causal_attention)


BACKENDS = {"onednn": _onednn_products, "attention": _attention_from_products}


def fastest_backends() -> list[str]:
    """The first trial's answer is kept, since another might differ, and equal runs must choose alike."""
    machine = (torch.cpu.get_capabilities(), torch.get_num_threads(), torch.__version__, list(BACKENDS))
    path = default_cache_folder() / "cpu_kernels" / hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locks.locked(path.parent):
            with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
                return [name for name in BACKENDS if json.loads(path.read_bytes())[name]]
            atomic.write_file(path, json.dumps(_trial()))
            return [name for name, wins in _trial().items() if wins]
    return []  # no answer can be kept


@cache
def _trial() -> dict[str, bool]:
    """Times both passes of a linear layer and of attention, at sizes that keep the threads busy."""
    blocks = min(4, -(-torch.get_num_threads() // 2))

    def linear() -> Tensor:
        return functional.linear(_ones(blocks * 512, 768), _ones(768, 768))

    def attention() -> Tensor:
        query, key, value = (_ones(blocks, count, 512, 64) for count in (8, 2, 2))
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    return {
        name: _wins(BACKENDS[name], work) for name, work in [("onednn", linear), ("attention", attention)]
    }


def _ones(*shape: int) -> Tensor:
    return torch.ones(shape, requires_grad=True)


def _wins(backend: Callable[[], AbstractContextManager[Any]], forward: Callable[[], Tensor]) -> bool:
    def seconds(context: AbstractContextManager[Any]) -> float:
        with context, torch.enable_grad():
            started = time.perf_counter()
            output = forward()
            output.backward(output.detach())
            return time.perf_counter() - started

    tries = [(seconds(nullcontext()), seconds(backend())) for _ in range(_TRIES)]
    without, with_it = map(min, zip(*tries, strict=True))
    return bool(without > _MARGIN * with_it)
