"""`train.optimizer=adamw8bit`."""

from typing import Any

import torch
from torch import Tensor

from lmstream.config.schema import TrainSettings
from lmstream.imports import import_bitsandbytes
from lmstream.model.quantized import check_bitsandbytes
from lmstream.optimizers.spec import OptimizerSpec, TrainedSizes

_BLOCK = 256  # elements that share a scale


class AdamW8bit(OptimizerSpec):
    """bitsandbytes' AdamW, which keeps each moment in 8 bits, except for tensors under 4,096 elements."""

    state_layout = "adam8bit"

    def check(self, device: torch.device) -> None:
        check_bitsandbytes("train.optimizer=adamw8bit", device)

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer = _class()(groups, betas=tuple(settings.betas), eps=settings.epsilon)
        return optimizer

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 2 * (sizes.total + 4 * sizes.total // _BLOCK)

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        optimizer = _class()([weight])
        optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
        return dict(optimizer.state[weight])


def _class() -> Any:
    return import_bitsandbytes("train.optimizer=adamw8bit").optim.AdamW8bit
