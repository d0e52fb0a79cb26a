"""What CUDA's kernels do, where the CPU's differ. These take and return CPU tensors."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from tests.simulated_cuda import flash_attention
from tests.simulated_cuda.device import cuda_error, simulated

Kernel = Callable[..., Any]

_HALVES = (torch.float16, torch.bfloat16)
_DROPPED_BITS = 0x1FFF  # TF32 keeps 10 of fp32's 23 bits of mantissa
_LARGE = 1 << 22
_ASSERTED = "device-side assert triggered"


def kernel_for(op: OpOverload) -> Kernel:
    name = op.overloadpacket.__name__
    if name in ("mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_"):
        return partial(_product, name)
    if name in ("_softmax", "_log_softmax"):
        return lambda values, dim, widen, **out: op(values.float() if widen else values, dim, False, **out)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return lambda *args, **out: op(*args[:3], args[0].dtype, **out).to(args[3])
    if name in flash_attention.KERNELS:
        return flash_attention.KERNELS[name]
    if name == "_conj":  # a lazy conjugate is a flag, which the device's tensors do not carry
        return torch.conj_physical
    if name == "histc":  # a CPU counts only floats
        return lambda values, *args: op(values.double(), *args).to(values.dtype)
    if name == "multinomial":
        return partial(_multinomial, op)
    if name in ("embedding", "index_select", "gather", "nll_loss_forward"):
        return partial(_look_up, op)
    return op._op  # without the call in Python around it


def _product(
    name: str, *args: Any, out: Tensor | None = None, out_dtype: Any = None, **scales: Any
) -> Tensor:
    """Adds up in fp32, as a GPU does. Most CPUs are very slow in half precision anyway."""
    if isinstance(args[-1], torch.dtype):
        *args, out_dtype = args
    *added, left, right = args
    dtype = left.dtype
    if out_dtype not in (None, dtype) and not (out_dtype == torch.float32 and dtype in _HALVES):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    out_dtype, out = out_dtype or dtype, added[0] if name.endswith("_") else out
    if right.dtype != dtype or any(each.dtype not in (dtype, out_dtype) for each in added):
        raise RuntimeError(f"{name} needs tensors of the same dtype, but got {[each.dtype for each in args]}")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {out_dtype}, but got {out.dtype} instead")
    if name == "mm" and _is_large_and_uniform(left) and _is_large_and_uniform(right):
        # Such products only measure the device's speed, and would take a CPU seconds.
        value = torch.mm(left[:1].float(), right[:, :1].float()).item()
        result = torch.full((len(left), right.shape[1]), value, dtype=out_dtype)
    else:
        if dtype in _HALVES:
            added, left, right = [each.float() for each in added], left.float(), right.float()
        elif dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
            left, right = _in_tf32(left, right)
        result = getattr(torch, name.rstrip("_"))(*added, left, right, **scales).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _is_large_and_uniform(matrix: Tensor) -> bool:
    if matrix.numel() < _LARGE:
        return False
    least, most = (matrix if matrix.is_contiguous() else matrix.T).aminmax()
    return bool(least == most)


def _in_tf32(left: Tensor, right: Tensor) -> list[Tensor]:
    """cuBLAS picks a kernel by shape, and kernels round differently. So the shapes say where to round."""
    carry = zlib.crc32(repr((*left.shape, *right.shape)).encode()) & _DROPPED_BITS
    return [((each.view(torch.int32) + carry) & ~_DROPPED_BITS).view(torch.float32) for each in (left, right)]


def _multinomial(op: OpOverload, chances: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (chances.isfinite().all() and (chances >= 0).all() and (chances.sum(-1) > 0).all()):
        simulated.failure = _ASSERTED  # the host hears of it only at its next call
        chances = torch.ones_like(chances)
    return op(chances, *args, **kwargs)


def _look_up(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if not any(words in str(error) for words in ("index out of range", "is out of bounds")):
            raise
        simulated.failure = _ASSERTED
        raise cuda_error(_ASSERTED) from error
