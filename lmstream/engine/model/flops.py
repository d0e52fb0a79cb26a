"""Counts a model's FLOPs and measures a device's peak FLOP/s, which together give its utilization."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Self

import torch
from torch import nn

from lmstream.engine.device.device import DTYPES, Device
from lmstream.engine.model.attention.attention_span import attended_share
from lmstream.engine.model.experts import experts_per_token, fused_experts
from lmstream.engine.model.layers import layers_of
from lmstream.engine.model.quantized import count_weights
from lmstream.engine.model.types import PreTrainedModel

_LONG_ENOUGH = 0.01  # seconds for one matmul, beyond which no larger size is tried
_SIZES = {"cpu": (128, 256, 512, 1024), "mps": (1024, 2048, 4096), "cuda": (2048, 4096, 8192)}
_TRIES = 4


@dataclass(frozen=True)
class ModelFlops:
    """The FLOPs of a forward and backward pass, as in PaLM (Chowdhery et al. 2022), without recomputation."""

    per_token: float
    per_pair: float  # of positions in a block, for attention
    per_target: float
    attended: Callable[[int], float] = field(compare=False)  # the share of a block's pairs, by its length

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        layers, head = layers_of(model), model.get_output_embeddings()
        shares = _active_shares(model)
        matrices = [each for layer in layers for each in layer.parameters() if each.ndim > 1]
        return cls(
            sum(_flops_per_token(each) * shares.get(id(each), 1) for each in matrices),
            12 * len(layers) * model.get_input_embeddings().weight.shape[1],
            _flops_per_token(head.weight) if isinstance(head, nn.Linear) else 0,
            partial(attended_share, model.config.get_text_config(), len(layers)),
        )

    def for_batch(self, blocks: int, length: int, targets: int) -> float:
        attention = self.per_pair * length * self.attended(length)
        return blocks * length * (self.per_token + attention) + targets * self.per_target


@cache
def measure_peak_flops(device: Device) -> float:
    """The FLOP/s of the best of a few large matmuls. Call it with the kernels of a pass in use."""
    best, dtype = 0.0, DTYPES[device.precision]
    for size in _SIZES[device.torch_device.type]:
        matrix = torch.full((size, size), 1 / size, device=device.torch_device, dtype=dtype)
        seconds = _time_matmul(matrix, device)
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH:
            break
    return best


def _time_matmul(matrix: torch.Tensor, device: Device) -> float:
    seconds = []
    for other in [matrix, matrix.T] * _TRIES:
        device.synchronize()
        started = time.perf_counter()
        torch.mm(matrix, other)
        device.synchronize()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def _active_shares(model: PreTrainedModel) -> dict[int, float]:
    """The share of each expert tensor, or of its adapter, that one token uses, by the tensor's id."""
    config, active = model.config.get_text_config(), experts_per_token(model)
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    shares = {id(each): active / count for each in model.parameters() if each.ndim > 2 and len(each) == count}
    for experts in fused_experts(model):
        shares |= {id(each): active / experts.module.num_experts for each in experts.outermost.parameters()}
    return shares


def _flops_per_token(weight: torch.Tensor) -> int:
    """Each element costs 2 FLOPs for the output, 2 for the input's gradient, and 2 for its own if any."""
    return (4 + 2 * weight.requires_grad) * count_weights([weight])
