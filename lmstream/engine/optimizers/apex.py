"""`train.optimizer=apex`."""

from typing import Any

import torch
from torch import nn

from lmstream.base import phrases
from lmstream.base.config.schema import TrainSettings
from lmstream.base.errors import InputError
from lmstream.engine.optimizers.adamw import AdamW

_REMEDY = "or set train.optimizer=adamw, which is fused too"


class ApexAdam(AdamW):
    """FusedAdam from NVIDIA's apex. It has AdamW's state, so a run can switch between the two."""

    can_offload = False

    def check(self, device: torch.device) -> None:
        try:
            from apex.optimizers import FusedAdam
        except ImportError:
            raise InputError(
                "train.optimizer=apex needs NVIDIA's apex, which is not installed",
                "build it from github.com/NVIDIA/apex (the PyPI package of that name is something else)",
                _REMEDY,
            ) from None
        if device.type != "cuda":
            raise InputError("train.optimizer=apex works only on CUDA", f"use a GPU, {_REMEDY}")
        try:
            FusedAdam([nn.Parameter(torch.zeros(1))])
        except (RuntimeError, ImportError) as error:
            raise InputError(
                f"train.optimizer=apex needs apex's CUDA extension: {phrases.first_line(error)}",
                "build apex again with APEX_CPP_EXT=1 APEX_CUDA_EXT=1",
                _REMEDY,
            ) from None

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        from apex.optimizers import FusedAdam

        optimizer: torch.optim.Optimizer = FusedAdam(
            groups, betas=(settings.betas[0], settings.betas[1]), eps=settings.epsilon
        )
        return optimizer

    def group_options(self, state: dict[str, Any]) -> dict[str, Any]:
        # apex counts steps per group, and a weight that was unfrozen late has taken fewer.
        return {"step": int(state["step"])}

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()
        torch._foreach_add_([state["step"] for state in optimizer.state.values()], 1)
