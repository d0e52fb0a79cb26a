"""Refuses YAML that is too large or too deep before it is loaded, as loading it could take minutes."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from lmstream.base.errors import InputError

MOST_BYTES = 16_000_000
MOST_VALUES = 200_000
MOST_KEYS = 1_000  # in one mapping
DEEPEST = 20


@dataclass
class _Node:
    """The size of a YAML node, with each alias counted as the node that it refers to."""

    values: int = 1
    characters: int = 0
    anchor: str | None = None
    is_mapping: bool = False
    children: int = 0


def check_limits(text: str | bytes, origin: str) -> None:
    # libyaml is fast, but gives up on some text that the Python parser accepts, such as deep nesting.
    for loader in (yaml.CSafeLoader, yaml.SafeLoader):
        with suppress(yaml.YAMLError, UnicodeError):  # loading reports these
            if not (excess := _excess(text, loader)):
                return
            raise InputError(
                f"{origin} is over a limit for settings: {excess}",
                "give only settings, and name many files by their folder or a glob",
            )


def _excess(text: str | bytes, loader: Any) -> str | None:
    too_long = f"more than {MOST_BYTES // 10**6} MB"
    if len(text) > MOST_BYTES:
        return too_long
    unfinished = [_Node()]
    anchors: dict[str | None, _Node] = {}
    for event in yaml.parse(text, loader):
        if isinstance(event, yaml.CollectionStartEvent):
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            unfinished.append(_Node(anchor=event.anchor, is_mapping=is_mapping))
            anchors[event.anchor] = _Node(MOST_VALUES)  # an alias inside its own anchor is infinite
            if len(unfinished) > DEEPEST + 1:
                return f"more than {DEEPEST} levels of nesting"
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node = unfinished.pop()
        elif isinstance(event, yaml.ScalarEvent):
            node = _Node(1, len(event.value), event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            node = anchors.get(event.anchor, _Node())
        else:
            continue
        anchors[node.anchor], parent = node, unfinished[-1]
        parent.values += node.values
        parent.characters += node.characters
        parent.children += 1
        if parent.is_mapping and parent.children > 2 * MOST_KEYS:
            return f"more than {MOST_KEYS:,} keys in one group"
        if parent.values > MOST_VALUES:
            return f"more than {MOST_VALUES:,} values, with its aliases written out"
        if parent.characters > MOST_BYTES:
            return f"{too_long}, with its aliases written out"
    return None
