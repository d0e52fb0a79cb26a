"""Attention over long blocks, a chunk of queries at a time, without a matrix of tokens by tokens.

transformers builds such a matrix as the mask for packed texts, padding or a sliding window. torch builds one
of scores where it has no fused kernel, as for attention dropout on a CPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import get_device_states, set_device_states
from transformers import masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lmstream.engine.model.types import PreTrainedModel

LONGEST_DENSE = 4096  # tokens; up to this length, attention is left to transformers
CHUNK_QUERIES = 1024
_KEY_MULTIPLE = 128  # GPU kernels are faster on aligned lengths, and some are planned anew for each length

Chunk = tuple[slice, slice]  # some queries, and the keys that they can see


@contextmanager
def chunked_attention(model: PreTrainedModel) -> Iterator[None]:
    """Replaces transformers' "sdpa" mask and attention. It must enclose the backward pass too."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # slow to import

    if model.config.get_text_config()._attn_implementation != "sdpa":
        yield
        return
    masks, attentions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, ALL_ATTENTION_FUNCTIONS
    mask, attention = masks["sdpa"], attentions["sdpa"]
    masks.register("sdpa", _mask)
    attentions.register("sdpa", _attention)
    try:
        yield
    finally:
        masks.register("sdpa", mask)
        attentions.register("sdpa", attention)


def selects_all(index: Any) -> bool:
    """Gemma 4 slices its masks even when it keeps every query."""
    whole = (slice(None), slice(0, None))
    return isinstance(index, tuple) and all(isinstance(each, slice) and each in whole for each in index)


