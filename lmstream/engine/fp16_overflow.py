"""Finds the modules whose activations are too large for fp16, and runs those in fp32.

Models that were trained in bf16, such as Gemma 3 and T5, pass values far beyond 65,504 between their layers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.engine import Engine
from lmstream.engine.model.probe import PROBE_TEXTS, outputs_on, shortened

_LARGE = 2**14  # a quarter of fp16's range, as other texts and later steps reach further
_MOST_TOKENS = 128  # of each measured text
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)  # they are never called

Rows = Sequence[Sequence[int]]


class Fp32Modules:
    """The modules of a model in fp16 that compute in fp32. Their weights stay as they are held.

    A module with weights computes wholly in fp32. Any other, such as a layer that adds to the residual
    stream, only gets its input and its children's outputs in fp32, so that most products stay in fp16.
    Every process must make the same calls.
    """

    def __init__(self, engine: Engine, rows: Rows = ()) -> None:
        """Measures the model on a few fixed texts, and on the ids in `rows`."""
        self.names: list[str] = []
        self._engine = engine
        self._hooks = ExitStack()
        tokenizer = engine.task.spec.tokenizer.pretrained
        texts = [*(tokenizer(text)["input_ids"] for text in PROBE_TEXTS), *rows]
        self._rows = [shortened(ids, _MOST_TOKENS) for ids in texts]
        # The chunked loss reads the head's weight and never calls it, so it is in fp16 in any case.
        head = engine.model.get_output_embeddings()
        in_head = set(head.modules() if head else ())
        self._modules = {
            name: each
            for name, each in engine.model.named_modules()
            if each not in in_head and not isinstance(each, _CONTAINERS)
        }
        if not self._with_large_values():
            return
        if not (self._keep_if_finite(self._measure_in_fp32()) or self._keep_if_finite([])):
            raise InputError(
                f"{engine.task.spec.name} overflows in fp16, even with its largest activations in fp32",
                "set train.precision=fp32 (and not lora.base=fp16), or use bf16 on a GPU that has it",
            )

    def restore(self, names: Sequence[str]) -> None:
        """Takes up a checkpoint's choice, which was measured on other weights, unless it overflows now."""
        measured = self.names
        if list(names) != measured and not self._keep_if_finite(names):
            self._keep(measured)

    def describe(self) -> str | None:
        modules = phrases.count(len(self.names), "module")
        return f"{modules} in fp32, whose activations are too large for fp16" if self.names else None

    def _measure_in_fp32(self) -> list[str]:
        """In fp16, every value after the first overflow would be lost."""
        self._keep(list(self._modules))
        try:
            return self._with_large_values()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return []  # the family's code cannot mix the dtypes

    def _with_large_values(self) -> list[str]:
        """Names the modules that take or return a large value, and those that call them."""
        peaks: list[tuple[nn.Module, Tensor]] = []

        def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            states = (_hidden_states((args, kwargs)), _hidden_states(output))
            peaks.extend((module, each.abs().amax().float()) for each in states if each is not None)

        with ExitStack() as hooks:
            for module in self._modules.values():
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._run()
        values = torch.stack([peak for _, peak in peaks]).tolist()
        large = {module for (module, _), value in zip(peaks, values, strict=True) if not value < _LARGE}
        names = [name for name, each in self._modules.items() if large & {each, *_children(each)}]
        return self._engine.dist.broadcast(names)

    def _keep_if_finite(self, names: Sequence[str]) -> bool:
        self._keep(names)
        return not self._engine.dist.any(not self._run())

    def _run(self) -> bool:
        """Returns whether the model's outputs are finite."""
        engine = self._engine
        finite = []
        for ids in self._rows:
            tokens = torch.tensor([ids], device=engine.device.torch_device)
            with engine.inference(), engine.device.autocast():
                outputs = engine.parallel.wrap(partial(outputs_on, engine.model, tokens))()
            finite.append(outputs[0].amax().isfinite())  # a forbidden token may be at minus infinity
        return bool(torch.stack(finite).all())

    def _keep(self, names: Sequence[str]) -> None:
        self._hooks.close()
        self.names = [name for name in names if name in self._modules]
        chosen = [self._modules[name] for name in self.names]
        enter = self._hooks.enter_context
        for module in chosen:
            enter(module.register_forward_pre_hook(_input_to_fp32, with_kwargs=True, prepend=True))
        for child in {child for module in chosen for child in _children(module)}:
            enter(child.register_forward_hook(_output_to_fp32))
        kind = self._engine.device.torch_device.type
        for module in _outermost([each for each in chosen if _has_weights(each)]):
            enter(module.register_forward_pre_hook(_autocast_to(kind, torch.float32)))
            enter(module.register_forward_hook(_autocast_to(kind, torch.float16), always_call=True))
        if chosen and self._engine.parallel.shards > 1:
            # FSDP gathers the weights in fp16, and sampling runs without autocast.
            model = self._engine.model
            model.forward = torch.autocast(kind, torch.float16)(model.forward)
            self._hooks.callback(delattr, model, "forward")


def _hidden_states(values: Any) -> Tensor | None:
    """The first tensor of floats. A later one may be a mask, which is large on purpose."""
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return next((each for each in tensors if each.is_floating_point() and each.numel()), None)


def _children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children(child) if isinstance(child, _CONTAINERS) else [child]


def _has_weights(module: nn.Module) -> bool:
    """peft's wrapper counts too, so that its adapters compute as the module in it does."""
    return hasattr(module, "base_layer") or next(module.parameters(recurse=False), None) is not None


def _outermost(modules: Collection[nn.Module]) -> list[nn.Module]:
    inner = {each for module in modules for each in module.modules() if each is not module}
    return [each for each in modules if each not in inner]


def _to_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value


def _input_to_fp32(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if args:
        return (_to_fp32(args[0]), *args[1:]), kwargs
    return args, {name: _to_fp32(each) if name == "hidden_states" else each for name, each in kwargs.items()}


def _output_to_fp32(_module: nn.Module, _args: object, output: Any) -> Any:
    return (_to_fp32(output[0]), *output[1:]) if type(output) is tuple else _to_fp32(output)


def _autocast_to(kind: str, dtype: torch.dtype) -> Callable[..., None]:
    """A hook. Autocast to fp32 widens weights in fp16 for each product; turning it off would not."""

    def switch(*_: object) -> None:
        if torch.is_autocast_enabled(kind):
            torch.set_autocast_dtype(kind, dtype)

    hook: Callable[..., None] = torch.compiler.disable(switch)
    return hook
