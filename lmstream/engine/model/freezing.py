"""Gradual unfreezing: which stage a step is in, and which weights each stage trains."""

from bisect import bisect_right
from collections.abc import Collection

from lmstream.base.config.schema import UnfreezeSettings
from lmstream.engine.model.layers import layers_of, weights_by_layer
from lmstream.engine.model.types import PreTrainedModel


def layers_by_stage(settings: UnfreezeSettings, layers: int) -> list[int]:
    """Returns the layers trained at each end, by stage. Stage 0 trains only the embeddings and head."""
    if settings.layers:
        return [0, *settings.layers]
    everything = (layers + 1) // 2
    doubling = [1 << power for power in range(everything.bit_length()) if 1 << power < everything]
    return [0, *(doubling[: len(settings.at) - 1] if isinstance(settings.at, list) else doubling), everything]


def stage_after(step: int, plateaus: int, settings: UnfreezeSettings) -> int:
    """Returns the stage that follows `step`. The result may be beyond the last stage."""
    if isinstance(settings.at, list):
        return bisect_right(settings.at, step)
    return step // settings.at if isinstance(settings.at, int) else plateaus


def earliest_last_stage(settings: UnfreezeSettings, layers: int, evaluating_every: int | str) -> int:
    """Returns the earliest step after which the last stage can begin."""
    stages = len(layers_by_stage(settings, layers)) - 1
    if isinstance(settings.at, list):
        return settings.at[stages - 1]
    every = evaluating_every if settings.at == "plateau" else settings.at
    return stages * every if isinstance(every, int) else 0


def has_plateaued(before: float | None, now: float, min_gain: float) -> bool:
    return before is not None and now > before * (1 - min_gain)


def trainable_names(stage: int | None, model: PreTrainedModel, settings: UnfreezeSettings) -> set[str]:
    """Returns the names of the weights that `stage` trains. None means the last stage."""
    if settings.level is not None:
        names = _outer_leaves(model, settings.level)
    elif settings.at is None:
        names = {name for name, _ in model.named_parameters()}
    else:
        stages = layers_by_stage(settings, len(layers_of(model)))
        names = _outer_layers(model, stages[-1 if stage is None else min(stage, len(stages) - 1)])
    return names.difference(getattr(model, "always_frozen", ()))


def keep_frozen(model: PreTrainedModel, names: Collection[str]) -> None:
    """Freezes weights for the whole run. Each stage of unfreezing would undo a plain `requires_grad_`."""
    model.always_frozen = {*getattr(model, "always_frozen", ()), *names}
    for name in names:
        model.get_parameter(name).requires_grad_(False)


def train_only(model: PreTrainedModel, names: Collection[str]) -> None:
    for name, each in model.named_parameters():
        each.requires_grad_(name in names)


def _outer_layers(model: PreTrainedModel, each_end: int) -> set[str]:
    """Names the weights of `each_end` layers at each end, and all outside the layers, such as the head."""
    layers = weights_by_layer(model)
    frozen = {id(each) for weights in layers[each_end : len(layers) - each_end] for each in weights}
    return {name for name, each in model.named_parameters() if id(each) not in frozen}


def _outer_leaves(model: PreTrainedModel, level: int) -> set[str]:
    """Names the weights that ru_transformers' --unfreeze_level trains. It counts leaf modules, not layers."""
    leaves = [each for each in model.modules() if not list(each.children()) and list(each.parameters())]
    chosen = [*leaves[: 3 + 3 * level], *leaves[-(1 + 3 * level) :]]
    trained = {id(each) for leaf in chosen for each in leaf.parameters()}
    frozen = {id(each) for leaf in leaves for each in leaf.parameters()} - trained
    return {name for name, each in model.named_parameters() if id(each) not in frozen}
