"""The length of a run, how much of it is done, and the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lmstream.base.config.resolved import Resolved, SizedConfig
from lmstream.base.config.schema import Config, TrainSettings
from lmstream.data.loader import Batch
from lmstream.run.events import Cooldown

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda along: (1 + math.cos(math.pi * along)) / 2,
    "linear": lambda along: 1 - along,
    "constant": lambda along: 1.0,
    "wsd": lambda along: 1 - math.sqrt(along),  # Hägele et al. 2024, arXiv 2405.18392
}
_WARMUP_SHARE = 0.05
_LONGEST_WARMUP = 500


class Progress(NamedTuple):
    """How much has been trained. Checkpoints, metrics and the status store these field names."""

    step: int = 0
    tokens: int = 0
    epoch: float = 0.0

    def after(self, batch: Batch) -> "Progress":
        return Progress(self.step + 1, self.tokens + batch.tokens, batch.epoch)


def fraction_done(done: Progress, config: Config) -> float:
    """Goes from 0 to 1, or stays 0 in an endless run. The first limit to be met ends the run."""
    settings = config.train
    limits = [(done.step, settings.steps), (done.tokens, settings.tokens)]
    shares = [amount / limit for amount, limit in limits if limit]
    return 0.0 if config.is_endless else min(1.0, max(shares, default=done.epoch / float(settings.epochs)))


def expected_steps(config: SizedConfig, blocks_per_epoch: int, block_size: int) -> int | None:
    """Returns None for an endless run."""
    settings = config.train
    by_tokens = settings.tokens and math.ceil(settings.tokens / (settings.batch_size * block_size))
    if limits := [steps for steps in (settings.steps, by_tokens) if steps]:
        return min(limits)
    epoch_steps = math.ceil(blocks_per_epoch / settings.batch_size)
    return None if config.is_endless else math.ceil(float(settings.epochs) * epoch_steps)


def warmup_settings(settings: TrainSettings, steps: int) -> dict[str, int]:
    """Picks the value of train.warmup_steps=auto, for a run of `steps` steps."""
    warmup = min(_LONGEST_WARMUP, math.ceil(steps * _WARMUP_SHARE))
    return {"train.warmup_steps": warmup} if settings.warmup_steps == "auto" else {}


def learning_rate(done: Progress, warmup_end: Progress, config: Resolved, finish: Cooldown | None) -> float:
    """The rate of the step after `done`. A cool-down from `lmstream finish` replaces the schedule."""
    settings, warmup = config.train, config.train.warmup_steps
    lr = settings.lr
    if finish:
        peak = lr * finish.lr_share
        decay = _DECAYS["wsd"]((done.step - finish.step) / max(1, finish.steps))
        return peak * decay + min(peak, settings.min_lr) * (1 - decay)
    if done.step < warmup:
        return lr * ((done.step + 1) / warmup)
    start = fraction_done(warmup_end, config)
    if settings.schedule == "wsd":
        start = max(start, 1 - settings.cooldown)
    decay = _DECAYS[settings.schedule](max(0.0, fraction_done(done, config) - start) / (1 - start))
    return lr * decay + settings.min_lr * (1 - decay)


def cooldown_steps(step: int, share: float) -> int:
    """The length of a cool-down after `step` that takes this share of the whole run."""
    return max(1, round(step * share / (1 - share)))


def describe_length(settings: TrainSettings) -> str:
    limits = {"train.steps": settings.steps, "train.tokens": settings.tokens}
    given = [f"{key}={limit}" for key, limit in limits.items() if limit]
    return " or ".join(given) or f"train.epochs={float(settings.epochs):g}"
