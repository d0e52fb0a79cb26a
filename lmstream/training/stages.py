"""Gradual unfreezing as values: how many layers each stage trains, and which stage a step is in."""

from bisect import bisect_right
from typing import Any

from lmstream.config.schema import UnfreezeSettings
from lmstream.model.freezing import outer_layers, outer_leaves
from lmstream.model.layers import layers_of


def layers_by_stage(settings: UnfreezeSettings, layers: int) -> list[int]:
    """At each end of the model. The first stage has none: it trains embeddings and head."""
    if settings.layers:
        return [0, *settings.layers]
    everything = (layers + 1) // 2
    doubling = [1 << power for power in range(everything.bit_length()) if 1 << power < everything]
    return [0, *(doubling[: len(settings.at) - 1] if isinstance(settings.at, list) else doubling), everything]


def stage_after(step: int, plateaus: int, settings: UnfreezeSettings) -> int:
    """It may be past the last stage."""
    if isinstance(settings.at, list):
        return bisect_right(settings.at, step)
    return step // settings.at if isinstance(settings.at, int) else plateaus


def earliest_last_stage(settings: UnfreezeSettings, layers: int, evaluating_every: int | str) -> int:
    """The step after which it can begin."""
    stages = len(layers_by_stage(settings, layers)) - 1
    if isinstance(settings.at, list):
        return settings.at[stages - 1]
    every = evaluating_every if settings.at == "plateau" else settings.at
    return stages * every if isinstance(every, int) else 0


def has_levelled_off(before: float | None, now: float, min_gain: float) -> bool:
    return before is not None and now > before * (1 - min_gain)


def trained_in(stage: int | None, model: Any, settings: UnfreezeSettings) -> set[str]:
    """The names of the weights. None is the last stage."""
    if settings.level is not None:
        return outer_leaves(model, settings.level)
    if settings.at is None:
        return {name for name, _ in model.named_parameters()}
    stages = layers_by_stage(settings, len(layers_of(model)))
    return outer_layers(model, stages[-1 if stage is None else min(stage, len(stages) - 1)])
