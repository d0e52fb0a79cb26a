"""An optimizer with groups of two algorithms, written as CONTRIBUTING.md says."""

import torch

from lmstream.engine.optimizers.adamw import AdamW
from lmstream.engine.optimizers.spec import OptimizerSpec, ParamGroup


class Muon(OptimizerSpec):
    """Muon for the matrices of the layers, at three times the rate, and AdamW for the rest."""

    state_layout = "muon"

    def groups(self, named_parameters):
        matrices, others = [], []
        for each in named_parameters:
            is_special = each.is_embedding or each.is_head or each.is_bias_or_norm
            (matrices if each.weight.ndim == 2 and not is_special else others).append(each)
        return [ParamGroup(self, matrices, lr_scale=3), *AdamW().groups(others)]

    def build(self, groups, settings):
        return torch.optim.Muon(groups)

    def state_bytes(self, sizes):
        return 4 * sizes.total

    def initial_state(self, weight):
        return {"momentum_buffer": torch.zeros_like(weight, dtype=torch.float32)}
