"""`train.optimizer=adamw`."""

from typing import Any

import torch
from torch import Tensor

from lmstream.base.config.schema import TrainSettings
from lmstream.engine.optimizers.spec import OptimizerSpec, TrainedSizes


class AdamW(OptimizerSpec):
    """torch's fused AdamW, with two fp32 moments for each weight."""

    state_layout = "adam"

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            groups, betas=(settings.betas[0], settings.betas[1]), eps=settings.epsilon, fused=True
        )

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 8 * sizes.total

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        moments = {name: torch.zeros_like(weight, dtype=torch.float32) for name in ("exp_avg", "exp_avg_sq")}
        return {"step": torch.zeros((), device=weight.device), **moments}
