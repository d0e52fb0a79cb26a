"""An output layer and its cross-entropy in chunks of tokens, so that all logits are never held at once."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lmstream.device.device import is_ampere_or_later

# Logits at a time. Each chunk passes over the weight's whole gradient, so smaller ones are slower.
CHUNK_LOGITS = {"cpu": 1 << 25, "mps": 1 << 26, "cuda": 1 << 27}
FUSED_CHUNK_LOGITS = 1 << 29  # which never exist in fp32
_ALIGNED_TOKENS = 64


@dataclass(frozen=True)
class LogitTransform:
    """What some models do to their logits before the softmax."""

    scale: float = 1.0
    cap: float | None = None


def aligned(weight: Tensor, bias: Tensor | None, finish: LogitTransform) -> tuple[Tensor, Tensor | None]:
    """Adds tokens that have no chance to a vocabulary of an odd size, which a GPU multiplies slowly."""
    if not weight.is_cuda or len(weight) % 8 == 0 or finish.cap:  # a cap would give them a chance
        return weight, bias
    extra, bias = -len(weight) % _ALIGNED_TOKENS, weight.new_zeros(len(weight)) if bias is None else bias
    return functional.pad(weight, (0, 0, 0, extra)), functional.pad(bias, (0, extra), value=-torch.inf)


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, finish: LogitTransform
) -> Tensor:
    """The loss of each target, with no gradient."""
    return _in_chunks(hidden, weight, bias, targets, finish, 1.0, [None] * 3, fused=False)


class ChunkedLossFunction(torch.autograd.Function):
    """The gradients are made along with the loss, while each chunk's logits are still at hand.

    `factor` is the gradient that the total will be given. Half precision needs it now, as it is the
    loss scale that keeps the products within range. `fused` compiles the softmax and its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        finish: LogitTransform,
        factor: float,
        fused: bool,
    ) -> Tensor:
        ctx.factor, ctx.gradients = (
            factor,
            [
                torch.empty_like(each, dtype=torch.float32) if each is not None and needed else None
                for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
            ],
        )
        return _in_chunks(hidden, weight, bias, targets, finish, factor, ctx.gradients, fused).sum()

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of them allows autograd to adopt them as they are, without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        ratio = given / (ctx.factor or 1)
        return *(None if each is None else each.mul_(ratio) for each in gradients), None, None, None, None


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    finish: LogitTransform,
    factor: float,
    gradients: list[Tensor | None],
    fused: bool,
) -> Tensor:
    """Fills those of `gradients` that are not None: of the hidden states, the weight and the bias."""
    kind, (of_hidden, of_weight, of_bias) = hidden.device.type, gradients
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
    hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    chunks = max(1, -(-len(hidden) * len(weight) // (FUSED_CHUNK_LOGITS if fused else CHUNK_LOGITS[kind])))
    wanted = any(each is not None for each in gradients)
    with torch.autocast(kind, enabled=False):
        for number in range(chunks):
            rows = slice(len(hidden) * number // chunks, len(hidden) * (number + 1) // chunks)
            logits = functional.linear(hidden[rows], weight, bias)
            if fused and len(logits) > 1:  # torch would compile anew for one row, and for none
                losses[rows], errors = _fused_softmax(logits, targets[rows], finish, factor)
            else:
                logits = logits.float()
                losses[rows], errors = _softmax_in_place(logits, targets[rows], finish, factor, wanted)
            del logits
            if of_bias is not None:
                (of_bias.add_ if number else of_bias.copy_)(errors.sum(0, dtype=torch.float32))
            errors = errors.to(dtype) if wanted else errors
            if of_hidden is not None:
                of_hidden[rows] = errors @ weight
            if of_weight is not None:
                _add_product(of_weight, errors.T, hidden[rows], first=not number)
            del errors  # before the next chunk's are made
    return losses


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total` is in fp32, and holds nothing yet if this is the `first`."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=1.0 - first)
    elif is_ampere_or_later(total.device) and len(right):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=1.0 - first, out=total)
    else:
        (total.copy_ if first else total.add_)(left @ right)


def _softmax_in_place(
    logits: Tensor, targets: Tensor, finish: LogitTransform, factor: float, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """The losses, and the gradient of the logits, in their place."""
    slope, places = _finish(logits, finish), targets[:, None]
    torch.log_softmax(logits, 1, out=logits)
    losses = -logits.gather(1, places)
    if with_gradient:
        logits.exp_().scatter_(1, places, torch.expm1(-losses)).mul_(factor * finish.scale)
        if slope is not None:
            logits.mul_(slope)
    return losses[:, 0], logits


def _fused_softmax(logits: Tensor, targets: Tensor, finish: LogitTransform, factor: float) -> Any:
    """The same, as one kernel. One compilation serves any number of rows and any loss scale."""
    targets = targets.clone()  # a slice's offset would be compiled in
    for each in (logits, targets):
        torch._dynamo.mark_dynamic(each, 0)
    return _compiled_softmax()(logits, targets, finish, logits.new_full((), factor, dtype=torch.float32))


@cache
def _compiled_softmax() -> Any:
    return torch.compile(_softmax, dynamic=False)


def _softmax(
    logits: Tensor, targets: Tensor, finish: LogitTransform, factor: Tensor
) -> tuple[Tensor, Tensor]:
    scores, slope = logits.float() * finish.scale, factor * finish.scale
    if finish.cap:
        squashed = (scores / finish.cap).tanh()
        scores, slope = squashed * finish.cap, slope * (1 - squashed.square())
    # Spelt out, as the compiler knows this form and reads the logits once for it.
    top = scores.amax(1, keepdim=True)
    total = top + (scores - top).exp().sum(1, keepdim=True).log()
    hit = torch.arange(scores.shape[1], device=scores.device) == targets[:, None]
    errors = ((scores - total).exp() - hit.float()) * slope
    return (total - scores.gather(1, targets[:, None]))[:, 0], errors.to(logits.dtype)


def _finish(logits: Tensor, finish: LogitTransform) -> Tensor | None:
    """In place. Returns the slope of the cap."""
    if finish.scale != 1:
        logits.mul_(finish.scale)
    if not finish.cap:
        return None
    slope = 1 - logits.div_(finish.cap).tanh_().square()
    logits.mul_(finish.cap)
    return slope
