"""Generates tokens with a causal model."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any

import torch
import transformers

from lmstream.base.errors import PassFailedError
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.model.optional_kernels import suitable_kernels
from lmstream.engine.model.types import PreTrainedModel

_TOP_K = 50
_BATCH_TOKENS = 4096  # the most in all the rows of a batch, with their padding and what is generated
_FP32_TOLERANCE = 1e-4  # of the largest logit; rounding stays far below it
_HALF_TOLERANCE = 0.05  # the same for bf16 and fp16
_REFUSALS = (RuntimeError, ValueError, IndexError, AssertionError)


@dataclass(frozen=True)
class Sampling:
    """How each token is drawn. A temperature of 0 takes the likeliest."""

    temperature: float = 0.8
    top_p: float | None = None  # None draws from the 50 likeliest tokens

    def options(self) -> dict[str, Any]:
        if not self.temperature:
            return {"do_sample": False}
        limit = {"top_k": 0, "top_p": self.top_p} if self.top_p is not None else {"top_k": _TOP_K}
        return {
            "do_sample": True,
            "temperature": self.temperature,
            "logits_processor": [self._check],
            **limit,
        }

    def _check(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """On a GPU, a draw from non-finite scores is a device-side assert, which prevents any save."""
        if not (scores.amax() / self.temperature).isfinite():
            raise PassFailedError(
                "the model's logits are not finite", "it has diverged: use an earlier checkpoint"
            )
        return scores


GREEDY = Sampling(temperature=0)
_WHOLE_DISTRIBUTION = Sampling(temperature=1.0, top_p=1.0)


@dataclass
class PrefixCache:
    """Keeps the keys and values of the last text generated, so that a conversation is read only once."""

    _ids: list[int] = field(default_factory=list)
    _cache: Any = None
    _suits_model: bool | None = None  # until the first reply

    def keep(self, model: PreTrainedModel, ids: list[int], cache: Any) -> None:
        """Only full attention can go back to an earlier token, so any other kind of cache is dropped."""
        kinds = set(map(type, cache.layers)) if type(cache) is transformers.DynamicCache else None
        if kinds != {transformers.DynamicLayer} or cache.get_seq_length() != len(ids) - 1:
            return
        if self._suits_model is None:
            self._suits_model = not _rescales_positions(model) and _reads_in_parts(model, (4 * ids)[:8])
        if self._suits_model:
            self._ids = ids[:-1]  # the model has not read its last token
            self._cache = cache

    def take(self, context: list[int]) -> dict[str, Any]:
        """Arguments for `generate`. This forgets the cache, which an interrupt would leave half written."""
        ids, cache = self._ids, self._cache
        self._ids, self._cache = [], None
        shared = sum(1 for _ in takewhile(bool, map(eq, ids, context[:-1])))
        if not shared:
            return {}
        if shared < len(ids):
            cache.crop(shared - len(ids))
        return _after(cache)


@contextmanager
def decoding(model: PreTrainedModel) -> Iterator[None]:
    """Picks the kernels for generating text. It leaves out cuDNN, which plans anew for each token's shape."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        with suitable_kernels(model):
            yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def max_context(tokens: int, positions: int) -> int:
    """Returns the longest context that leaves room to generate `tokens`. A longer one is cut on the left."""
    return max(positions - tokens, positions // 2)


def generate(
    model: PreTrainedModel,
    context: list[int],
    tokens: int,
    positions: int | None,
    stop_ids: Sequence[int],
    sampling: Sampling,
    streamer: Any = None,
    cache: PrefixCache | None = None,
) -> list[int]:
    """Returns up to `tokens` new ids, stopping at any of `stop_ids`. A `streamer` gets each as it comes."""
    context, tokens = _fitted(context, tokens, positions)
    options = {"eos_token_id": list(stop_ids), "streamer": streamer, **(cache.take(context) if cache else {})}
    output = _extend(model, [context], tokens, sampling, stop_ids[0], **options)
    ids: list[int] = output.sequences[0].tolist()
    if cache:
        cache.keep(model, ids, output.past_key_values)
    return ids[len(context) :]


def generate_greedily(
    model: PreTrainedModel,
    contexts: Sequence[list[int]],
    tokens: int,
    positions: int | None,
    stop_ids: Sequence[int],
) -> Iterator[list[int]]:
    """Yields what `generate` gives for each context. Those of like length are continued in one batch."""
    # In half precision, a batch would round differently enough to change some replies.
    most_rows = len(contexts) if model.dtype == torch.float32 else 1
    batches = plan_batches(model, contexts, tokens, positions, stop_ids[0], most_rows)
    batch_of = {row: batch for batch in batches if len(batch) > 1 for row in batch}
    ready: dict[int, list[int]] = {}
    for row, context in enumerate(contexts):
        if row not in ready and (batch := batch_of.get(row)):
            try:
                replies = generate_batch(
                    model, [contexts[each] for each in batch], tokens, positions, stop_ids
                )
                ready.update(zip(batch, replies, strict=True))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                batch_of = {}
        yield ready.pop(row, []) or generate(model, context, tokens, positions, stop_ids, GREEDY)


def plan_batches(
    model: PreTrainedModel,
    contexts: Sequence[list[int]],
    tokens: int,
    positions: int | None,
    pad_id: int,
    most_rows: int,
) -> list[list[int]]:
    """Groups the indices of contexts by length, for `generate_batch`. Some models need each one alone."""
    can_batch = (
        min(len(contexts), most_rows) > 1
        and not _rescales_positions(model)
        and _ignores_padding(model, min(contexts, key=len)[:4], pad_id)
    )
    fitted = [_fitted(context, tokens, positions) for context in contexts]
    batches: list[list[int]] = []
    for row in sorted(range(len(fitted)), key=lambda row: len(fitted[row][0])):
        context, new = fitted[row]
        last = batches[-1] if batches and can_batch else []
        has_room = 0 < len(last) < most_rows and (len(last) + 1) * (len(context) + new) <= _BATCH_TOKENS
        if has_room and new == fitted[last[0]][1]:  # all in a batch may generate the same number of tokens
            last.append(row)
        else:
            batches.append([row])
    return batches


def generate_batch(
    model: PreTrainedModel,
    contexts: Sequence[list[int]],
    tokens: int,
    positions: int | None,
    stop_ids: Sequence[int],
) -> list[list[int]]:
    """Continues the contexts of one planned batch greedily, each up to its first stop token."""
    fitted = [_fitted(context, tokens, positions) for context in contexts]
    rows = [context for context, _ in fitted]
    output = _extend(model, rows, fitted[0][1], GREEDY, stop_ids[0], eos_token_id=list(stop_ids))
    return [
        reply[: next((at + 1 for at, each in enumerate(reply) if each in stop_ids), None)]
        for reply in output.sequences[:, max(map(len, rows)) :].tolist()
    ]


def sample_rows(
    model: PreTrainedModel,
    prompt: list[int],
    rows: int,
    length: int,
    sampling: Sampling = _WHOLE_DISTRIBUTION,
) -> list[list[int]]:
    """Draws rows of `length` tokens that begin with `prompt`.

    No token ends a row, so every process makes the same number of passes, as FSDP needs.
    """
    output = _extend(model, [prompt] * rows, length - len(prompt), sampling, prompt[0], eos_token_id=None)
    drawn: list[list[int]] = output.sequences.tolist()
    return drawn


def _fitted(context: list[int], tokens: int, positions: int | None) -> tuple[list[int], int]:
    """Cuts a context, and the number of tokens to generate, to what the model's positions hold."""
    if not positions:
        return context, tokens
    context = context[-max_context(tokens, positions) :]
    return context, min(tokens, positions - len(context))


def _rescales_positions(model: PreTrainedModel) -> bool:
    """Whether a token's key depends on the longest row of the pass that read it, as with Phi's LongRoPE."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    by_layer = [each for each in rope.values() if isinstance(each, dict)]
    return any(each.get("rope_type") == "longrope" for each in [rope, *by_layer])


def _ignores_padding(model: PreTrainedModel, ids: list[int], pad_id: int) -> bool:
    """Whether a padded row has the logits that it has alone. Some models read the padding, or count it."""
    alone = _first_logits(model, [ids], pad_id)
    try:
        padded = _first_logits(model, [ids, 3 * ids], pad_id)
    except _REFUSALS:  # some take only one row, or no padding
        return False
    return _are_close(padded, alone, model.dtype)


def _reads_in_parts(model: PreTrainedModel, ids: list[int]) -> bool:
    """Whether a text has the same logits when its start comes from a cache. Some models look ahead."""
    start = _extend(model, [ids[: len(ids) // 2]], 1, GREEDY, ids[0], eos_token_id=None)
    try:
        in_parts = _first_logits(model, [ids], ids[0], **_after(start.past_key_values))
    except _REFUSALS:  # some take only one token after a cache
        return False
    return _are_close(in_parts, _first_logits(model, [ids], ids[0]), model.dtype)


def _first_logits(model: PreTrainedModel, rows: list[list[int]], pad_id: int, **options: Any) -> torch.Tensor:
    """Those of the first row, for the next two tokens."""
    output = _extend(model, rows, 2, GREEDY, pad_id, eos_token_id=None, output_logits=True, **options)
    return torch.stack(output.logits)[:, 0]


def _are_close(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    tolerance = _FP32_TOLERANCE if dtype == torch.float32 else _HALF_TOLERANCE
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max())


def _after(cache: Any) -> dict[str, Any]:
    """The arguments with which `generate` goes on from a cache."""
    # transformers 5.17 does not know the new name.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated", FutureWarning)
    return {"past_key_values": cache}


def _extend(
    model: PreTrainedModel,
    rows: Sequence[list[int]],
    tokens: int,
    sampling: Sampling,
    pad_id: int,
    **options: Any,
) -> Any:
    """Returns the output of `model.generate`. Shorter rows are padded on the left."""
    width = max(map(len, rows))
    inputs = [[pad_id] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    with decoding(model):
        return model.generate(
            input_ids=torch.tensor(inputs, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=tokens,
            pad_token_id=pad_id,
            return_dict_in_generate=True,
            synced_gpus=False,  # the engine keeps FSDP ranks in step itself, in a way that can be interrupted
            **options,
            **sampling.options(),
        )
