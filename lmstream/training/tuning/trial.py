"""What `tune` tries, what comes of it, and the settings that make a trial a miniature of the real run."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeVar

from lmstream.base.config import dotted
from lmstream.base.config.load import parse_changes
from lmstream.base.config.schema import Config
from lmstream.base.formats import to_json
from lmstream.training.evaluation.mean_loss import MeanLoss

RATE = "train.lr"
Candidate = Mapping[str, Any]  # a value for each setting that is tried
Value = TypeVar("Value")

# How the best rate follows a run's length. It first rises, as a pretrained model needs steps to recover from
# Adam's first updates (see docs/benchmarks.md). Then it falls (Bjorck et al. 2024, arXiv 2409.19913).
_RISING, _TURNING_STEPS, _FALLING = 0.2, 500, -0.32
# A trial only trains. `tune` scores it, and nobody should hear of it.
_QUIET = {
    "eval.every": "off",
    "eval.retain": "off",
    "eval.quiz": None,
    "sample.every": "off",
    "train.patience": None,
    "train.max_time": None,
    "train.rollback": True,
    "data.follow": False,
    "checkpoint.keep": 1,
    "checkpoint.milestones": None,
    "checkpoint.remote": None,
    "notify.command": None,
    "log.to": ["tensorboard"],
}


@dataclass(frozen=True)
class RealRun:
    """The run that the settings are for, as a dry run has found it."""

    steps: int  # of one epoch, if it has no fixed end
    batch_size: int
    block_size: int
    rate: float
    step_seconds: float  # on one device
    start_seconds: float  # to load the model, and to score it
    inputs: str  # a digest of its files and its held-out text
    retained_bits: float | None  # the base model's bits per byte on eval.retain, if forgetting is limited
    replay: float = 0.0  # its share of the blocks


@dataclass(frozen=True)
class Trial:
    """A short run of one candidate. It has as many tokens as `steps` steps of the real run."""

    candidate: Candidate
    steps: int
    for_forgetting: bool = False  # it is scored on eval.retain, and its rate is its own, not the real run's

    @property
    def name(self) -> str:
        digest = hashlib.sha256(to_json(dict(self.candidate)).encode()).hexdigest()
        return f"{self.steps}-steps-{digest[:8]}{'-forgetting' * self.for_forgetting}"


class SourceScore(NamedTuple):
    """A model's score on one source, with an element of `losses` and `sizes` for each independent part."""

    share: float  # of the whole score
    losses: Sequence[float]
    sizes: Sequence[int]  # what each loss is summed over: targets, or bytes


@dataclass(frozen=True)
class Result:
    """What has come of a trial."""

    scores: Sequence[SourceScore] = ()
    rise: float | None = None  # of the bits per byte on eval.retain
    text: str = ""  # a digest of what `scores` are on
    failure: str | None = None  # why there is no score
    seconds: float = 0.0
    training_seconds: float = 0.0

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), scores=[SourceScore(*each) for each in stored["scores"]])

    @property
    def loss(self) -> float:
        if self.failure:
            return math.inf
        return sum(share * sum(losses) / sum(sizes) for share, losses, sizes in self.scores)

    def margin_against(self, other: "Result") -> float:
        """Half the width of the 95% interval for the difference in loss, paired within each source."""
        margins = []
        for own, others in zip(self.scores, other.scores, strict=True):
            difference = MeanLoss()
            for loss, other_loss, size in zip(own.losses, others.losses, own.sizes, strict=True):
                difference.add(loss - other_loss, size)
            margins.append(own.share * difference.margin)
        return math.hypot(*margins)


class Entry(NamedTuple):
    """A finished trial."""

    trial: Trial
    result: Result


def distinct(values: Iterable[Value]) -> list[Value]:
    """In their order. They may be lists or mappings, which cannot be hashed."""
    listed = list(values)
    return [each for number, each in enumerate(listed) if each not in listed[:number]]


def with_candidate(config: Config, candidate: Candidate) -> Config:
    return dotted.with_changes(config, parse_changes(candidate, lambda: config))


def step_size(config: Config, real: RealRun) -> Fraction:
    """The tokens of a candidate's step, in steps of the real run."""
    blocks = real.batch_size if config.train.batch_size == "auto" else config.train.batch_size
    return Fraction(blocks * (config.data.block_size or real.block_size), real.batch_size * real.block_size)


def stretch(config: Config, real: RealRun, candidate: Candidate) -> float:
    """How many times as long a candidate makes the real run. Replayed blocks come on top of an epoch."""
    config = with_candidate(config, candidate)
    if config.train.steps or config.train.tokens or config.data.replay == "auto":
        return 1
    return (1 - real.replay) / (1 - config.data.replay)


def miniature(config: Config, trial: Trial, real: RealRun) -> Config:
    """The trial's settings. It goes through the whole schedule, at the rate that suits its length."""
    if trial.for_forgetting:  # its rate is higher than the real run's, and so must be the end of its schedule
        lowest = min(config.train.min_lr * real.steps / trial.steps, trial.candidate[RATE])
        trial = replace(trial, candidate={**trial.candidate, "train.min_lr": lowest})
    config = with_candidate(config, trial.candidate)
    settings, size = config.train, step_size(config, real)
    steps = int(trial.steps / size)
    scale = trial.steps / real.steps  # for settings that count steps
    changes: dict[str, Any] = _QUIET | {
        "train.steps": steps,
        "train.tokens": None,
        "train.epochs": 1,
        "train.batch_size": real.batch_size if settings.batch_size == "auto" else settings.batch_size,
    }
    if settings.lr != "auto":
        own, reals = (_rate_scale(float(each), settings.optimizer) for each in (steps, real.steps / size))
        factor = 1 if trial.for_forgetting else own / reals
        changes[RATE] = rounded_rate(settings.lr * factor)
        changes["train.min_lr"] = min(settings.min_lr * factor, changes[RATE])
    if settings.warmup_steps != "auto":
        changes["train.warmup_steps"] = math.ceil(settings.warmup_steps * scale)
    if isinstance(stages := config.unfreeze.at, int):
        changes["unfreeze.at"] = math.ceil(stages * scale)
    elif isinstance(stages, list):
        changes["unfreeze.at"] = [math.ceil(step * scale) + number for number, step in enumerate(stages)]
    return dotted.with_changes(config, changes)


def rounded_rate(rate: float) -> float:
    return float(f"{rate:.3g}")


def _rate_scale(steps: float, optimizer: str) -> float:
    rising = 0 if optimizer == "muon" else _RISING
    return math.pow(steps / _TURNING_STEPS, rising if steps < _TURNING_STEPS else _FALLING)
