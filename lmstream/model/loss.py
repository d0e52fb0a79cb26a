"""From a model's inputs to the loss of its target tokens: the model's own way, or a checked faster one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmstream.model.chunked_loss import (
    CHUNK_LOGITS,
    ChunkedLossFunction,
    LogitTransform,
    aligned,
    token_losses,
)
from lmstream.model.fast_path import whole_rows
from lmstream.model.types import PreTrainedModel

NO_TARGET = -100
_LOGIT_COPIES = 3  # beside the one kept, made and dropped around the loss
_PROBE_TOKENS = 8
# Fresh weights give logits so small that a cap would not show, so the probe's are made this large.
_PROBE_LOGITS = 20.0
_TOLERANCE = 1e-5


@dataclass
class LossFn:
    """For a task that takes its loss from the model by itself."""

    model: PreTrainedModel
    factor: float = 1.0  # the gradient that this pass's total loss will be given
    fallback: str | None = None  # why the fast path is not taken
    fused: bool = field(default=False, kw_only=True)  # this pass's softmax goes through torch.compile

    def losses(self, places: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        """The summed loss of each block's targets; where gradients are kept, perhaps only the total.

        `places` count through the blocks' positions, row after row, to those that predict `targets`.
        """
        raise NotImplementedError

    def temporary_bytes(self, tokens: int) -> int:
        """The memory that the loss of so many tokens takes and gives back again."""
        return 0


@dataclass
class ModelLoss(LossFn):
    auxiliary: bool = False  # the model's loss has a further term, such as its routers'
    shifted: bool = False

    def losses(self, places: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        tokens = inputs["input_ids"]
        labels = torch.full_like(tokens, NO_TARGET).flatten().index_put_((places,), targets)
        if self.auxiliary and torch.is_grad_enabled() and len(places):
            own: Tensor = self.model(**inputs, labels=labels.view_as(tokens).roll(self.shifted * 1, 1)).loss
            return own[None] * len(places)
        logits = self.model(**inputs).logits.flatten(0, 1).float()
        return functional.cross_entropy(logits, labels, reduction="none").view_as(tokens).sum(dim=1)

    def temporary_bytes(self, tokens: int) -> int:
        return 4 * _LOGIT_COPIES * tokens * len(self.model.get_input_embeddings().weight)


@dataclass
class ChunkedCrossEntropy(LossFn):
    finish: LogitTransform = LogitTransform()  # noqa: RUF009  # it is frozen

    def losses(self, places: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        layer, caught = self.model.get_output_embeddings(), []

        def catch(hidden: Tensor) -> Tensor:
            caught.append(hidden)
            return hidden[:, :0]

        with _before(layer, catch), nullcontext() if "position_ids" in inputs else whole_rows():
            self.model(**inputs)
        [(blocks, length, _)] = [each.shape for each in caught]
        hidden = caught[0].flatten(0, 1).index_select(0, places)
        given = (hidden, *aligned(layer.weight, layer.bias, self.finish), targets, self.finish)
        if torch.is_grad_enabled():
            total: Tensor = ChunkedLossFunction.apply(*given, self.factor, self.fused)  # type: ignore[no-untyped-call]
            return total[None]
        each = token_losses(*given)
        return each.new_zeros(blocks * length).index_put_((places,), each).view(blocks, length).sum(dim=1)

    def temporary_bytes(self, tokens: int) -> int:
        weight = self.model.get_output_embeddings().weight
        return 4 * min(tokens * len(weight), CHUNK_LOGITS[weight.device.type])


def choose_loss_fn(model: PreTrainedModel, fast: bool, shifted: bool) -> LossFn:
    """The chunked one only if it gives the model's own loss. `shifted` places predict the next token."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    tokens = torch.arange(_PROBE_TOKENS, device=model.device)[None] + 5
    places = torch.arange(_PROBE_TOKENS - shifted, device=model.device)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    chunked = ChunkedCrossEntropy(
        model, finish=LogitTransform(scale, getattr(config, "final_logit_softcapping", None))
    )

    def agrees(loss_fn: LossFn) -> bool:
        loss = loss_fn.losses(places, tokens[0, shifted:], input_ids=tokens).sum() / len(places)
        return not abs(loss - own) > _TOLERANCE * max(1, own)  # weights that are not finite prove nothing

    def amplify(hidden: Tensor) -> Tensor:
        return hidden * (_PROBE_LOGITS / functional.linear(hidden, layer.weight).std().clamp(min=1e-6))

    plain = type(layer) is nn.Linear
    with torch.no_grad(), _before(layer if plain else nn.Identity(), amplify):
        own = model(input_ids=tokens, labels=tokens).loss
        try:
            if fast and plain and agrees(chunked):
                return chunked
        except (RuntimeError, ValueError, IndexError):
            pass  # it does not call its output layer once, on all positions
        auxiliary = not agrees(ModelLoss(model))
    does = "adds a term of its own to the loss" if auxiliary else "does more than lmstream's fast loss knows"
    return ModelLoss(model, 1.0, f"a {type(model).__name__} {does}" if fast else None, auxiliary, shifted)


@contextmanager
def _before(layer: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, given: (change(given[0]),)):
        yield
