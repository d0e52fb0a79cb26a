"""A model transform, written as CONTRIBUTING.md says."""

from functools import partial

from torch.autograd.graph import save_on_cpu

from lmstream.engine.model.freezing import keep_frozen
from lmstream.engine.model_transform import ModelTransform


class LeanMlps(ModelTransform):
    """Freezes the weights of each MLP, and keeps its activations in main memory."""

    def choose_weights(self, model, config, start):
        keep_frozen(model, [name for name, _ in model.named_parameters() if ".mlp." in name])

    def prepare(self, model, setup):
        for name, module in model.named_modules():
            if name.endswith(".mlp"):
                module.forward = partial(offloaded, module.forward)


def offloaded(forward, hidden):
    with save_on_cpu():
        return forward(hidden)
