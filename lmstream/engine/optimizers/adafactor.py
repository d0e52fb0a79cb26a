"""`train.optimizer=adafactor`."""

from typing import Any

import torch
import transformers

from lmstream.base.config.schema import TrainSettings
from lmstream.engine.optimizers.spec import OptimizerSpec, TrainedSizes


class Adafactor(OptimizerSpec):
    """Adafactor, which keeps one number for each row and each column of a matrix."""

    state_layout = "adafactor"

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        # Not torch's Adafactor, which always scales the learning rate by the size of each weight.
        optimizer: torch.optim.Optimizer = transformers.Adafactor(
            groups, lr=0.0, relative_step=False, scale_parameter=False
        )
        return optimizer

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 4 * sizes.rows_and_columns

    def temporary_bytes(self, sizes: TrainedSizes) -> int:
        return 8 * sizes.largest  # one tensor's update, and its squared gradient
