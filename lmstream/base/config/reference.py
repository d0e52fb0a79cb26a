"""Describes the settings for people and editors, from what `schema.py` declares."""

import re
import textwrap
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import TypeAdapter

from lmstream.base.config import dotted
from lmstream.base.config.traits import Tasks, Trait

_LINK = re.compile(r"\[([^][]+)\]\([^()]+\)")
_ON_RESUME = {
    Trait.FIXED: "fixed",
    Trait.MOVABLE: "may move",
    Trait.AT_START: "at restart",
    Trait.LIVE: "live",
}


class SettingDoc(NamedTuple):
    """One row of the settings page."""

    key: str
    default: str  # empty if it has none
    on_resume: str  # empty if it may change
    meaning: str  # in Markdown


def setting_docs() -> list[SettingDoc]:
    docs, tasks = [], dotted.metadata(Tasks)
    on_resume = {key: words for trait, words in _ON_RESUME.items() for key in dotted.keys_with(trait)}
    for key, field in dotted.FIELDS.items():
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" Choices: {_listed(get_args(field.annotation))}."
        if key in tasks:
            meaning += f" Only for {_listed(tasks[key].names)}."
        default = "" if field.is_required() else dotted.shown(field.default)
        docs.append(SettingDoc(key, default, on_resume.get(key, ""), meaning))
    return docs


def settings_help(width: int) -> str:
    """The list of settings for `--help`."""
    indent = " " * 6
    return "\n".join(
        f"  {doc.key}={doc.default}\n"
        + textwrap.fill(_LINK.sub(r"\1", doc.meaning), width, initial_indent=indent, subsequent_indent=indent)
        for doc in setting_docs()
    )


def json_schema() -> dict[str, Any]:
    """A JSON Schema of a settings file. Nothing is required in it, since overrides may supply any setting."""
    groups = {name: _group(section.__doc__) for name, section in dotted.SECTIONS.items()}
    root = _group("The settings of an lmstream run.")
    for doc in setting_docs():
        field, (group, _, name) = dotted.FIELDS[doc.key], doc.key.rpartition(".")
        schema = TypeAdapter(field.rebuild_annotation()).json_schema()
        schema["description"] = _LINK.sub(r"\1", doc.meaning)
        if not field.is_required():
            schema["default"] = field.default
        root["properties"][doc.key] = schema  # a file may use dotted keys too
        if group:
            groups[group]["properties"][name] = schema
    root["properties"] |= groups
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root}


def _group(description: str | None) -> dict[str, Any]:
    kinds = ["object", "null"]  # YAML reads an empty group as null
    return {"description": description, "type": kinds, "properties": {}, "additionalProperties": False}


def _listed(words: tuple[str, ...]) -> str:
    return ", ".join(f"`{word}`" for word in words)
