"""Which weights are trained when only the ends of a model are, whatever its architecture."""

from collections.abc import Collection
from typing import Any

from lmstream.model.layers import weights_by_layer


def outer_layers(model: Any, each_end: int) -> set[str]:
    """All that lies outside the layers, such as embeddings and head, and so many layers at each end."""
    layers = weights_by_layer(model)
    frozen = {id(each) for weights in layers[each_end : len(layers) - each_end] for each in weights}
    return {name for name, each in model.named_parameters() if id(each) not in frozen}


def outer_leaves(model: Any, level: int) -> set[str]:
    """As ru_transformers' --unfreeze_level counts: modules that have weights and no children."""
    leaves = [each for each in model.modules() if not list(each.children()) and list(each.parameters())]
    chosen = [*leaves[: 3 + 3 * level], *leaves[-(1 + 3 * level) :]]
    trained = {id(each) for leaf in chosen for each in leaf.parameters()}
    frozen = {id(each) for leaf in leaves for each in leaf.parameters()} - trained
    return {name for name, each in model.named_parameters() if id(each) not in frozen}


def train_only(model: Any, names: Collection[str]) -> None:
    for name, each in model.named_parameters():
        each.requires_grad_(name in names)
