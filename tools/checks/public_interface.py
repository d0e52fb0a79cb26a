"""Describes lmstream's public interface as named facts, so that two versions can be compared.

`pin_release` stores the facts of each release, and `tests/release/` looks for them in today's code.
"""

import dataclasses
import inspect
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

import lmstream
from lmstream.cli.app import app

Facts = Iterator[tuple[str, Any]]


def module_in_release(name: str, earlier_name: str) -> ModuleType:
    """`pin_release` runs these checks on any release, and the first two had other folders."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        return import_module(earlier_name)


Flags = module_in_release("lmstream.cli.legacy.flags", "lmstream.legacy.flags").Flags

_REQUIRED = ["model.name=owner/model", "data.train=corpus"]
# Tried on every setting, because the schema's types do not show what its parsers accept.
_WORDS = ["auto", "off", "true", "false", "plateau", "regression", "cpu", "mps", "cuda", "cuda:1", "cp1251"]
_AMOUNTS = ["0", "1", "0.5", "75", "1e3", "30s", "1h30m", "2d", "500MB", "2GiB"]
_TEXTS = [
    "null",
    "text",
    "[1,2]",
    "s3://bucket/key",
    "ru_transformers:yt.model",
    "[{path: books, weight: 3}]",
    "'{{ messages }}'",
]
# The keys of these maps are data, not fields.
_DATA_MAPS = ["operations", "f1_per_class", "languages", "rejected", "settings"]


def describe_interface() -> dict[str, Any]:
    """Commands, flags, settings and Python names, as they read back from JSON."""
    facts = [
        *_command_facts("lmstream", typer.main.get_command(app)),
        *_legacy_facts(),
        *_setting_facts(),
        *_python_facts(),
    ]
    return dict(json.loads(json.dumps(facts, default=str).replace(os.getcwd(), ".")))


def field_names(value: Any) -> list[str]:
    """The dotted names of the fields in a JSON value. The items of a list share their names."""
    names: set[str] = set()
    if isinstance(value, list):
        names.update(*map(field_names, value))
    elif isinstance(value, dict):
        for key, inner in value.items():
            names.add(key)
            if key not in _DATA_MAPS:
                names.update(f"{key}.{name}" for name in field_names(inner))
    return sorted(names)


def _command_facts(name: str, command: Any) -> Facts:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each.param_type_name == "option"]
    yield f"{name}: required flags", sorted(each.opts[0] for each in options if each.required)
    yield f"{name}: required arguments", sum(each.required for each in arguments)
    for place, argument in enumerate(arguments, 1):
        yield f"{name}: argument {place}", "many" if argument.nargs == -1 else "one"
    for option in options:
        for flag in [*option.opts, *option.secondary_opts]:
            yield f"{name} {flag}", {"takes a value": not option.is_flag, "default": option.default}
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{name} {inner_name}", inner)


def _legacy_facts() -> Facts:
    for flag in dataclasses.fields(Flags):
        if flag.default is not dataclasses.MISSING:
            yield f"lmstream legacy --{flag.name}", {"default": flag.default}


def _setting_facts() -> Facts:
    for key, annotation in _keys(type(lmstream.load_config(None, _REQUIRED))):
        yield f"default of {key}", _value_of(key)
        accepted = {}
        for text in [*_choices(annotation), *_TEXTS, *_WORDS, *_AMOUNTS]:
            with suppress(lmstream.InputError):
                accepted[text] = _value_of(key, f"{key}={text}")
        for text, value in accepted.items():
            if "text" not in accepted or text in _TEXTS:  # free text takes every word, which says nothing
                yield f"{key}={text}", value


def _keys(section: type[BaseModel], prefix: str = "") -> Facts:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field.annotation


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(map(str, get_args(annotation)))
    return [choice for inner in get_args(annotation) for choice in _choices(inner)]


def _value_of(key: str, *overrides: str) -> Any:
    value: Any = lmstream.load_config(None, [*_REQUIRED, *overrides])
    for name in key.split("."):
        value = getattr(value, name)
    return value.reveal() if hasattr(value, "reveal") else value


def _python_facts() -> Facts:
    for name in lmstream.__all__:
        value = getattr(lmstream, name)
        if isinstance(value, type) and issubclass(value, lmstream.LmstreamError):
            yield f"lmstream.{name}", {"exit code": value.exit_code}
        elif inspect.isfunction(value):
            parameters = inspect.signature(value).parameters.values()
            required = [each.name for each in parameters if each.default is each.empty]
            yield f"lmstream.{name}: required parameters", required
            for place, each in enumerate(parameters, 1):
                passed = {"position": None if each.kind is each.KEYWORD_ONLY else place}
                default = {} if each.default is each.empty else {"default": each.default}
                yield f"lmstream.{name}({each.name}=)", passed | default
