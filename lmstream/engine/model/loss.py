"""The cross-entropy of target tokens: from the model's own logits, or in chunks if that gives the same."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from lmstream.engine.model import chunked_loss
from lmstream.engine.model.chunked_loss import (
    CHUNK_LOGITS,
    ChunkedLossFunction,
    LogitTransform,
    pad_vocabulary,
)
from lmstream.engine.model.fast_path import skip_packing_check
from lmstream.engine.model.types import PreTrainedModel

NO_TARGET = -100
_LOGIT_COPIES = 3  # temporary copies of the logits that the plain loss makes
_PROBE_TOKENS = 8
# The probe's logits are scaled up to this size, as an untrained model's are too small to reveal a cap.
_PROBE_LOGITS = 20.0
_TOLERANCE = 1e-5
_WITH_ROUTER: dict[str, Any] = {"output_router_logits": True}  # an input, so that the config stays as it is


@dataclass(frozen=True)
class RouterLoss:
    """The load-balancing term that a mixture-of-experts model can add to its own loss."""

    coefficient: float
    always: bool  # the model's config asks for it


@dataclass(frozen=True)
class LossOptions:
    """What the loss needs to know about one pass."""

    factor: float = 1.0  # the gradient that `backward` will give the pass's total loss
    router_loss: bool = False  # train with it, even if the model's config does not ask
    compiled: bool = False  # the pass compiles each new shape
    fused: bool = False  # its softmax goes through torch.compile
    # The host's copy of `position_ids`. Reading the device's would wait for it.
    positions: NDArray[np.int64] | None = None
    observe: Callable[[Tensor], None] = lambda losses: None  # is given each target's loss, in training


# `LossFn.losses` with one pass's options given: (indices, targets, **the model's inputs) to losses.
TokenLosses = Callable[..., Tensor]


@dataclass
class LossFn:
    """Runs a model and computes its token loss. Tasks that compute their own loss get this base class."""

    model: PreTrainedModel
    fallback: str | None = None  # why the fast path is not taken
    router: RouterLoss | None = field(default=None, kw_only=True)
    packs: bool = field(default=False, kw_only=True)  # the model gets rows that hold several texts

    @property
    def has_router_loss(self) -> bool:
        """Whether the model has a router loss for `LossOptions.router_loss` to turn on."""
        return self.router is not None

    def adds_router_loss(self, options: LossOptions) -> bool:
        """Whether a pass that starts now adds the router loss. Evaluation never does."""
        is_wanted = self.router is not None and (options.router_loss or self.router.always)
        return is_wanted and torch.is_grad_enabled()

    def losses(self, options: LossOptions, indices: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        """Returns each block's summed loss. With gradients enabled, it may return only their total.

        `indices` are the positions, in the flattened batch, whose logits predict `targets`.
        """
        raise NotImplementedError

    def temporary_bytes(self, tokens: int) -> int:
        """Returns the memory that computing the loss of so many tokens needs for a moment."""
        return 0


@dataclass
class ModelLoss(LossFn):
    """Computes the loss from the model's full logits, or uses the model's own loss if that has more terms."""

    auxiliary: bool = False  # the model's loss has an extra term, such as a z-loss
    shifted: bool = False  # each position predicts the next token, not its own

    def losses(self, options: LossOptions, indices: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        tokens = inputs["input_ids"]
        labels = torch.full_like(tokens, NO_TARGET).flatten().index_put_((indices,), targets)
        if (self.auxiliary or self.adds_router_loss(options)) and torch.is_grad_enabled() and len(indices):
            inputs |= _WITH_ROUTER if self.adds_router_loss(options) else {}
            inputs["labels"] = labels.view_as(tokens).roll(self.shifted * 1, 1)
            with _packing_check(inputs):
                outputs = self.model(**inputs)
            logits = outputs.logits.detach().flatten(0, 1).float()
            options.observe(
                functional.cross_entropy(logits, labels, reduction="none").index_select(0, indices)
            )
            loss: Tensor = outputs.loss
            return loss[None] * len(indices)
        with _packing_check(inputs):
            logits = self.model(**inputs).logits.flatten(0, 1).float()
        each = functional.cross_entropy(logits, labels, reduction="none")
        options.observe(each.detach().index_select(0, indices))
        return each.view_as(tokens).sum(dim=1)

    def temporary_bytes(self, tokens: int) -> int:
        return 4 * _LOGIT_COPIES * tokens * len(self.model.get_input_embeddings().weight)


@dataclass
class ChunkedCrossEntropy(LossFn):
    """Intercepts the input of the output layer, and computes the loss in chunks at the targets only."""

    transform: LogitTransform = LogitTransform()  # noqa: RUF009  # it is frozen

    def losses(self, options: LossOptions, indices: Tensor, targets: Tensor, **inputs: Any) -> Tensor:
        layer, captured = self.model.get_output_embeddings(), []
        inputs |= _WITH_ROUTER if self.adds_router_loss(options) else {}

        def capture(hidden: Tensor) -> Tensor:
            captured.append(hidden)
            return hidden[:, :0]

        with _mapping_input(layer, capture), _packing_check(inputs):
            outputs = self.model(**inputs)
        [(blocks, length, _)] = [each.shape for each in captured]
        hidden = captured[0].flatten(0, 1).index_select(0, indices)
        table = pad_vocabulary(layer.weight, _unwrapped(layer).bias, self.transform)
        args = (hidden, *table, targets, self.transform)
        if torch.is_grad_enabled():
            how = (options.factor, options.fused, options.observe)
            total: Tensor = ChunkedLossFunction.apply(*args, *how)  # type: ignore[no-untyped-call]
            if self.router and self.adds_router_loss(options):
                # The model adds it to a mean, and this is a sum. Autograd gives it `factor` as usual.
                total = total + self.router.coefficient * len(indices) * outputs.aux_loss.float()
            return total[None]
        each = chunked_loss.token_losses(*args)
        return each.new_zeros(blocks * length).index_put_((indices,), each).view(blocks, length).sum(dim=1)

    def temporary_bytes(self, tokens: int) -> int:
        weight = self.model.get_output_embeddings().weight
        return 4 * min(tokens * len(weight), CHUNK_LOGITS[weight.device.type])


def choose_loss_fn(model: PreTrainedModel, fast: bool, shifted: bool) -> LossFn:
    """Returns the chunked loss if `fast` is set and it matches the model's own loss on a test input."""
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    tokens = torch.arange(_PROBE_TOKENS, device=model.device)[None] + 5
    indices = torch.arange(_PROBE_TOKENS - shifted, device=model.device)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)
    router = _find_router_loss(model, tokens)
    chunked = ChunkedCrossEntropy(model, transform=LogitTransform(scale, cap), router=router)

    def agrees(loss_fn: LossFn) -> bool:
        losses = loss_fn.losses(LossOptions(), indices, tokens[0, shifted:], input_ids=tokens)
        loss = losses.sum() / len(indices)
        if loss_fn.router:  # which `losses` leaves out without gradients
            loss += loss_fn.router.coefficient * model(input_ids=tokens, **_WITH_ROUTER).aux_loss.float()
        options = _WITH_ROUTER if loss_fn.router else {}
        expected = model(input_ids=tokens, labels=tokens, **options).loss if options else own
        return not abs(loss - expected) > _TOLERANCE * max(1, expected)  # NaN passes: it proves nothing

    def amplify(hidden: Tensor) -> Tensor:
        return hidden * (_PROBE_LOGITS / functional.linear(hidden, layer.weight).std().clamp(min=1e-6))

    plain = type(_unwrapped(layer)) is nn.Linear
    with torch.no_grad(), _mapping_input(layer if plain else nn.Identity(), amplify):
        own = model(input_ids=tokens, labels=tokens).loss
        try:
            if fast and plain and agrees(chunked):
                return chunked
        except (RuntimeError, ValueError, IndexError):
            pass  # the model does not call its output layer exactly once, on all positions
        auxiliary = not agrees(ModelLoss(model))
    why = "adds a term of its own to the loss" if auxiliary else "does more than lmstream's fast loss knows"
    fallback = f"a {type(model).__name__} {why}, so its own loss is used" if fast else None
    return ModelLoss(model, fallback, auxiliary, shifted, router=router)


