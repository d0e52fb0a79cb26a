"""The arithmetic that a model's passes need, and the most that a device does in a second."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import nn

from lmstream.device.device import DTYPES, Device
from lmstream.model.fast_path import cpu_kernels
from lmstream.model.layers import layers_of
from lmstream.model.types import PreTrainedModel

_LONG_ENOUGH = 0.01  # seconds, for one product
_SIZES = {"cpu": (128, 256, 512, 1024), "mps": (1024, 2048, 4096), "cuda": (2048, 4096, 8192)}
_TRIES = 4


@dataclass(frozen=True)
class ModelFlops:
    """Of a pass there and back, as in PaLM (Chowdhery et al. 2022). Recomputing does not count."""

    a_token: float
    a_pair: float  # of positions in a block, for attention
    a_target: float

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config, layers, head = model.config.get_text_config(), layers_of(model), model.get_output_embeddings()
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
        active = (getattr(config, "num_experts_per_tok", None) or 1) / experts
        matrices = [each for layer in layers for each in layer.parameters() if each.ndim > 1]
        return cls(
            sum(_operations(each) * (active if each.ndim > 2 else 1) for each in matrices),
            12 * len(layers) * model.get_input_embeddings().weight.shape[1],
            _operations(head.weight) if isinstance(head, nn.Linear) else 0,
        )

    def of_pass(self, blocks: int, length: int, targets: int) -> float:
        return blocks * length * (self.a_token + self.a_pair * length) + targets * self.a_target


@cache
def matrix_peak(device: Device) -> float:
    """Operations a second, in the best of a few large products at the device's precision."""
    best = 0.0
    with cpu_kernels(max(_SIZES["cpu"])) if device.is_cpu else nullcontext():
        for size in _SIZES[device.torch_device.type]:
            matrix = torch.full(
                (size, size), 1 / size, device=device.torch_device, dtype=DTYPES[device.precision]
            )
            seconds = min(_timed(matrix, other, device) for other in [matrix, matrix.T] * _TRIES)
            best = max(best, 2 * size**3 / seconds)
            if seconds > _LONG_ENOUGH:
                break
    return best


def _timed(left: torch.Tensor, right: torch.Tensor, device: Device) -> float:
    device.synchronize()
    started = time.perf_counter()
    torch.mm(left, right)
    device.synchronize()
    return time.perf_counter() - started


def _operations(weight: torch.Tensor) -> int:
    """Two each for the output, for the input's gradient, and for its own."""
    return (4 + 2 * weight.requires_grad) * weight.numel()
