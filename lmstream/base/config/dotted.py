"""Converts between a Config and `Settings`, a flat dict with dotted keys such as "train.lr"."""

import difflib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from lmstream.base import migrations, phrases, secrets
from lmstream.base.config.other_trainers import ANSWERS
from lmstream.base.config.schema import Config, Section
from lmstream.base.config.sources import WEIGHT_KEY, by_source, reweighted
from lmstream.base.config.traits import Required, Trait
from lmstream.base.errors import InputError
from lmstream.base.formats import FROM_PYTHON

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
_LONGEST_SHOWN, _MOST_EXPLAINED = 200, 60
_WHERE = "data.where"
_SEE_DOCS = "docs/reference/settings.md lists all settings"
_Metadata = TypeVar("_Metadata")


def metadata(kind: type[_Metadata]) -> dict[str, _Metadata]:
    """Each setting's metadata of this class from `traits.py`, for the settings that have any."""
    return {key: each for key, field in FIELDS.items() for each in field.metadata if isinstance(each, kind)}


def keys_with(trait: Trait) -> list[str]:
    return [key for key, traits in metadata(Trait).items() if trait in traits]


def flatten(nested: Mapping[str, Any], origin: str = "") -> Settings:
    """Turns nested keys into dotted ones. Raises InputError for unknown keys, and names them all."""
    given = dict(_leaves(nested))
    if warning := migrations.retirement_warning(given):
        phrases.write(sys.stderr, f"warning: {phrases.one_line(warning)}\n")
    flat = migrations.without_retired(given)
    for key in [key for key in flat if key.startswith(f"{_WHERE}.")]:  # as in data.where.lang=ru
        others = flat[_WHERE] if isinstance(flat.get(_WHERE), Mapping) else {}
        flat[_WHERE] = {**others, key.removeprefix(f"{_WHERE}."): flat.pop(key)}
    if unknown := [key for key in flat if key not in FIELDS]:
        raise _unknown(unknown, f" in {origin}" if origin else "")
    return flat


def _leaves(nested: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        is_group = key not in FIELDS and key not in ANSWERS and "." not in str(key)
        if is_group and isinstance(value, Mapping) and value:
            yield from _leaves({f"{key}.{inner}": item for inner, item in value.items()})
        elif key not in SECTIONS or value:
            yield str(key), value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, inner = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[inner] = value
    return sections


def settings_of(config: Config) -> Settings:
    return flatten(config.model_dump())


def build(settings: Mapping[str, Any]) -> Config:
    for key, required in metadata(Required).items():
        if settings.get(key) is None:
            raise InputError(f"{key} is not set", f"give it {required.hint}")
    settings, new_secrets = secrets.protect(settings)
    try:
        config = Config.model_validate(nested(migrations.without_retired(settings) | _relocated(settings)))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        wanted = problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        raise InputError(
            f"{key} cannot be {_shown_exactly(problem['input'])}", f"set it to {wanted}"
        ) from None
    secrets.use(new_secrets)
    return _with_secrets(config, secrets.secrets_in(settings))


def _with_secrets(config: Config, found: Sequence[secrets.Secret]) -> Config:
    """Puts back each Secret, of which validation has kept only the redacted text."""
    if not found:
        return config
    secrets.use(found, replace=False)
    settings = secrets.with_secrets(settings_of(config), found)
    for key in secrets.SETTINGS:
        name, _, inner = key.partition(".")
        section = getattr(config, name).model_copy(update={inner: settings[key]})
        config = config.model_copy(update={name: section})
    return config


def with_changes(config: Config, changes: Mapping[str, Any]) -> Config:
    return build(settings_of(config) | dict(changes))


def differences(old: Config, new: Config) -> Settings:
    """The settings of `new` that differ from `old`. `run` is left out, because a run may be moved."""
    before = settings_of(old)
    return {key: value for key, value in settings_of(new).items() if key != "run" and value != before[key]}


def describe_changes(old: Config, new: Config) -> list[str]:
    before, changed = settings_of(old), differences(old, new)
    if "data.train" in changed and reweighted(old.data.train, new.data.train) == new.data.train:
        weights = by_source({"data.train": changed.pop("data.train")})
        before |= by_source({"data.train": old.data.train})
        changed |= {key: value for key, value in weights.items() if value != before[key]}
    return [f"{key} changes from {shown(before[key])} to {shown(now)}" for key, now in changed.items()]


def shown(value: Any) -> str:
    return value if isinstance(value, str) and value else json.dumps(value, default=str, ensure_ascii=False)


def _shown_exactly(value: Any) -> str:
    """Formats a value with its invisible characters escaped."""
    text = shown(value)
    start = text[:_LONGEST_SHOWN] + "…" * (len(text) > _LONGEST_SHOWN)
    return start if start.isprintable() else repr(start)


def _unknown(keys: Sequence[str], where: str) -> InputError:
    if len(keys) > 1:
        lines = [f"{key}: {_advice(key)}" for key in keys[:_MOST_EXPLAINED]]
        return InputError(f"{phrases.count(len(keys), 'unknown setting')}{where}", *lines, _SEE_DOCS)
    [key] = keys
    if key in SECTIONS:
        return InputError(f"{key}{where} is a group of settings, not a setting", _advice(key))
    return InputError(f"unknown setting {key}{where}", f"{_advice(key)}; {_SEE_DOCS}")


def _advice(key: str) -> str:
    if key in SECTIONS:
        return f"set one of {', '.join(known for known in KEYS if known.startswith(f'{key}.'))}"
    if WEIGHT_KEY.fullmatch(key):
        return "only `set`, `resume` and `fork` take a weight alone, so write it in the list of data.train"
    word = key.rpartition(".")[2].lstrip("-").replace("-", "_").lower()
    if word in ANSWERS:
        return ANSWERS[word]
    same_word = [known for known in KEYS if known.rpartition(".")[2] == word]
    nearest = difflib.get_close_matches(key, same_word or KEYS, n=1, cutoff=0 if same_word else 0.75)
    return f"the nearest is {nearest[0]}" if nearest else "lmstream has none like it"


def _relocated(settings: Mapping[str, Any]) -> Settings:
    """Finds the files that were stored from Python in the run's present folder, if the run has moved."""
    found: Settings = {}
    for key in ("model.name", "model.tokenizer", "data.train", "data.eval"):
        match settings.get(key):
            case str(old):
                found[key] = _in_present_folder(old, settings)
            case [{"path": str(old)} as source]:  # as a run states its kind
                found[key] = [{**source, "path": _in_present_folder(old, settings)}]
    return found


def _in_present_folder(old: str, settings: Mapping[str, Any]) -> str:
    if (path := Path(old)).parent.name != FROM_PYTHON:
        return old
    own = Path(str(settings.get("run")), FROM_PYTHON, path.name)
    return str(own) if not path.exists() and own.exists() else old
