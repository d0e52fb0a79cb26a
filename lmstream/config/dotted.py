"""Converts between a Config and `Settings`, a flat dict with dotted keys such as "train.lr"."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from lmstream.config.schema import Config, Section
from lmstream.config.traits import Aliases, Required, Trait
from lmstream.errors import InputError

Settings = dict[str, Any]

SECTIONS = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
FIELDS = {name: field for name, field in Config.model_fields.items() if name not in SECTIONS} | {
    f"{name}.{key}": field
    for name, section in SECTIONS.items()
    for key, field in section.model_fields.items()
}
KEYS = list(FIELDS)
# For commands that need only some of the settings.
PLACEHOLDERS = {"run": ".", "model.name": ".", "data.train": "."}
_LONGEST_SHOWN = 200
_Metadata = TypeVar("_Metadata")


def metadata(kind: type[_Metadata]) -> dict[str, _Metadata]:
    """Each setting's metadata of this class from `traits.py`, for the settings that have any."""
    return {key: each for key, field in FIELDS.items() for each in field.metadata if isinstance(each, kind)}


def keys_with(trait: Trait) -> list[str]:
    return [key for key, traits in metadata(Trait).items() if trait in traits]


def flatten(nested: Mapping[str, Any], origin: str = "") -> Settings:
    """Turns nested keys into dotted ones. Raises InputError for an unknown key."""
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
    for key, required in metadata(Required).items():
        if settings.get(key) is None:
            raise InputError(f"{key} is not set", f"give it {required.hint}")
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
    """The settings of `new` that differ from `old`. `run` is left out, because a run may be moved."""
    before = settings_of(old)
    return {key: value for key, value in settings_of(new).items() if key != "run" and value != before[key]}


def describe_changes(old: Config, new: Config) -> list[str]:
    before = settings_of(old)
    return [
        f"{key} changes from {shown(before[key])} to {shown(now)}"
        for key, now in differences(old, new).items()
    ]


def shown(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, default=str, ensure_ascii=False)


def _shown_exactly(value: Any) -> str:
    """Formats a value with its invisible characters escaped."""
    text = shown(value)
    start = text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN)
    return start if start.isprintable() else repr(start)


def _unknown(key: str, origin: str) -> InputError:
    where = f" in {origin}" if origin else ""
    if key in SECTIONS:
        members = ", ".join(known for known in KEYS if known.startswith(f"{key}."))
        return InputError(f"{key}{where} is a group of settings, not a setting", f"set one of {members}")
    last_word = key.rpartition(".")[2]
    nearest = [known for known in KEYS if known.rpartition(".")[2] == last_word]
    nearest += [known for known, aliases in metadata(Aliases).items() if last_word in aliases.names]
    nearest = difflib.get_close_matches(key, nearest or KEYS, n=1, cutoff=0)
    return InputError(
        f"unknown setting {key}{where}", f"the nearest is {nearest[0]}; docs/settings.md lists them all"
    )
