"""`data.train` and `data.eval`: one set of files, or several that are named and weighted."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lmstream.base.config import values

Sources = str | list[str] | list[dict[str, Any]]
Given = str | dict[str, Any] | list[str | dict[str, Any]]  # what a user may write for them

_FORM = "a path, a list of paths, or a list of sources such as {path: books/, name: books, weight: 3}"


class Source(NamedTuple):
    """One set of files in a mix, and its weight there."""

    name: str
    entries: str | list[str]
    weight: float

    @property
    def locations(self) -> list[str]:
        return [self.entries] if isinstance(self.entries, str) else self.entries


def parse(value: Any) -> Sources:
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple) or not any(isinstance(item, Mapping) for item in items):
        return values.locations(value)
    sources = [_source(item if isinstance(item, Mapping) else {"path": item}) for item in items]
    if len({source["name"] for source in sources}) < len(sources):
        raise ValueError("sources with different names; give each a `name`")
    return sources


def sources_of(setting: Sources | None) -> list[Source]:
    if not setting:
        return []
    if isinstance(setting, str) or isinstance(setting[0], str):
        return [Source("corpus", setting if isinstance(setting, str) else list(map(str, setting)), 1.0)]
    return [Source(each["name"], each["path"], each["weight"]) for each in setting if isinstance(each, dict)]


def _source(item: Mapping[str, Any]) -> dict[str, Any]:
    if "path" not in item or item.keys() - {"path", "name", "weight"}:
        raise ValueError(_FORM)
    entries = values.locations(item["path"])
    first = entries if isinstance(entries, str) else entries[0]
    # Names become TensorBoard tags and folder names.
    stem = os.path.basename(re.split(r"[*?]", first)[0].rstrip("/")).partition(".")[0]
    name = item.get("name") or re.sub(r"[^\w-]+", "-", stem) or "corpus"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*|-[\w-]*", name)):
        raise ValueError("sources whose names have only letters, digits, dots and dashes")
    parse_weight = values.number(lambda number: number > 0, "sources whose weights are above 0")
    return {"name": name, "path": entries, "weight": parse_weight(item.get("weight", 1))}
