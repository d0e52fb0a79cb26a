"""Computes the output layer and its cross-entropy in chunks of tokens, to never hold all logits at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lmstream.engine.device.device import is_ampere_or_later

# Logits in one chunk. Each chunk updates the weight's whole gradient, so smaller chunks are slower.
CHUNK_LOGITS = {"cpu": 1 << 25, "mps": 1 << 26, "cuda": 1 << 27}
FUSED_CHUNK_LOGITS = 1 << 29  # larger, as the fused kernel makes no fp32 copy of the logits
_ALIGNED_TOKENS = 64
_CACHE_LINE = 16  # fp32 values


@dataclass(frozen=True)
class LogitTransform:
    """The scaling and tanh soft-capping that some models apply to their logits before the softmax."""

    scale: float = 1.0
    cap: float | None = None


def pad_vocabulary(
    weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> tuple[Tensor, Tensor | None]:
    """Pads the vocabulary with tokens of logit -inf, since a GPU multiplies unaligned sizes slowly."""
    if not weight.is_cuda or len(weight) % 8 == 0 or transform.cap:  # a cap would make -inf finite
        return weight, bias
    extra, bias = -len(weight) % _ALIGNED_TOKENS, weight.new_zeros(len(weight)) if bias is None else bias
    return functional.pad(weight, (0, 0, 0, extra)), functional.pad(bias, (0, extra), value=-torch.inf)


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Returns the loss of each target, without gradients."""
    return _chunked_losses(hidden, weight, bias, targets, transform, 1.0, [None] * 3, fused=False)


