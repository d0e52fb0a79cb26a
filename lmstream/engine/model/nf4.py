"""Quantizes to NF4 on a CPU, with the bits of bitsandbytes but without its slow search for each level."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK_SIZE = 64  # elements that share a scale
_SCALES_BLOCK_SIZE = 256  # the scales are quantized too
_CHUNK = 1 << 17  # elements that are compared at a time, so that they stay in the CPU's cache
_SMALLEST_SCALE = 1e-38


def quantize_nf4(weight: Tensor, functional: Any) -> tuple[Tensor, Any]:
    """Stands in for `quantize_4bit` of bitsandbytes' `functional`, for a weight of whole blocks."""
    levels = functional.get_4bit_type("nf4", device=weight.device)
    midpoints = (levels[:-1] + levels[1:]) / 2
    blocks = weight.reshape(-1, BLOCK_SIZE).float()
    scales = blocks.abs().amax(dim=1)
    scaled = blocks * scales.clamp(min=_SMALLEST_SCALE).reciprocal()[:, None]
    chunks = [each.numpy() for each in scaled.view(-1).split(_CHUNK)]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        parts = list(threads.map(partial(_packed, midpoints.numpy()), chunks))
    offset = scales.mean()
    rounded_scales, scales_state = functional.quantize_blockwise(
        scales - offset, blocksize=_SCALES_BLOCK_SIZE
    )
    state = functional.QuantState(
        absmax=rounded_scales,
        shape=weight.shape,
        dtype=weight.dtype,
        blocksize=BLOCK_SIZE,
        code=levels,
        quant_type="nf4",
        offset=offset,
        state2=scales_state,
    )
    return torch.cat(parts)[:, None], state


def _packed(midpoints: NDArray[np.float32], values: NDArray[np.float32]) -> Tensor:
    """A value's level is the number of midpoints below it. NumPy's comparisons are vectorized."""
    levels = np.zeros(len(values), np.uint8)
    for midpoint in midpoints:
        levels += (values > midpoint).view(np.uint8)
    return torch.from_numpy(levels[::2] * 16 + levels[1::2])
