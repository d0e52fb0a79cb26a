"""Texts that share a block without attending to each other. Each one's positions count from 0."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmstream.model.loss import LossFn
from lmstream.model.types import PreTrainedModel

_TOLERANCE = 1e-4


def positions_from(begins: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`begins` marks the first token of each text; so is the first of each block."""
    places = np.arange(begins.shape[1])
    return np.asarray(places - np.maximum.accumulate(np.where(begins, places, 0), axis=1))


def isolating(loss_fn: LossFn) -> LossFn:
    """One that honours `position_ids`, even if its model does not."""
    if _separates(loss_fn.model):
        return loss_fn
    slow = f"a {type(loss_fn.model).__name__} cannot keep texts apart, so each takes a row of its own"
    return OneTextPerRow(loss_fn.model, fallback=slow, inner=loss_fn)


@dataclass
class OneTextPerRow(LossFn):
    """Unpacks the blocks. The padding that this needs comes last, where a causal model cannot see it."""

    inner: LossFn = field(kw_only=True)

    def losses(self, places: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        tokens, positions = inputs.pop("input_ids"), inputs.pop("position_ids").flatten()
        rows, width = (positions == 0).cumsum(0) - 1, int(positions.max()) + 1
        unpacked = tokens.new_zeros(int(rows[-1]) + 1, width).index_put_((rows, positions), tokens.flatten())
        self.inner.factor, self.inner.fused = self.factor, self.fused
        each = self.inner.losses((rows * width + positions)[places], targets, input_ids=unpacked, **inputs)
        if torch.is_grad_enabled():
            return each
        blocks = (positions == 0).nonzero()[:, 0] // tokens.shape[1]
        return each.new_zeros(len(tokens)).index_add_(0, blocks, each)

    def temporary_bytes(self, tokens: int) -> int:
        return self.inner.temporary_bytes(tokens)


def _separates(model: PreTrainedModel) -> bool:
    """Most do. Those with recurrent layers, or with positions of their own making, silently do not."""
    tokens = torch.arange(5, 13, device=model.device)[None]
    try:
        with torch.no_grad():
            packed = model(input_ids=tokens, position_ids=(tokens - 5) % 4, use_cache=False).logits[0, 4:]
            alone = model(input_ids=tokens[:, 4:], use_cache=False).logits[0]
    except (TypeError, ValueError):
        return False
    return not (packed - alone).norm() > _TOLERANCE * alone.norm()
