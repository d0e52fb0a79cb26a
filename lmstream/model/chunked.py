"""An output layer and its cross-entropy in chunks of tokens, so that all logits are never held at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Logits at a time. Each chunk passes over the weight's whole gradient, so smaller ones are slower.
CHUNK_LOGITS = {"cpu": 1 << 25, "mps": 1 << 26, "cuda": 1 << 27}


@dataclass(frozen=True)
class Finish:
    """What some models do to their logits before the softmax."""

    scale: float = 1.0
    cap: float | None = None


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, finish: Finish
) -> Tensor:
    """The loss of each target, with no gradient."""
    return _in_chunks(hidden, weight, bias, targets, finish, 1.0, [None] * 3)


class TotalLoss(torch.autograd.Function):
    """The gradients are made along with the loss, while each chunk's logits are still at hand.

    `factor` is the gradient that the total will be given. Half precision needs it now, as it is the
    loss scale that keeps the products within range.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        finish: Finish,
        factor: float,
    ) -> Tensor:
        ctx.factor, ctx.gradients = (
            factor,
            [
                torch.empty_like(each, dtype=torch.float32) if each is not None and needed else None
                for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
            ],
        )
        return _in_chunks(hidden, weight, bias, targets, finish, factor, ctx.gradients).sum()

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to adopt them as they are, without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        ratio = given / (ctx.factor or 1)
        return *(None if each is None else each.mul_(ratio) for each in gradients), None, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    finish: Finish,
    factor: float,
    gradients: list[Tensor | None],
) -> Tensor:
    """Fills those of `gradients` that are not None: of the hidden states, the weight and the bias."""
    kind, (of_hidden, of_weight, of_bias) = hidden.device.type, gradients
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    chunks = max(1, -(-len(hidden) * len(weight) // CHUNK_LOGITS[kind]))
    with torch.autocast(kind, enabled=False):
        for number in range(chunks):
            rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
            logits = torch.nn.functional.linear(hidden[rows], weight, bias).float()
            slope = _finish(logits, finish)
            places = targets[rows, None]
            torch.log_softmax(logits, 1, out=logits)
            losses[rows] = -logits.gather(1, places)[:, 0]
            if all(each is None for each in gradients):
                continue
            logits.exp_().scatter_(1, places, torch.expm1(-losses[rows, None])).mul_(factor * finish.scale)
            errors = (logits if slope is None else logits.mul_(slope)).to(dtype)
            if of_hidden is not None:
                of_hidden[rows] = errors @ weight
            if of_weight is not None and dtype == torch.float32:
                of_weight.addmm_(errors.T, hidden[rows], beta=bool(number) * 1.0)
            elif of_weight is not None:
                (of_weight.add_ if number else of_weight.copy_)(errors.T @ hidden[rows])
            if of_bias is not None:
                (of_bias.add_ if number else of_bias.copy_)(logits.sum(0))
            del logits, errors, slope  # before the next chunk's are made
    return losses


def _finish(logits: Tensor, finish: Finish) -> Tensor | None:
    """In place. Returns the slope of the cap."""
    if finish.scale != 1:
        logits.mul_(finish.scale)
    if not finish.cap:
        return None
    slope = 1 - logits.div_(finish.cap).tanh_().square()
    logits.mul_(finish.cap)
    return slope
