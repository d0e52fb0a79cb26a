"""`train.optimizer=muon`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lmstream.base.config.schema import TrainSettings
from lmstream.engine.optimizers.adamw import AdamW
from lmstream.engine.optimizers.spec import NamedParameter, OptimizerSpec, ParamGroup, TrainedSizes

_ADAMW_SHARE = 1 / 3  # of the rate; at Muon's best rate, AdamW would make the head forget rare tokens


class Muon(OptimizerSpec):
    """torch's Muon for the matrices in the layers, and AdamW for embeddings, the head, norms and experts."""

    state_layout = "muon"
    can_offload = False

    def groups(self, named_parameters: Sequence[NamedParameter]) -> list[ParamGroup]:
        own = [each for each in named_parameters if _is_hidden_matrix(each)]
        others = [each for each in named_parameters if not _is_hidden_matrix(each)]
        return [ParamGroup(self, own), *AdamW().split_by_decay(others, _ADAMW_SHARE)]

    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        # Its updates are then as large as AdamW's, so the usual rates suit it.
        return torch.optim.Muon(groups, adjust_lr_fn="match_rms_adamw")

    def state_bytes(self, sizes: TrainedSizes) -> int:
        return 4 * sizes.total

    def temporary_bytes(self, sizes: TrainedSizes) -> int:
        return 14 * sizes.largest  # an update in fp32, and five matrices of the iteration in bf16

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        return {"momentum_buffer": torch.zeros_like(weight, dtype=torch.float32)}


def _is_hidden_matrix(each: NamedParameter) -> bool:
    return each.weight.ndim == 2 and not (each.is_embedding or each.is_head or each.is_bias_or_norm)
