"""Causal attention from batched matrix products, a few queries at a time.

Below a few thousand tokens, torch's CPU kernel computes most of the scores that the causal mask then hides.
With dropout it has no kernel at all, and saves every score.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from lmstream.engine.model.cpu.dropout import new_seed, next_mask

_QUERIES = 64
_LENGTHS = range(2 * _QUERIES, 2049)  # torch's kernel is as fast for shorter blocks, and for longer ones


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Stands in for `scaled_dot_product_attention`, which it calls for every other case."""
    is_plain = is_causal and attn_mask is None and query.ndim == 4 and query.dtype == torch.float32
    if not (is_plain and key.shape[2] in _LENGTHS and key.shape == value.shape and _match(query, key)):
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    seed = new_seed() if dropout_p else 0
    return _CausalAttention.apply(query, key, value, scale, dropout_p, seed)  # type: ignore[no-untyped-call]


def _match(query: Tensor, key: Tensor) -> bool:
    return len(query) == len(key) and query.shape[2:] == key.shape[2:] and query.shape[1] % key.shape[1] == 0


class _CausalAttention(torch.autograd.Function):
    """Saves only the queries, keys and values. The backward pass computes the probabilities again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, rate: float, seed: int
    ) -> Tensor:
        queries = _grouped(query, key.shape[1]).flatten(0, 1).flatten(1, 2)
        keys = key.flatten(0, 1)
        values = value.flatten(0, 1)
        ctx.save_for_backward(queries, keys, values)
        ctx.options = (scale, rate, seed)
        output = _empty_like(query)
        outputs = _grouped(output, key.shape[1])
        for span, _, probabilities, mask in _blocks(queries, keys, scale, rate, seed):
            kept = probabilities if mask is None else probabilities.mul_(mask)
            part = outputs[:, :, span]
            part.copy_((kept @ values[:, : span.stop]).view_as(part))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values = ctx.saved_tensors
        scale = ctx.options[0]
        key_heads = len(keys) // len(grad_output)
        grads = _grouped(grad_output, key_heads).flatten(0, 1).flatten(1, 2)
        grad_query = _empty_like(grad_output)
        grad_queries = _grouped(grad_query, key_heads)
        grad_keys = torch.zeros_like(keys)
        grad_values = torch.zeros_like(values)
        for span, rows, probabilities, mask in _blocks(queries, keys, *ctx.options):
            seen = slice(span.stop)
            grad = grads[:, rows] @ values[:, seen].mT
            kept = probabilities
            if mask is not None:
                grad.mul_(mask)
                kept = mask.mul_(probabilities)
            grad_values[:, seen].baddbmm_(kept.mT, grads[:, rows])
            torch._softmax_backward_data(grad, probabilities, -1, grad.dtype, grad_input=grad)
            part = grad_queries[:, :, span]
            torch.mul((grad @ keys[:, seen]).view_as(part), scale, out=part)
            grad_keys[:, seen].baddbmm_(grad.mT, queries[:, rows], alpha=scale)
        heads = (-1, key_heads)
        return grad_query, grad_keys.unflatten(0, heads), grad_values.unflatten(0, heads), None, None, None


def _blocks(
    queries: Tensor, keys: Tensor, scale: float, rate: float, seed: int
) -> Iterator[tuple[slice, slice, Tensor, Tensor | None]]:
    """Yields some tokens, their rows in `queries`, their probabilities, and dropout's mask for those."""
    length = keys.shape[1]
    group = queries.shape[1] // length
    future = torch.full((_QUERIES, _QUERIES), -torch.inf).triu(1).repeat_interleave(group, dim=0)
    buffer = queries.new_empty(len(keys) * len(future) * length)
    bits = np.random.SFC64(seed)
    for start in range(0, length, _QUERIES):
        stop = min(start + _QUERIES, length)
        rows = slice(start * group, stop * group)
        height = (stop - start) * group
        scores = buffer[: len(keys) * height * stop].view(len(keys), height, stop)
        scores.baddbmm_(queries[:, rows], keys[:, :stop].mT, beta=0, alpha=scale)
        scores[..., start:] += future[:height, : stop - start]
        torch.softmax(scores, -1, out=scores)
        yield slice(start, stop), rows, scores, next_mask(bits, scores, rate) if rate else None


def _grouped(heads: Tensor, key_heads: int) -> Tensor:
    """A view as (block, key head, token, query head, width), so that one product serves a key head."""
    return torch.unflatten(heads, 1, (key_heads, -1)).transpose(2, 3)


def _empty_like(heads: Tensor) -> Tensor:
    """Its memory is in the order of the tokens, as the projections before and after want it."""
    return torch.empty_permuted(heads.shape, (0, 2, 1, 3), dtype=heads.dtype)
