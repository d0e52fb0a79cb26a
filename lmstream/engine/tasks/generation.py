"""Generates tokens with a causal model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lmstream.base.errors import PassFailedError
from lmstream.engine.model.optional_kernels import suitable_kernels
from lmstream.engine.model.types import PreTrainedModel

_TOP_K = 50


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
) -> list[int]:
    """Returns up to `tokens` new ids, stopping at any of `stop_ids`. A `streamer` gets each as it comes."""
    if positions:
        context = context[-max_context(tokens, positions) :]
        tokens = min(tokens, positions - len(context))
    options = {"eos_token_id": list(stop_ids), "pad_token_id": stop_ids[0], "streamer": streamer}
    return _extend(model, [context], tokens, sampling, **options)[0][len(context) :]


def sample_rows(model: PreTrainedModel, first: int, rows: int, length: int) -> list[list[int]]:
    """Draws rows that begin with the token `first`, from the model's whole distribution.

    No token ends a row, so every process makes the same number of passes, as FSDP needs.
    """
    sampling = Sampling(temperature=1.0, top_p=1.0)
    return _extend(model, [[first]] * rows, length - 1, sampling, eos_token_id=None, pad_token_id=first)


def _extend(
    model: PreTrainedModel, rows: list[list[int]], tokens: int, sampling: Sampling, **options: Any
) -> list[list[int]]:
    inputs = torch.tensor(rows, device=model.device)
    with decoding(model):
        extended: list[list[int]] = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=tokens,
            synced_gpus=False,  # the engine keeps FSDP ranks in step itself, in a way that can be interrupted
            **options,
            **sampling.options(),
        ).tolist()
    return extended
