"""Generates tokens with a causal model."""

from collections.abc import Sequence

import torch

from lmstream.errors import PassFailedError
from lmstream.model.types import PreTrainedModel

_TEMPERATURE = 0.8


def _check_finite(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """On a GPU, sampling from non-finite scores is a device-side assert, after which nothing can be saved."""
    if not (scores.amax() / _TEMPERATURE).isfinite():
        raise PassFailedError(
            "the model's logits are not finite", "it has diverged: use an earlier checkpoint"
        )
    return scores


_SAMPLING = {"do_sample": True, "temperature": _TEMPERATURE, "top_k": 50, "logits_processor": [_check_finite]}


def max_context(tokens: int, positions: int) -> int:
    """Returns the longest context that leaves room to generate `tokens`. A longer one is cut on the left."""
    return max(positions - tokens, positions // 2)


def generate(
    model: PreTrainedModel,
    context: list[int],
    tokens: int,
    positions: int | None,
    stop_ids: Sequence[int],
    do_sample: bool = True,
) -> list[int]:
    """Returns up to `tokens` new ids, stopping at any of `stop_ids`. Greedy unless `do_sample` is set."""
    if positions:
        context = context[-max_context(tokens, positions) :]
        tokens = min(tokens, positions - len(context))
    inputs = torch.tensor([context], device=model.device)
    generated: list[int] = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=tokens,
        eos_token_id=list(stop_ids),
        pad_token_id=stop_ids[0],
        synced_gpus=False,  # the engine keeps FSDP ranks in step itself, in a way that can be interrupted
        **(_SAMPLING if do_sample else {"do_sample": False}),
    )[0, len(context) :].tolist()
    return generated
