"""Settings as a flat map of dotted keys, and the way between that and a Config."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lmstream.config.schema import Config, Section
from lmstream.errors import InputError

Settings = dict[str, Any]

SECTIONS = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
KEYS = [
    *(name for name in Config.model_fields if name not in SECTIONS),
    *(f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields),
]
# For commands that need only some of the settings.
PLACEHOLDERS = {"run": ".", "model.name": ".", "data.train": "."}
_LONGEST_SHOWN = 200
_REQUIRED = {
    "model.name": "a hub name or a model folder, as in model.name=openai-community/gpt2",
    "data.train": "a file, folder or glob, as in data.train=corpus/",
}
# Their names in other trainers, which no likeness of spelling would find.
_ALSO_CALLED = {
    "learning_rate": "train.lr",
    "output_dir": "run",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "max_grad_norm": "train.clip_norm",
    "gradient_accumulation_steps": "train.micro_batch",
    "gradient_checkpointing": "train.activation_checkpointing",
    "save_steps": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "fp16": "train.precision",
    "bf16": "train.precision",
}


def flatten(nested: Mapping[str, Any], origin: str = "") -> Settings:
    """Dotted keys from nested or dotted ones. An unknown key is an error."""
    flat: Settings = {}
    for key, value in nested.items():
        if key in KEYS:
            flat[key] = value
        elif isinstance(value, Mapping) and value and "." not in str(key):
            flat |= flatten({f"{key}.{inner}": item for inner, item in value.items()}, origin)
        elif key not in SECTIONS or value:
            raise _unknown(str(key), origin)
    return flat


def settings_of(config: Config) -> Settings:
    return flatten(config.model_dump())


def build(settings: Mapping[str, Any]) -> Config:
    for key, example in _REQUIRED.items():
        if settings.get(key) is None:
            raise InputError(f"{key} is not set", f"give it {example}")
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, inner = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[inner] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        raise InputError(
            f"{key} cannot be {_shown_exactly(problem['input'])}", f"set it to {wanted}"
        ) from None


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    return build(settings_of(config) | dict(changes))


def differences(old: Config, new: Config) -> Settings:
    """The new values that differ. Where the run lies is no difference: a run may be moved."""
    before = settings_of(old)
    return {key: value for key, value in settings_of(new).items() if key != "run" and value != before[key]}


def shown(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, default=str, ensure_ascii=False)


def _shown_exactly(value: Any) -> str:
    """With any invisible character spelled out."""
    text = shown(value)
    start = text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN)
    return start if start.isprintable() else repr(start)


def _unknown(key: str, origin: str) -> InputError:
    where = f" in {origin}" if origin else ""
    if key in SECTIONS:
        members = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        return InputError(f"{key}{where} is a group of settings, not a setting", f"set one of {members}")
    last_word = key.rpartition(".")[2]
    nearest = [
        known
        for known in KEYS
        if known.rpartition(".")[2] == last_word or known == _ALSO_CALLED.get(last_word)
    ]
    nearest = difflib.get_close_matches(key, nearest or KEYS, n=1, cutoff=0)
    return InputError(
        f"unknown setting {key}{where}", f"the nearest is {nearest[0]}; docs/settings.md lists them all"
    )
