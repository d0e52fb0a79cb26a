"""Flash attention over texts of several lengths, with the restrictions of torch's CUDA kernel."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tests.simulated_cuda.device import simulated

_TILE = 128  # the kernel's grid covers the longest text that it is told of, in tiles of this many tokens


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    return_debug_mask: bool,
    **options: Any,
) -> tuple[Tensor, ...]:
    _check(query, key, value, cu_q, cu_k, dropout)
    output = torch.full_like(query, math.nan)  # what no tile covers is never written
    lse = torch.full((query.shape[1], len(query)), math.nan)
    for text, scores in _scores(query, key, cu_q, max_q, is_causal, **options):
        lse[:, text] = scores.logsumexp(-1)
        weights = scores.softmax(-1).to(query.dtype).float()
        output[text] = (weights @ _by_head(value[text], query)).transpose(0, 1)
    return (
        output,
        lse,
        torch.zeros(2, dtype=torch.uint64),
        torch.zeros((), dtype=torch.uint64),
        torch.empty(0),
    )


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    max_q: int,
    max_k: int,
    dropout: float,
    is_causal: bool,
    *_: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    """From the stored output and log-sum-exp, as the kernel does it."""
    _check(query, key, value, cu_q, cu_k, dropout)
    _require(grad.dtype == output.dtype == query.dtype, "query and dout must have the same dtype")
    scale = options.get("scale") or query.shape[-1] ** -0.5
    gradients = [torch.full_like(each, math.nan) for each in (query, key, value)]
    for text, scores in _scores(query, key, cu_q, max_q, is_causal, **options):
        q, k, v, out, d_out = (_by_head(each[text], query) for each in (query, key, value, output, grad))
        weights = (scores - lse[:, text, None]).exp()
        d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)) * scale
        for total, each in zip(gradients, (d_scores @ k, d_scores.mT @ q, weights.mT @ d_out), strict=True):
            total[text] = each.unflatten(0, (total.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


KERNELS = {"_flash_attention_forward": forward, "_flash_attention_backward": backward}


def _scores(
    query: Tensor,
    key: Tensor,
    edges: Tensor,
    longest: int,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int = -1,
    window_size_right: int = -1,
    **_: None,
) -> Iterator[tuple[slice, Tensor]]:
    left = window_size_left if 0 <= window_size_left < longest else math.inf
    right = 0 if is_causal else window_size_right if window_size_right >= 0 else math.inf
    for start, stop in pairwise(edges.tolist()):
        text = slice(start, min(stop, start + -(-longest // _TILE) * _TILE))
        scores = _by_head(query[text], query) @ _by_head(key[text], query).mT
        back = torch.arange(scores.shape[1])[:, None] - torch.arange(scores.shape[1])
        unseen = (back > left) | (-back > right)
        yield text, (scores * (scale or query.shape[-1] ** -0.5)).masked_fill(unseen, -math.inf)


def _by_head(states: Tensor, query: Tensor) -> Tensor:
    return states.float().transpose(0, 1).repeat_interleave(query.shape[1] // states.shape[1], dim=0)


def _check(query: Tensor, key: Tensor, value: Tensor, cu_q: Tensor, cu_k: Tensor, dropout: float) -> None:
    if dropout or cu_q is None or not torch.equal(cu_q, cu_k):
        raise NotImplementedError("the simulated device has flash attention only for packed self-attention")
    size = query.shape[-1]
    _require(simulated.card.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    _require(query.dtype in (torch.float16, torch.bfloat16), "FlashAttention only support fp16 and bf16")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    _require(cu_q.dtype == cu_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    _require(
        all(each.stride(-1) == 1 for each in (query, key, value)), "the last dimension must be contiguous"
    )
    _require(size <= 256, "FlashAttention only supports head dimension at most 256")
    _require(size % 8 == 0, "head_size must be a multiple of 8")
    _require(
        query.ndim == 3 and key.shape == value.shape and key.shape[-1] == size, "k or v has a wrong shape"
    )
    _require(query.shape[1] % key.shape[1] == 0, "the heads of the keys must divide those of the queries")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)
