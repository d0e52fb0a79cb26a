"""Keeps texts that share a block from attending to each other, by restarting `position_ids` at 0."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lmstream.engine.model.attention.linear_attention import separating_texts
from lmstream.engine.model.loss import LossFn, LossOptions
from lmstream.engine.model.types import PreTrainedModel

_TOLERANCE = 1e-4
_NARROWEST_COMPILED = 128


def positions_from(begins: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Returns position ids that restart at 0 wherever `begins` is set, and at the start of each block."""
    indices = np.arange(begins.shape[1])
    return np.asarray(indices - np.maximum.accumulate(np.where(begins, indices, 0), axis=1))


def isolating(loss_fn: LossFn, block_size: int) -> LossFn:
    """Returns a loss function that keeps packed texts apart, even if the model ignores `position_ids`."""
    model = loss_fn.model
    # Past its first chunk, Llama 4 scales queries by their place in the block. No short probe sees that.
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None) or block_size
    if block_size <= chunk and _isolates_packed_texts(model):
        return replace(loss_fn, packs=True)
    where = f" in blocks of over {chunk:,} tokens" if block_size > chunk else ""
    reason = f"a {type(model).__name__} cannot keep texts apart{where}, so each takes a row of its own"
    return OneTextPerRow(model, fallback=reason, inner=loss_fn)


@dataclass
class OneTextPerRow(LossFn):
    """Unpacks blocks into one row for each text. Rows are padded on the right, unseen by a causal model."""

    inner: LossFn = field(kw_only=True)

    def __post_init__(self) -> None:
        self.router = self.inner.router

    def losses(self, options: LossOptions, indices: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        tokens, positions = inputs.pop("input_ids"), inputs.pop("position_ids")
        on_host = positions.cpu().numpy() if options.positions is None else options.positions
        height, width = self._shape(on_host, options.compiled)
        positions = positions.flatten()
        rows = (positions == 0).cumsum(0) - 1
        unpacked = tokens.new_zeros(height, width).index_put_((rows, positions), tokens.flatten())
        if options.router_loss and self.adds_router_loss(options):  # or it would balance the padding too
            real = torch.ones_like(positions)
            inputs["attention_mask"] = torch.zeros_like(unpacked).index_put_((rows, positions), real)
        moved = (rows * width + positions)[indices]
        losses = self.inner.losses(options, moved, targets, input_ids=unpacked, **inputs)
        if torch.is_grad_enabled():
            return losses
        blocks = (positions == 0).nonzero()[:, 0] // tokens.shape[1]
        return losses.new_zeros(len(tokens)).index_add_(0, blocks, losses[: len(blocks)])

    def temporary_bytes(self, tokens: int) -> int:
        return self.inner.temporary_bytes(tokens)

    def _shape(self, positions: NDArray[np.int64], compiled: bool) -> tuple[int, int]:
        """A row for each text. Under torch.compile both sizes are powers of two, which leaves few shapes."""
        texts, longest = int((positions == 0).sum()), int(positions.max()) + 1
        if not compiled:
            return texts, longest
        width = next_power_of_two(max(longest, _NARROWEST_COMPILED))
        return next_power_of_two(texts), min(width, positions.shape[1])


def next_power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _isolates_packed_texts(model: PreTrainedModel) -> bool:
    """Tests the model. Those with Mamba layers, or that compute their own positions, silently fail."""
    tokens = torch.arange(5, 13, device=model.device)[None]
    try:
        with torch.no_grad(), separating_texts(model):
            packed = model(input_ids=tokens, position_ids=(tokens - 5) % 4, use_cache=False).logits[0, 4:]
            alone = model(input_ids=tokens[:, 4:], use_cache=False).logits[0]
    except (TypeError, ValueError):
        return False
    return not (packed - alone).norm() > _TOLERANCE * alone.norm()
