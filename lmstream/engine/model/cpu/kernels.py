"""Finds the parts of a model that have a faster form on a CPU, and swaps them in for the length of a pass."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter
from typing import Any, Self
from unittest.mock import patch

from torch import nn

from lmstream.engine.device.device import Device
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.model.cpu.backends import BACKENDS, fastest_backends, replacing_operators
from lmstream.engine.model.cpu.dropout import dropout
from lmstream.engine.model.cpu.elementwise import rms_norm, rotate
from lmstream.engine.model.cpu.projections import adapted_linear, gated_mlp, is_hooked, is_projection
from lmstream.engine.model.cpu.recomputing import saving_recipes
from lmstream.engine.model.layers import hidden_size
from lmstream.engine.model.tiling import has_own_forward
from lmstream.engine.model.types import PreTrainedModel

_MIN_WIDTH = 128  # for narrower models, the Python overhead costs more than these kernels save
_ACTIVATIONS = ("SiLU", "SiLUActivation", "GELU", "GELUActivation", "GELUTanh")


@dataclass(frozen=True)
class CpuKernels:
    """What a model's passes use in place of torch's and transformers' own code. By default, nothing."""

    model: PreTrainedModel | None = None
    backends: list[str] | None = None  # train.cpu_kernels; None unless the model computes in fp32

    @classmethod
    def of(cls, model: PreTrainedModel, device: Device, asked: list[str] | str, dist: DistContext) -> Self:
        if not device.is_cpu or (asked == "auto" and hidden_size(model) < _MIN_WIDTH):
            return cls()
        if device.precision != "fp32" or any(each.itemsize == 2 for each in model.parameters()):
            return cls(model)
        return cls(model, dist.run_on_main(fastest_backends) if isinstance(asked, str) else asked)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """It must enclose the backward pass too."""
        with ExitStack() as stack:
            if self.model:
                stack.enter_context(replacing_operators("AutogradCPU", dropout=dropout))
            if self.model and self.backends is not None:
                stack.enter_context(saving_recipes())
                for name in self.backends:
                    stack.enter_context(BACKENDS[name]())
                for owner, name, replacement in _replacements(self.model):
                    stack.enter_context(patch.object(owner, name, replacement))
            yield


def _replacements(model: PreTrainedModel) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    """It looks anew in each pass, since hooks and tiles come and go."""
    for module in model.modules():
        if (forward := _leaner_forward(module)) and not has_own_forward(module):
            yield module, "forward", partial(_by_position, forward, module)
    code: Any
    for code in {sys.modules.get(type(each).__module__) for each in model.modules()}:
        if all(
            _is_llamas(getattr(code, name, None), name) for name in ("apply_rotary_pos_emb", "rotate_half")
        ):
            yield code, "apply_rotary_pos_emb", partial(rotate, code.apply_rotary_pos_emb)


def _by_position(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Families have their own names for a module's one input."""
    return forward(*args, *kwargs.values())


def _leaner_forward(module: Any) -> Callable[..., Any] | None:
    forward = getattr(type(module), "forward", None)
    if _is_llamas(forward, "LlamaRMSNorm.forward") and module.weight.ndim == 1:
        return rms_norm
    if _is_llamas(forward, "LlamaMLP.forward"):
        is_plain = all(map(is_projection, (module.gate_proj, module.up_proj, module.down_proj)))
        return gated_mlp if is_plain and _is_function(module.act_fn) else None
    return adapted_linear if hasattr(module, "lora_A") and is_projection(module) else None


def _is_function(activation: Any) -> bool:
    """Whether it can be computed again in the backward pass. One with weights would get no gradient."""
    is_known = type(activation).__name__ in _ACTIVATIONS
    return is_known and not getattr(activation, "inplace", False) and not is_hooked(activation)


@cache
def _is_llamas(function: Any, name: str) -> bool:
    """Whether it has the bytecode of Llama's function, which most families copy.

    A trial on some input would miss a clamp that acts on large values only, or dropout.
    """
    from transformers.models.llama import modeling_llama

    llamas = _unwrapped(attrgetter(name)(modeling_llama))
    is_unpatched = getattr(llamas, "__globals__", None) is vars(modeling_llama)
    return is_unpatched and _code(_unwrapped(function)) == _code(llamas)


def _unwrapped(function: Any) -> Any:
    """The `kernels` package wraps some functions in modules, which all have the same bytecode."""
    if isinstance(function, nn.Module):
        return inspect.getclosurevars(function.forward).nonlocals.get("func")
    return function


def _code(function: Any) -> object:
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    constants = [each for each in code.co_consts if each is not None and each != function.__doc__]
    return code.co_code, code.co_names, constants, function.__defaults__
