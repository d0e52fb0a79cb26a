"""Makes attention on fake tensors allocate what a run's would, for packed texts, windows and long blocks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lmstream.engine.model.attention.long_attention import CHUNK_QUERIES, LONGEST_DENSE
from lmstream.engine.model.attention.varlen_attention import (
    LARGEST_HEAD,
    Function,
    TextBoundaries,
    attend,
    needs_mask,
    wrapping_attention,
    wrapping_masks,
)
from lmstream.engine.model.optional_kernels import OptionalKernel, optional_kernels, replacing
from lmstream.engine.model.types import PreTrainedModel

_DELTA_CHUNK = 64  # tokens, for each of which flash-linear-attention holds a state during a pass


@dataclass(frozen=True)
class FakeAttention:
    """Chooses for each call among variable-length attention, chunks of queries, and the model's own way."""

    implementation: str  # the model's own, by its name in transformers
    packed: bool
    on_cuda: bool
    has_flash_attention: bool
    dtype: torch.dtype

    @contextmanager
    def applied_to(self, model: PreTrainedModel) -> Iterator[None]:
        """It must enclose the backward pass too."""
        has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
        with ExitStack() as stack:
            if self.on_cuda:
                stack.enter_context(replacing((each, _delta_rule) for each in delta_rule_kernels(model)))
            if self.implementation == "sdpa" or (has_sinks and self.has_flash_attention):
                stack.enter_context(wrapping_masks(self.implementation, self._mask))
                stack.enter_context(wrapping_attention(self.implementation, self._attention))
            yield

    def _mask(self, original: Function, /, **given: Any) -> Any:
        """Leaves it to `_attention` to allocate the masks that a run may do without."""
        is_padded = given.get("attention_mask") is not None
        return original(**given) if is_padded and given["q_length"] <= LONGEST_DENSE else None

    def _attention(
        self,
        original: Function,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **options: Any,
    ) -> Any:
        batch, heads, length, size = query.shape
        window = options.get("sliding_window")
        is_masked = attention_mask is None and needs_mask(self.implementation, self.packed, window, length)
        suits_flash = self.has_flash_attention and size <= LARGEST_HEAD
        if is_masked and suits_flash and not options.get("softcap") and not options.get("dropout"):
            edges = torch.zeros(batch + 1, dtype=torch.int32)
            texts = TextBoundaries(edges, torch.empty(length, 0), self.dtype, window)
            return attend(query, key, value, texts, None, options.get("s_aux")), None
        holds_scores = self.on_cuda and heads != key.shape[1] and not self.has_flash_attention
        if length > LONGEST_DENSE and self.implementation == "sdpa" and (is_masked or holds_scores):
            return _in_chunks(query.to(self.dtype), key.to(self.dtype), value.to(self.dtype), window), None
        if is_masked:
            attention_mask = torch.ones(batch, 1, length, key.shape[2], dtype=torch.bool)
        return original(module, query, key, value, attention_mask, **options)


def delta_rule_kernels(model: PreTrainedModel) -> list[OptionalKernel]:
    """The model's functions that a plan for a GPU takes flash-linear-attention to compute."""
    return [each for each in optional_kernels(model) if each.name == "torch_chunk_gated_delta_rule"]


def _in_chunks(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Stands in for long_attention.py, which reads the values of a mask, and so cannot run here."""
    batch, heads, length, size = query.shape
    keys = min(length, CHUNK_QUERIES + (window or length))  # that the last chunk sees
    mask = batch * CHUNK_QUERIES * keys * (1 + query.itemsize)
    repeated = batch * heads * keys * (size + value.shape[-1]) * query.itemsize  # keys and values
    totals = 4 * (query.numel() + key.numel() + value.numel())
    needs = _Needs(saved=0, forward=mask + repeated + query.nbytes, backward=mask + 2 * repeated + totals)
    return needs.allocate((batch, length, heads, value.shape[-1]), query, key, value)


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, *, g: Tensor, beta: Tensor, **_: Any) -> Any:
    """The kernel saves a small matrix for each chunk, and computes the states again in the backward pass."""
    states = value.nbytes * key.shape[-1] // _DELTA_CHUNK
    products = key.nbytes + 2 * value.nbytes
    saved = beta.numel() * _DELTA_CHUNK * value.itemsize
    needs = _Needs(saved, forward=states + products, backward=2 * (states + products))
    return needs.allocate(value.shape, value, query.clone(), key.clone(), g, beta), None


@dataclass(frozen=True)
class _Needs:
    """The bytes that a kernel takes beside its inputs, which it saves, their gradients and its output."""

    saved: int
    forward: int
    backward: int

    def allocate(self, output_shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        output: Tensor = _Buffers.apply(self, output_shape, *inputs)  # type: ignore[no-untyped-call]
        return output


class _Buffers(torch.autograd.Function):
    """Allocates as a kernel does, and computes nothing."""

    @staticmethod
    def forward(ctx: Any, needs: _Needs, output_shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
        ctx.needs = needs
        ctx.save_for_backward(torch.empty(needs.saved, dtype=torch.uint8), *inputs)
        output = inputs[0].new_empty(output_shape)
        torch.empty(needs.forward, dtype=torch.uint8)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.empty_like(each) for each in ctx.saved_tensors[1:]]
        torch.empty(ctx.needs.backward, dtype=torch.uint8)
        return None, None, *gradients
