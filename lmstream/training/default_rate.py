"""Picks `train.lr=auto` from the recipe and the model's size. docs/recipes.md has the evidence."""

import math

from lmstream.config.checks import check_rates
from lmstream.config.dotted import Settings
from lmstream.config.schema import Config, LoraSettings

_SMALL_MODEL = 1e8  # parameters; the rates below are for models up to this size
_FULL = 1e-4
_FROM_SCRATCH = 6e-4
_LORA = 2e-3
_EXPONENT = 0.4  # ten times the parameters take 40% of the rate
_LORA_EXPONENT = 0.5
_HEAD_SHARE = 0.5  # an encoder under a new head may collapse to one answer at the whole rate


def rate_settings(config: Config, parameters: int) -> Settings:
    """The value of train.lr=auto, for a model of so many parameters."""
    if config.train.lr != "auto":
        return {}
    exponent = _LORA_EXPONENT if config.lora.rank else _EXPONENT
    rate = _small_model_rate(config) * min(1.0, _SMALL_MODEL / parameters) ** exponent
    if config.task in ("classify", "qa"):
        rate *= _HEAD_SHARE
    rate = float(f"{rate:.2g}")
    check_rates(rate, config.train.min_lr)
    return {"train.lr": rate}


def _small_model_rate(config: Config) -> float:
    if config.lora.rank:
        # A larger alpha magnifies each update of the adapters.
        return _LORA * math.sqrt(min(1.0, LoraSettings().alpha / config.lora.alpha))
    return _FROM_SCRATCH if config.model.from_scratch else _FULL
