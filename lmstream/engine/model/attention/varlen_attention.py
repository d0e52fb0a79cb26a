"""Variable-length flash attention on CUDA, for packed texts, sliding windows and attention sinks.

transformers would give these a mask of tokens by tokens, which flash attention cannot take. Here the "mask"
that the model hands to its layers is a list of boundaries. varlen_probe.py decides which masks it replaces.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers import masking_utils

from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.model.attention.long_attention import selects_all

Function = Callable[..., Any]

LARGEST_HEAD = 256
_HEAD_MULTIPLE = 8
_MOST_TEXTS = 65535  # the kernel's grid has a row for each
# torch 2.11 takes grouped queries without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class OpaqueMask:
    """A stand-in for a mask. A model can only hand it on to its attention function."""

    def __getitem__(self, index: Any) -> Self:
        if not selects_all(index):
            raise TypeError("the model needs a part of its mask")
        return self


@dataclass(frozen=True, eq=False)
class TextBoundaries(OpaqueMask):
    """Stands in for the causal mask of a batch whose rows are laid end to end."""

    cu_seqlens: Tensor  # where each text starts, and then the number of tokens
    # An empty tensor as long as the longest text. torch.compile would compile anew for each value of an int.
    longest: Tensor
    dtype: torch.dtype  # to compute in
    window: int | None  # the tokens that a query sees, itself included

    @classmethod
    def of(cls, positions: NDArray[np.int64], window: int | None, device: Device) -> Self:
        """Built from the host's copy of the position ids, so that nothing waits for the GPU."""
        edges = np.append(np.flatnonzero(positions == 0), positions.size)
        cu_seqlens = device.to_tensors({"edges": edges})["edges"].int()
        # A size of 1 would get a compilation of its own.
        longest = cu_seqlens.new_empty(max(2, int(positions.max()) + 1), 0)
        for each in (cu_seqlens, longest):
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return cls(cu_seqlens, longest, DTYPES[device.precision], window)


@dataclass(frozen=True)
class VarlenAttention:
    """Which of a model's masks are replaced by boundaries. By default, none."""

    implementation: str = "sdpa"  # the model's own, by its name in transformers
    windows: frozenset[int | None] = frozenset()  # of the masks to replace; None is that of full attention
    summary: str | None = None  # for the plan of a run
    fault: str | None = None  # why the kernel is not used, though it should serve this model

    def masks(self, positions: NDArray[np.int64] | None, device: Device) -> AbstractContextManager[None]:
        """For one forward pass. `positions` are its position ids, if it packs texts."""
        if not self.windows or (positions is not None and (positions == 0).sum() > _MOST_TEXTS):
            return nullcontext()
        return wrapping_masks(self.implementation, partial(self._mask, positions, device))

    def kernel(self) -> AbstractContextManager[None]:
        """It must enclose the backward pass too, which repeats layers under activation checkpointing."""
        return wrapping_attention(self.implementation, _attention) if self.windows else nullcontext()

    def _mask(
        self, positions: NDArray[np.int64] | None, device: Device, original: Function, /, **given: Any
    ) -> Any:
        window, length = given.get("local_size"), given["q_length"]
        if (
            window not in self.windows
            or given.get("attention_mask") is not None  # padding
            or not needs_mask(self.implementation, positions is not None, window, length)
        ):
            return original(**given)
        if positions is None:
            positions = np.broadcast_to(np.arange(length), (given["batch_size"], length))
        return TextBoundaries.of(positions, window, device)


def needs_mask(implementation: str, packed: bool, window: int | None, length: int) -> bool:
    """If not, SDPA gets `is_causal`, and picks the fastest kernel itself."""
    return packed or implementation != "sdpa" or (window is not None and window <= length)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    texts: TextBoundaries,
    scale: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Takes (batch, heads, tokens, size) and returns (batch, tokens, heads, size), as transformers does."""
    batch, heads, length, size = query.shape
    value_size = value.shape[-1]
    scale = size**-0.5 if scale is None else scale
    # The kernel takes one head size. Zeros change no score.
    padded = -(-max(size, value_size) // _HEAD_MULTIPLE) * _HEAD_MULTIPLE
    query, key, value = (_end_to_end(each, padded, texts.dtype) for each in (query, key, value))
    output, lse = _flash(query, key, value, texts, scale)
    if sinks is not None:  # a sink is one more score in each softmax, with no value
        kept = torch.sigmoid(_differentiable(lse, query, key, texts, scale) - sinks.float())
        output = output * kept[..., None].to(output.dtype)
    return output.view(batch, length, heads, padded)[..., :value_size].contiguous()


def _end_to_end(states: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    states = states.transpose(1, 2).to(dtype)
    if states.shape[-1] < size:
        states = functional.pad(states, (0, size - states.shape[-1]))
    return states.contiguous().flatten(0, 1)


def _flash(
    query: Tensor, key: Tensor, value: Tensor, texts: TextBoundaries, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp of each query's scores, by token and head."""
    edges, longest = texts.cu_seqlens, texts.longest.shape[0]
    earlier = -1 if texts.window is None else texts.window - 1
    options: dict[str, Any] = {"scale": scale, "window_size": (earlier, 0), **_GROUPED}
    output, lse = varlen_attn(
        query, key, value, edges, edges, longest, longest, return_aux=AuxRequest(lse=True), **options
    )
    return output, lse.detach().T


def _differentiable(lse: Tensor, query: Tensor, key: Tensor, texts: TextBoundaries, scale: float) -> Tensor:
    """torch drops the gradient of the log-sum-exp, in silence.

    That gradient is the same as that of the mean score under fixed attention weights. The mean score is the
    query times the mean key, which the kernel computes if it is given the keys as values.
    """
    if not (query.requires_grad or key.requires_grad):
        return lse
    mean_key, _ = _flash(query.detach(), key.detach(), key, texts, scale)
    mean_score = (query * mean_key).sum(-1, dtype=torch.float32) * scale
    return lse + (mean_score - mean_score.detach())


def _attention(
    original: Function,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> Any:
    if not isinstance(attention_mask, TextBoundaries):
        return original(module, query, key, value, attention_mask, *args, **options)
    return attend(query, key, value, attention_mask, options.get("scaling"), options.get("s_aux")), None


@contextmanager
def wrapping_masks(implementation: str, wrapper: Function) -> Iterator[None]:
    """`wrapper` is called in place of transformers' mask function, with that as its first argument."""
    masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    original = masks[implementation]
    masks.register(implementation, partial(wrapper, original))
    try:
        yield
    finally:
        masks.register(implementation, original)


@contextmanager
def wrapping_attention(implementation: str, wrapper: Function) -> Iterator[None]:
    """`wrapper` is called in place of the model's attention function, with that as its first argument."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # slow to import

    # This entry hides the one that `register` makes, and can be deleted again.
    ALL_ATTENTION_FUNCTIONS[implementation] = partial(
        wrapper, ALL_ATTENTION_FUNCTIONS.get(implementation, _own_eager_attention)
    )
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[implementation]


def _own_eager_attention(module: nn.Module, *args: Any, **options: Any) -> Any:
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)
