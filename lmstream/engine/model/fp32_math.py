"""Runs a model in fp32 though its weights are in half precision, without holding them all in fp32."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lmstream.engine.model.optional_kernels import torch_kernels

_CHUNK = 1 << 21  # the most elements of a linear layer's weight that are in fp32 at once
# These say something about a weight without reading its values.
_METADATA = {
    "__get__",
    "__set__",
    "__len__",
    "__hash__",
    "size",
    "dim",
    "numel",
    "stride",
    "is_floating_point",
}
_VIEWS = (Tensor.T, Tensor.mT, Tensor.data)


@contextmanager
def fp32_math(model: nn.Module, held: Mapping[str, torch.dtype] | None = None) -> Iterator[None]:
    """For checks that compare a model's outputs closely, which half-precision arithmetic would drown.

    `held` gives dtypes to round the weights to first, by name, so as to compute what a run computed.
    """
    weights = {name: each for name, each in model.named_parameters() if each.is_floating_point()}
    dtypes = {id(each): (held or {}).get(name, torch.float32) for name, each in weights.items()}
    is_fp32 = {*dtypes.values(), *(each.dtype for each in weights.values())} <= {torch.float32}
    with torch_kernels(model), _without_cudnn(), nullcontext() if is_fp32 else _Upcast(dtypes):
        yield


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """Its convolutions round to TF32 by default, whatever is set for matrix products."""
    before = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


class _Upcast(TorchFunctionMode):
    """Replaces each weight by an fp32 copy, for the length of one operation."""

    def __init__(self, dtypes: Mapping[int, torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes  # to round to first, by the weight's id

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, attribute = kwargs or {}, getattr(func, "__self__", None)
        if attribute is Tensor.dtype and id(args[0]) in self._dtypes:
            return torch.float32
        if getattr(func, "__name__", "") in _METADATA and not any(attribute is each for each in _VIEWS):
            return func(*args, **kwargs)
        if func is functional.embedding and len(args) > 1 and id(args[1]) in self._dtypes:
            return func(*args, **kwargs).to(self._dtypes[id(args[1])]).float()
        if func is functional.linear and not kwargs and id(args[1]) in self._dtypes and args[1].ndim == 2:
            return self._linear(*args)
        return func(*map(self._read, args), **{name: self._read(each) for name, each in kwargs.items()})

    def _read(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._read, value))
        return value.to(self._dtypes[id(value)]).float() if id(value) in self._dtypes else value

    def _linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = weight.split(max(1, _CHUNK // max(1, weight.shape[1])))
        outputs = torch.cat([inputs @ part.to(self._dtypes[id(weight)]).float().T for part in parts], -1)
        return outputs if bias is None else outputs.add_(self._read(bias))
