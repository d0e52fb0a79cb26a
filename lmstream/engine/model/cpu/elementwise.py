"""RMSNorm and rotary embeddings, with backward passes that go over their tensors a third as often."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmstream.engine.model.cpu.recomputing import recomputable


def rms_norm(norm: Any, hidden: Tensor) -> Any:
    """Stands in for the `forward` of Llama's norm."""
    return _RmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]


def rotate(original: Callable[..., Any], query: Tensor, key: Tensor, *tables: Tensor, **options: Any) -> Any:
    """Stands in for Llama's `apply_rotary_pos_emb`. `tables` are the cosines and the sines."""
    if options or len(tables) != 2 or any(each.requires_grad for each in tables):
        return original(query, key, *tables, **options)
    cos, sin = (each.unsqueeze(1) for each in tables)
    return tuple(_Rotation.apply(each, cos, sin) for each in (query, key))  # type: ignore[no-untyped-call]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares: Tensor = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
        scales = squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scales)

        def normed() -> Tensor:
            return (hidden * scales).mul_(weight)

        # Without a backward pass, nothing would notice that `hidden` has been overwritten.
        return recomputable(normed) if any(ctx.needs_input_grad) else normed()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scales = ctx.saved_tensors
        products = grad_output * hidden
        grad_weight = scales.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along_hidden = (products @ weight).unsqueeze(-1) * scales.square() / len(weight)
        grad_hidden = torch.mul(grad_output, weight, out=products)
        return grad_hidden.addcmul_(hidden, along_hidden, value=-1).mul_(scales), grad_weight, None


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first, second = sin.chunk(2, -1)
        return _rotated(heads, cos, first, second, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first, second = sin.chunk(2, -1)
        return _rotated(grad_output, cos, second, first, -1), None, None


def _rotated(heads: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, direction: int) -> Tensor:
    result = heads * cos
    half = heads.shape[-1] // 2
    result[..., :half].addcmul_(heads[..., half:], first_sin, value=-direction)
    result[..., half:].addcmul_(heads[..., :half], second_sin, value=direction)
    return result
