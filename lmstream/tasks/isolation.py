"""Texts that share a block without attending to each other. Each one's positions count from 0."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmstream.model.loss import Head

_TOLERANCE = 1e-4


def positions_from(begins: NDArray[np.bool_]) -> NDArray[np.int64]:
    """`begins` marks the first token of each text; so is the first of each block."""
    places = np.arange(begins.shape[1])
    return np.asarray(places - np.maximum.accumulate(np.where(begins, places, 0), axis=1))


def separating(head: Head) -> Head:
    """One that honours `position_ids`, even if its model does not."""
    if _separates(head.model):
        return head
    slow = f"a {type(head.model).__name__} cannot keep texts apart, so each takes a row of its own"
    return RowEach(head.model, fallback=slow, inner=head)


@dataclass
class RowEach(Head):
    """Unpacks the blocks. The padding that this needs comes last, where a causal model cannot see it."""

    inner: Head = field(kw_only=True)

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

    def passing_bytes(self, tokens: int) -> int:
        return self.inner.passing_bytes(tokens)


def _separates(model: Any) -> bool:
    """Most do. Those with recurrent layers, or with positions of their own making, silently do not."""
    tokens = torch.arange(5, 13, device=model.device)[None]
    try:
        with torch.no_grad():
            packed = model(input_ids=tokens, position_ids=(tokens - 5) % 4, use_cache=False).logits[0, 4:]
            alone = model(input_ids=tokens[:, 4:], use_cache=False).logits[0]
    except (TypeError, ValueError):
        return False
    return not (packed - alone).norm() > _TOLERANCE * alone.norm()
