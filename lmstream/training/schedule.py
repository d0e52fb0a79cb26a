"""The length of a run, how much of it is done, and the learning-rate schedule."""

import math
from collections.abc import Callable
from typing import NamedTuple

from lmstream.config.schema import TrainSettings, resolved_int
from lmstream.data.loader import Batch

_DECAYS: dict[str, Callable[[float], float]] = {
    "cosine": lambda along: (1 + math.cos(math.pi * along)) / 2,
    "linear": lambda along: 1 - along,
    "constant": lambda along: 1.0,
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


def fraction_done(done: Progress, settings: TrainSettings) -> float:
    """Goes from 0 to 1. With both `steps` and `tokens` set, the run ends at whichever comes first."""
    limits = [(done.step, settings.steps), (done.tokens, settings.tokens)]
    shares = [amount / limit for amount, limit in limits if limit]
    return min(1.0, max(shares, default=done.epoch / settings.epochs))


def expected_steps(settings: TrainSettings, blocks_per_epoch: int, block_size: int) -> int:
    by_tokens = settings.tokens and math.ceil(settings.tokens / (settings.batch_size * block_size))
    by_epochs = math.ceil(settings.epochs * math.ceil(blocks_per_epoch / settings.batch_size))
    return min((steps for steps in (settings.steps, by_tokens) if steps), default=by_epochs)


def warmup_settings(settings: TrainSettings, steps: int) -> dict[str, int]:
    """Picks the value of train.warmup_steps=auto, for a run of `steps` steps."""
    warmup = min(_LONGEST_WARMUP, math.ceil(steps * _WARMUP_SHARE))
    return {"train.warmup_steps": warmup} if settings.warmup_steps == "auto" else {}


def learning_rate(done: Progress, warmup_end: Progress, settings: TrainSettings) -> float:
    """The rate of the step after `done`. It decays from the end of the warm-up to the end of the run."""
    warmup = resolved_int(settings.warmup_steps)
    if done.step < warmup:
        return settings.lr * ((done.step + 1) / warmup)
    start = fraction_done(warmup_end, settings)
    decay = _DECAYS[settings.schedule]((fraction_done(done, settings) - start) / (1 - start))
    return settings.lr * decay + settings.min_lr * (1 - decay)


def describe_length(settings: TrainSettings) -> str:
    limits = {"train.steps": settings.steps, "train.tokens": settings.tokens}
    given = [f"{key}={limit}" for key, limit in limits.items() if limit]
    return " or ".join(given) or f"train.epochs={settings.epochs:g}"
