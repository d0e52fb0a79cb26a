"""Picks `train.lr=auto` from the recipe and the model's size. docs/recipes.md has the evidence."""

import math

from lmstream.config.checks import check_rates
from lmstream.config.dotted import Settings
from lmstream.config.schema import Config, LoraSettings

_SMALL_MODEL = 1e8  # parameters; the rates below are for models up to this size
_EXPONENT = 0.4  # ten times the parameters take 40% of the rate
_LORA = 1e-3
_FROM_SCRATCH = 6e-4
_FULL = 1e-4
_FULL_WITH_HEAD = 5e-5  # an encoder under a new head may collapse to one answer at a higher rate


def rate_settings(config: Config, parameters: int) -> Settings:
    """The value of train.lr=auto, for a model of so many parameters."""
    if config.train.lr != "auto":
        return {}
    rate = _small_model_rate(config) * min(1.0, _SMALL_MODEL / parameters) ** _EXPONENT
    rate = float(f"{rate:.2g}")
    check_rates(rate, config.train.min_lr)
    return {"train.lr": rate}


def _small_model_rate(config: Config) -> float:
    if config.lora.rank:
        # A larger alpha magnifies each update of the adapters.
        return _LORA * math.sqrt(min(1.0, LoraSettings().alpha / config.lora.alpha))
    if config.model.from_scratch:
        return _FROM_SCRATCH
    return _FULL_WITH_HEAD if config.task in ("classify", "qa") else _FULL