def _packing_check(inputs: dict[str, Any]) -> AbstractContextManager[None]:
    """On a GPU, transformers' search for packed texts either waits for it or ends in a dense mask."""
    return nullcontext() if "position_ids" in inputs else skip_packing_check()


def _unwrapped(layer: nn.Module) -> Any:
    """For new tokens, peft wraps the output layer. The wrapper's `weight` has their trained rows in it."""
    return getattr(layer, "original_module", layer)


def _find_router_loss(model: PreTrainedModel, tokens: Tensor) -> RouterLoss | None:
    """Returns None unless the model has a coefficient above 0, and computes the loss when it is asked to."""
    owners, names = (model, model.config.get_text_config()), ("router_aux_loss_coef", "aux_loss_coef")
    coefficient = next(
        (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), 0
    )
    if not coefficient or coefficient < 0:
        return None

    def computes_it(**options: Any) -> bool:
        with torch.no_grad():
            return isinstance(getattr(model(input_ids=tokens, **options), "aux_loss", None), Tensor)

    try:
        return RouterLoss(coefficient, always=computes_it()) if computes_it(**_WITH_ROUTER) else None
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
        return None  # such as a model without experts, in a family that usually has them


@contextmanager
def _mapping_input(layer: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, args: (change(args[0]),)):
        yield
