"""Lets a causal model go on from some tokens."""

from collections.abc import Sequence

import torch

from lmstream.errors import PassFailedError
from lmstream.model.types import PreTrainedModel

_TEMPERATURE = 0.8


def _check_finite(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """On a GPU, drawing from such scores is a device-side assert, after which nothing can be saved."""
    if not (scores.amax() / _TEMPERATURE).isfinite():
        raise PassFailedError(
            "the model's logits are not finite", "it has diverged: use an earlier checkpoint"
        )
    return scores


_DRAWN = {"do_sample": True, "temperature": _TEMPERATURE, "top_k": 50, "logits_processor": [_check_finite]}


def room_for_context(tokens: int, positions: int) -> int:
    """A longer one loses its beginning."""
    return max(positions - tokens, positions // 2)


def generate(
    model: PreTrainedModel,
    context: list[int],
    tokens: int,
    positions: int | None,
    ends: Sequence[int],
    drawn: bool = True,
) -> list[int]:
    """At most `tokens` more, up to one of `ends`. Unless they are `drawn`, each is the likeliest."""
    if positions:
        context = context[-room_for_context(tokens, positions) :]
        tokens = min(tokens, positions - len(context))
    inputs = torch.tensor([context], device=model.device)
    generated: list[int] = model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=tokens,
        eos_token_id=list(ends),
        pad_token_id=ends[0],
        synced_gpus=False,  # the engine keeps sharded processes in step, in a way that a stop can leave
        **(_DRAWN if drawn else {"do_sample": False}),
    )[0, len(context) :].tolist()
    return generated
