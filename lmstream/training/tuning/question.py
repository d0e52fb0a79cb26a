"""Parses and checks what `tune` is asked: the settings to try, the budget, and the limit on forgetting."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

from lmstream.base.config import dotted
from lmstream.base.config.checks import check_combinations
from lmstream.base.config.load import parse_value
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import WEIGHT_KEY, by_source
from lmstream.base.config.traits import Trait
from lmstream.base.config.values import duration_seconds
from lmstream.base.errors import InputError
from lmstream.training.tuning.trial import RATE, distinct, with_candidate

_REPLAY, _REPLAY_TRIED = "data.replay", 0.25
_MOST_COMBINATIONS = 256
_PERCENT = re.compile(r"\s*(\d{1,9}\.?\d{0,9}|\.\d{1,9})\s*%\s*")
_SAME_IN_ALL = (
    *("run", "task", "seed", "data.eval", "data.follow", "data.mask_rate", "train.patience"),
    *("train.device", "train.processes", "train.parallel", *dotted.keys_with(Trait.LENGTH)),
)
_SECTIONS_SAME_IN_ALL = ("eval.", "checkpoint.", "sample.", "log.", "notify.")
_OTHER_BLOCKS = (
    *("data.train", "data.drop", "data.isolate_texts", *dotted.keys_with(Trait.EVAL_SET)),
    *("model.name", "model.tokenizer", "model.add_tokens", "model.context"),
)


@dataclass(frozen=True)
class Question:
    """The arguments of `tune`."""

    config: Config
    axes: dict[str, list[Any]]  # the values to try, by setting; for a rate that is searched, none
    share: float | None  # the budget is this share of the run, or else so many `seconds`
    seconds: float | None
    most_rise: float | None

    @classmethod
    def parse(cls, config: Config, tries: Sequence[str], budget: str, forget: str | None) -> Self:
        share, seconds = _percent(budget), duration_seconds(budget.strip())
        if not (share or seconds):
            raise InputError(
                f"--budget cannot be {budget}",
                "give a duration such as 2h, or a share of the run such as 15%",
            )
        axes = _parse_axes(config, tries or [RATE])
        most_rise = None if forget is None else _parse_forget(config, forget)
        if most_rise is not None:
            axes.setdefault(RATE, [])
            axes.setdefault(_REPLAY, list(dict.fromkeys([config.data.replay, _REPLAY_TRIED])))
        question = cls(config, axes, share, seconds or None, most_rise)
        question._check()
        return question

    @property
    def keys_that_change_blocks(self) -> list[str]:
        """If there are any, the trials share no evaluation set, and are scored on passages of data.eval."""
        return [key for key in self.axes if key in _OTHER_BLOCKS]

    @cached_property
    def configs(self) -> list[Config]:
        """The settings with each combination of the listed values."""
        listed = {key: values for key, values in self.axes.items() if values}
        candidates = (dict(zip(listed, values, strict=True)) for values in product(*listed.values()))
        return [with_candidate(self.config, each) for each in candidates]

    def _check(self) -> None:
        config = self.config
        combinations = math.prod(len(values) or 1 for values in self.axes.values())
        if combinations > _MOST_COMBINATIONS:
            raise InputError(
                f"--try gives {combinations:,} combinations, and the limit is {_MOST_COMBINATIONS}",
                "try fewer settings at a time",
            )
        if combinations == 1 and RATE not in self.axes:
            raise InputError(
                "--try leaves nothing to choose", "give two values or more, as in lora.rank=8,64"
            )
        if (keys := self.keys_that_change_blocks) and not (config.data.eval and config.task == "causal"):
            raise InputError(
                f"trials that differ in {keys[0]} would each hold out other text",
                "name text that none trains on with data.eval; this works for task=causal only",
            )
        if config.eval.blocks == 0:
            raise InputError("eval.blocks=0 leaves no text to score trials on", "leave it out")
        if self.most_rise is not None and "model.name" in self.axes:
            raise InputError("--forget measures against one base model", "tune each model.name on its own")
        for tried in self.configs:
            check_combinations(tried)
            if tried.unfreeze.at == "plateau":
                raise InputError("a trial is too short for unfreeze.at=plateau", "give it in steps")


def _percent(text: str) -> float | None:
    return float(match[1]) / 100 if (match := _PERCENT.fullmatch(text)) else None


def _parse_forget(config: Config, text: str) -> float:
    if not (most_rise := _percent(text)):
        raise InputError(f"--forget cannot be {text}", "give a percentage above 0, such as 2% or 0.5%")
    if config.task not in ("causal", "chat") or config.model.from_scratch:
        raise InputError("--forget needs a pretrained model, and task=causal or task=chat", "leave it out")
    if config.eval.retain in ("auto", "off"):
        raise InputError(
            "--forget needs real text in eval.retain",
            "text that the base model wrote would flatter data.replay",
            "name a file or folder of what the model should stay good at, as in eval.retain=english.txt",
        )
    return most_rise


def _parse_axes(config: Config, tries: Sequence[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for each in tries:
        key, _, text = map(str.strip, each.partition("="))
        if key in _SAME_IN_ALL or key.startswith(_SECTIONS_SAME_IN_ALL):
            raise InputError(f"{key} is the same in all trials", "give it as a setting, without --try")
        if key in axes:
            raise InputError(f"--try names {key} twice", f"give all its values at once, as in {key}=a,b,c")
        given = parse_value(key, f"[{text}]")
        if not isinstance(given, list) or not (given or key == RATE):
            raise InputError(f"--try {each} lists no values", f"write it as --try {key}=a,b,c")
        axes[key] = distinct(_parsed(config, key, value) for value in given)
    if not all(isinstance(rate, float) and rate > 0 for rate in axes.get(RATE, ())):
        raise InputError(f"--try takes only rates above 0 for {RATE}", f"`--try {RATE}` alone searches them")
    return axes


def _parsed(config: Config, key: str, value: Any) -> Any:
    """The value as the settings hold it, so that 1e-4 and 0.0001 are one."""
    settings = dotted.settings_of(with_candidate(config, {key: value}))
    if WEIGHT_KEY.fullmatch(key):
        return by_source(settings)[key]
    if key not in settings:
        raise InputError(f"--try cannot take {key}, which is only a part of a setting", "try the whole of it")
    return settings[key]
