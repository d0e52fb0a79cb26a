"""The functions of a hybrid model that transformers hands to another package's GPU kernels, if it finds one.

transformers chooses once, on import. Its choice does not suit a CPU, a probe or a repeatable run.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import nn

from lmstream.engine.model.types import PreTrainedModel

Function = Callable[..., Any]

# By the name that is imported: the name of the package, and what to give `pip install`.
# The short convolution is left out, as torch's own is fast enough.
_WORTH_INSTALLING = {
    "fla": ("flash-linear-attention", "'lmstream[linear-attention]'"),
    "mamba_ssm": ("mamba-ssm", "mamba-ssm"),
}


@dataclass(frozen=True)
class OptionalKernel:
    """A function in a model's source file that has both a kernel and plain torch code."""

    source: ModuleType
    name: str
    package: str
    in_torch: Function
    chosen: Function  # by transformers

    @property
    def is_installed(self) -> bool:
        return self.chosen is not self.in_torch

    @property
    def current(self) -> Function:
        """What the model calls now."""
        function: Function = getattr(self.source, self.name)
        return function


def optional_kernels(model: nn.Module) -> list[OptionalKernel]:
    sources = sorted({type(each).__module__ for each in model.modules()})
    return [kernel for name in sources if name.startswith("transformers.") for kernel in _kernels_in(name)]


@contextmanager
def replacing(replacements: Iterable[tuple[OptionalKernel, Function]]) -> Iterator[None]:
    """Has the models call other functions in place of these kernels."""
    with ExitStack() as stack:
        for kernel, function in replacements:
            stack.callback(setattr, kernel.source, kernel.name, kernel.current)
            setattr(kernel.source, kernel.name, function)
        yield


def torch_kernels(model: nn.Module) -> AbstractContextManager[None]:
    """Runs the plain torch code. The kernels round to TF32, and transformers 5.17 gives them CPU tensors."""
    return replacing((each, each.in_torch) for each in optional_kernels(model) if each.is_installed)


def suitable_kernels(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Runs the plain torch code in place of those kernels that do not suit this run."""
    installed = (each for each in optional_kernels(model) if each.is_installed)
    return replacing((each, each.in_torch) for each in installed if _obstacle(model, each.package))


def slow_kernel_warnings(model: PreTrainedModel) -> Iterator[str]:
    """For a model on a GPU: which of its layers run without their kernels, and why."""
    installed = {each.package: each.is_installed for each in optional_kernels(model)}
    for package in sorted(installed.keys() & _WORTH_INSTALLING):
        name, requirement = _WORTH_INSTALLING[package]
        if installed[package]:
            cause = _obstacle(model, package)
        elif find_spec(package):
            cause = f'cannot be loaded; `python -c "import {package}.ops"` shows why'
        else:
            cause = f"is not installed: pip install {requirement}"
        if cause:
            yield (
                "the model's recurrent layers run as plain torch code, so steps can take twice as long or"
                f" more, and need more memory: {name} {cause}"
            )


def _obstacle(model: PreTrainedModel, package: str) -> str | None:
    if model.device.type != "cuda":
        return "needs a CUDA device"
    if torch.are_deterministic_algorithms_enabled():
        return "tunes its kernels by timing them, which train.deterministic=true forbids"
    failures: dict[str, str] = getattr(model, "failed_kernels", {})
    return failures.get(package)


@cache
def _kernels_in(module: str) -> list[OptionalKernel]:
    """transformers keeps both functions only in the closure of `use_kernel_func_from_hub_with_fallback`."""
    source, kernels = sys.modules[module], []
    for name, value in vars(source).items():
        if isinstance(value, nn.Module):  # the `kernels` package wraps the function in a module
            value = _closure(type(value).forward).get("func")
        closure = _closure(value)
        if {"package", "torch_function", "implementation"} <= closure.keys():
            functions = closure["torch_function"], closure["implementation"]
            kernels.append(OptionalKernel(source, name, closure["package"], *functions))
    return kernels


def _closure(function: object) -> dict[str, Any]:
    is_closure = inspect.isfunction(function) and function.__closure__
    return dict(inspect.getclosurevars(function).nonlocals) if is_closure else {}  # type: ignore[arg-type]