class ChunkedLossFunction(torch.autograd.Function):
    """Returns the summed loss. It computes the gradients in `forward`, while each chunk's logits exist.

    `factor` is the gradient that `backward` will be given. Half precision needs it in advance, because it
    holds the loss scale that keeps the products in range. `fused` compiles the softmax and its gradient.
    `observe` is given the loss of each target.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        factor: float,
        fused: bool,
        observe: Callable[[Tensor], None] = lambda losses: None,
    ) -> Tensor:
        ctx.factor = factor
        ctx.gradients = [
            torch.empty_like(each, dtype=torch.float32) if each is not None and needed else None
            for each, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        losses = _chunked_losses(hidden, weight, bias, targets, transform, factor, ctx.gradients, fused)
        observe(losses)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        # Dropping this reference lets autograd take the tensors without copying them.
        gradients, ctx.gradients = ctx.gradients, None
        ratio = grad_output / (ctx.factor or 1)
        return *(None if each is None else each.mul_(ratio) for each in gradients), *[None] * 5


def _chunked_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    factor: float,
    gradients: list[Tensor | None],
    fused: bool,
) -> Tensor:
    """Returns each target's loss, and fills any `gradients` given: of `hidden`, `weight` and `bias`."""
    backend, (grad_hidden, grad_weight, grad_bias) = hidden.device.type, gradients
    dtype = torch.get_autocast_dtype(backend) if torch.is_autocast_enabled(backend) else torch.float32
    hidden, bias = hidden.to(dtype), None if bias is None else bias.to(dtype)
    weight = weight if weight.dtype == dtype else weight.to(dtype)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    chunks = max(1, -(-len(hidden) * len(weight) // (FUSED_CHUNK_LOGITS if fused else CHUNK_LOGITS[backend])))
    with_grad = any(each is not None for each in gradients)
    is_plain = (
        backend == "cpu" and dtype == torch.float32 and bias is None and not transform.cap and not fused
    )
    padded = _padded_logits(-(-len(hidden) // chunks), weight) if is_plain else None
    with torch.autocast(backend, enabled=False):
        for chunk in range(chunks):
            rows = slice(len(hidden) * chunk // chunks, len(hidden) * (chunk + 1) // chunks)
            if padded is None:
                logits = functional.linear(hidden[rows], weight, bias)
            else:
                logits = padded[: rows.stop - rows.start]
                logits[:, : len(weight)].addmm_(hidden[rows], weight.T, beta=0)
                logits[:, len(weight) :] = -torch.inf
            if fused and len(logits) > 1:  # torch would recompile for 0 rows and for 1
                losses[rows], dlogits = _fused_softmax(logits, targets[rows], transform, factor)
            else:
                logits = logits.float()
                losses[rows], dlogits = _softmax_in_place(logits, targets[rows], transform, factor, with_grad)
            del logits
            dlogits = dlogits[:, : len(weight)]
            if grad_bias is not None:
                (grad_bias.add_ if chunk else grad_bias.copy_)(dlogits.sum(0, dtype=torch.float32))
            dlogits = dlogits.to(dtype) if with_grad else dlogits
            if grad_hidden is not None:
                grad_hidden[rows] = dlogits @ weight
            if grad_weight is not None:
                _add_product(grad_weight, dlogits.T, hidden[rows], first=not chunk)
            del dlogits  # free it before the next chunk is computed
    return losses


def _padded_logits(rows: int, weight: Tensor) -> Tensor:
    """One buffer for all chunks. Rows a power of two apart would evict each other from a CPU's cache."""
    lines = -(-len(weight) // _CACHE_LINE) | 1
    return weight.new_empty(rows, lines * _CACHE_LINE)


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Adds `left @ right` to the fp32 tensor `total`, or overwrites `total` if `first` is set."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, beta=1.0 - first)
    elif is_ampere_or_later(total.device) and len(right):
        torch.addmm(total, left, right, out_dtype=torch.float32, beta=1.0 - first, out=total)
    else:
        (total.copy_ if first else total.add_)(left @ right)


def _softmax_in_place(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: float, with_grad: bool
) -> tuple[Tensor, Tensor]:
    """Returns the losses, and `logits` overwritten with its gradient if `with_grad` is set."""
    slope, indices = _transform_in_place(logits, transform), targets[:, None]
    torch.log_softmax(logits, 1, out=logits)
    losses = -logits.gather(1, indices)
    if with_grad:
        logits.exp_().scatter_(1, indices, torch.expm1(-losses)).mul_(factor * transform.scale)
        if slope is not None:
            logits.mul_(slope)
    return losses[:, 0], logits


def _fused_softmax(logits: Tensor, targets: Tensor, transform: LogitTransform, factor: float) -> Any:
    """Runs `_softmax` as one kernel. One compilation serves any number of rows and any loss scale."""
    targets = targets.clone()  # a slice's offset would be compiled in
    for each in (logits, targets):
        torch._dynamo.mark_dynamic(each, 0)
    return _compiled_softmax()(logits, targets, transform, logits.new_full((), factor, dtype=torch.float32))


@cache
def _compiled_softmax() -> Any:
    return torch.compile(_softmax, dynamic=False)


def _softmax(
    logits: Tensor, targets: Tensor, transform: LogitTransform, factor: Tensor
) -> tuple[Tensor, Tensor]:
    scores, slope = logits.float() * transform.scale, factor * transform.scale
    if transform.cap:
        squashed = (scores / transform.cap).tanh()
        scores, slope = squashed * transform.cap, slope * (1 - squashed.square())
    # logsumexp is written out, because the compiler recognizes this form and reads the logits once.
    top = scores.amax(1, keepdim=True)
    total = top + (scores - top).exp().sum(1, keepdim=True).log()
    one_hot = torch.arange(scores.shape[1], device=scores.device) == targets[:, None]
    dlogits = ((scores - total).exp() - one_hot.float()) * slope
    return (total - scores.gather(1, targets[:, None]))[:, 0], dlogits.to(logits.dtype)


def _transform_in_place(logits: Tensor, transform: LogitTransform) -> Tensor | None:
    """Scales and caps the logits in place. Returns the derivative of the cap, if there is one."""
    if transform.scale != 1:
        logits.mul_(transform.scale)
    if not transform.cap:
        return None
    slope = 1 - logits.div_(transform.cap).tanh_().square()
    logits.mul_(transform.cap)
    return slope