@dataclass(eq=False)
class _LazyMask:
    """The rule for a mask. A model that computes with the mask itself, as a few do, gets the whole matrix."""

    batch_size: int
    length: int
    device: torch.device | str
    mask_function: Callable[..., Any]
    padding: Tensor | None = None
    use_vmap: bool = False  # transformers sets this if the model adds a rule of its own

    def part(self, queries: slice, keys: slice) -> Tensor:
        """Builds the mask of some queries and keys."""
        mask: Tensor = masking_utils.sdpa_mask(
            batch_size=self.batch_size,
            q_length=queries.stop - queries.start,
            kv_length=keys.stop - keys.start,
            q_offset=queries.start,
            kv_offset=keys.start,
            mask_function=self.mask_function,
            attention_mask=self.padding,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )
        return mask

    @cached_property
    def chunks(self) -> list[Chunk]:
        """Splits the queries, and finds each chunk's keys. This waits for the GPU, once for all layers."""
        length, starts = self.length, range(0, self.length, CHUNK_QUERIES)
        queries = [slice(start, min(start + CHUNK_QUERIES, length)) for start in starts]
        if self.use_vmap:  # nothing is known about such a rule
            return [(each, slice(0, length)) for each in queries]
        # Under transformers' own rules, the keys that a query sees never move back as the query moves on.
        # So the first and the last query of a chunk bound the keys of all.
        edges = torch.tensor([(each.start, each.stop - 1) for each in queries], device=self.device)
        rows, keys = (torch.arange(size, device=self.device) for size in (self.batch_size, length))
        seen = self.mask_function(rows.view(-1, 1, 1, 1), rows[:1], edges[None, :, :, None], keys)
        seen = seen.expand(self.batch_size, *edges.shape, length).any(dim=2).any(dim=0).byte()
        # How many keys at each end no query of the chunk sees.
        unseen = torch.stack([seen.argmax(dim=1), seen.flip(1).argmax(dim=1)], dim=1)
        skipped = (unseen // _KEY_MULTIPLE * _KEY_MULTIPLE).tolist()
        return [
            (each, slice(left, length - right)) for each, (left, right) in zip(queries, skipped, strict=True)
        ]

    @cached_property
    def dense(self) -> Tensor:
        return self.part(slice(0, self.length), slice(0, self.length))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense, name)

    def __getitem__(self, index: Any) -> Any:
        return self if selects_all(index) else self.dense[index]

    def __invert__(self) -> Tensor:
        return ~self.dense

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _mask(**given: Any) -> Any:
    """Stands in for `sdpa_mask`, and returns a lazy mask where that would build a large one."""
    length, padding = given["q_length"], given.get("attention_mask")
    if isinstance(padding, _LazyMask):  # an outer model has made the mask already
        return padding
    if (
        length <= LONGEST_DENSE
        or given["kv_length"] != length
        or given.get("q_offset")
        or given.get("kv_offset")
    ):
        return masking_utils.sdpa_mask(**given)
    window = given.get("local_size")
    if given.get("allow_is_causal_skip", True) and masking_utils._ignore_causal_mask_sdpa(
        padding, length, length, 0, 0, window
    ):
        return None
    if given.get("allow_is_bidirectional_skip") and masking_utils._ignore_bidirectional_mask_sdpa(
        padding, length, window
    ):
        return None
    rule, use_vmap = given["mask_function"], given.get("use_vmap", False)
    return _LazyMask(given["batch_size"], length, given["device"], rule, padding, use_vmap)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> Any:
    """Stands in for `sdpa_attention_forward`. For a short block, torch.compile traces straight through it."""
    mask, lazy = attention_mask, isinstance(attention_mask, _LazyMask)
    long = query.shape[2] > LONGEST_DENSE and query.shape[2] == key.shape[2]
    plain = not args and options.get("position_bias") is None  # such a bias is itself tokens by tokens
    if long and plain and (lazy or (mask is None and not _has_fused_kernel(query, key, value, options))):
        return _attend_in_chunks(module, query, key, value, mask, options), None
    mask = mask.dense if lazy else mask
    return sdpa_attention_forward(module, query, key, value, mask, *args, **options)


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether torch computes attention that has no mask without holding all its scores."""
    if query.device.type != "cuda":
        return not options.get("dropout") and key.shape[-1] == value.shape[-1]
    # Grouped queries need flash attention, which needs half precision and an Ampere GPU or newer.
    half = torch.is_autocast_enabled("cuda") or query.dtype != torch.float32
    return query.shape[1] == key.shape[1] or (half and torch.cuda.get_device_capability(query.device)[0] >= 8)


@torch.compiler.disable  # type: ignore[untyped-decorator]  # the chunks' shapes differ in every batch
def _attend_in_chunks(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: _LazyMask | None,
    options: dict[str, Any],
) -> Tensor:
    if mask is None:
        causal = options.get("is_causal")
        causal = getattr(module, "is_causal", True) if causal is None else causal
        rule = masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function
        mask = _LazyMask(1, query.shape[2], query.device, rule)
    if torch.is_autocast_enabled(kind := query.device.type):  # the backward pass runs outside autocast
        query, key, value = (each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value))
    attend = partial(sdpa_attention_forward, module, **options)
    output: Tensor = _ChunkedAttention.apply(attend, mask, query, key, value)  # type: ignore[no-untyped-call]
    return output


class _ChunkedAttention(torch.autograd.Function):
    """Saves only the queries, keys and values. The backward pass computes each chunk and its mask again."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., Any], mask: _LazyMask, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.attend, ctx.mask = attend, mask
        ctx.cpu_rng, ctx.device_rng = torch.get_rng_state(), get_device_states(*inputs)
        # Gradients are enabled as in the backward pass, so that torch picks the same kernel, with the same
        # dropout. The hooks discard what that would save.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            outputs = [_attend_chunk(attend, mask, chunk, *inputs)[0].detach() for chunk in mask.chunks]
        return torch.cat(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, kind = ctx.saved_tensors, grad_output.device.type
        # In fp32, as the gradient of a key is a sum over many chunks.
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        with torch.random.fork_rng(ctx.device_rng[0], device_type=kind):
            torch.set_rng_state(ctx.cpu_rng)
            set_device_states(*ctx.device_rng, device_type=kind)
            for queries, keys in ctx.mask.chunks:
                output, parts = _attend_chunk(ctx.attend, ctx.mask, (queries, keys), *inputs)
                grads = torch.autograd.grad(output, parts, grad_output[:, queries])
                for total, span, grad in zip(totals, (queries, keys, keys), grads, strict=True):
                    total[:, :, span] += grad
        return None, None, *(total.to(each.dtype) for total, each in zip(totals, inputs, strict=True))


def _attend_chunk(
    attend: Callable[..., Any], mask: _LazyMask, chunk: Chunk, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Returns a chunk's output, and the parts of the inputs from which its graph starts."""
    queries, keys = chunk
    parts = [
        each.detach().requires_grad_() for each in (query[:, :, queries], key[:, :, keys], value[:, :, keys])
    ]
    with torch.enable_grad():
        return attend(*parts, mask.part(queries, keys))[0], parts
