"""Picks `train.lr=auto` from the recipe, the model's size and the size of its weights."""

import math

from lmstream.base.config.checks import check_rates
from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import Config, LoraSettings

_SMALL_MODEL = 1e8  # parameters; the rates below are for models up to this size
_FULL = 1e-4
_FROM_SCRATCH = 6e-4
_LORA = 1.1e-3  # which comes to QLoRA's 2e-4 at 7B
_USUAL_WEIGHT_RMS = 0.02  # as in Llama and Qwen; GPT-2's and SmolLM's weights are over six times as large
_EXPONENT = 0.4  # ten times the parameters take 40% of the rate
_HEAD_SHARE = 0.5  # an encoder under a new head may collapse to one answer at the whole rate


def rate_settings(config: Config, parameters: int, weight_rms: float | None = None) -> Settings:
    """The value of train.lr=auto, for so many parameters and for adapters on weights of that typical size."""
    if config.train.lr != "auto":
        return {}
    rate = _small_model_rate(config, weight_rms or _USUAL_WEIGHT_RMS)
    rate *= min(1.0, _SMALL_MODEL / parameters) ** _EXPONENT
    if config.task in ("classify", "qa"):
        rate *= _HEAD_SHARE
    rate = float(f"{rate:.2g}")
    check_rates(rate, config.train.min_lr)
    return {"train.lr": rate}


def _small_model_rate(config: Config, weight_rms: float) -> float:
    if config.lora.rank:
        # Adam moves both factors of an adapter by the rate, whatever the size of the weight under it. Their
        # product grows with the rate's square, so the root changes small and large weights by equal shares.
        rate = _LORA * math.sqrt(weight_rms / _USUAL_WEIGHT_RMS)
        # A larger alpha magnifies each update of the adapters.
        return rate * math.sqrt(min(1.0, LoraSettings().alpha / config.lora.alpha))
    return _FROM_SCRATCH if config.model.from_scratch else _FULL
