"""`data.train` and `data.eval`: one set of files, or several that are named and weighted."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lmstream.base.config import values
from lmstream.base.errors import InputError

Sources = str | list[str] | list[dict[str, Any]]
Given = str | dict[str, Any] | list[str | dict[str, Any]]  # what a user may write for them

DOCUMENTS, CONVERSATIONS = "documents", "conversations"
KIND_OF_TASK = {"causal": DOCUMENTS, "chat": CONVERSATIONS}  # either task takes the other kind too

_FORM = "a path, a list of paths, or a list of sources such as {path: books/, name: books, weight: 3}"
_WEIGHTS = "sources whose weights are above 0; to do without a source, leave it out of the list"
WEIGHT_KEY = re.compile(r"data\.train\.(.+)\.weight")  # stands for one source's part of data.train


class Source(NamedTuple):
    """One set of files in a mix, and its weight there."""

    name: str
    entries: str | list[str]
    weight: float
    kind: str | None = None  # what it holds; in a run's settings, None is the task's kind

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
    named = (each for each in setting if isinstance(each, dict))
    return [Source(each["name"], each["path"], each["weight"], each.get("kind")) for each in named]


def has_moved(before: Sources | None, now: Sources | None) -> bool:
    return [each.locations for each in sources_of(before)] != [each.locations for each in sources_of(now)]


def reweighted(current: Sources, asked: Sources) -> Sources | None:
    """Returns `current` with the weights of `asked`, or None if more differs. Kinds may be left out."""
    ours, theirs = sources_of(current), sources_of(asked)
    if has_moved(current, asked) or any(
        one.name != other.name or other.kind not in (None, one.kind)
        for one, other in zip(ours, theirs, strict=True)
    ):
        return None
    if isinstance(current, str) or isinstance(current[0], str):
        return current
    named = (each for each in current if isinstance(each, dict))
    return [each | {"weight": other.weight} for each, other in zip(named, theirs, strict=True)]


def by_source(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Takes each mix among these settings apart: into its names, and keys such as data.train.books.weight."""
    flat = {}
    for key, value in settings.items():
        if key in ("data.train", "data.eval") and isinstance(value, list) and isinstance(value[0], dict):
            flat[key] = [source["name"] for source in value]
            flat |= {f"{key}.{x['name']}.{field}": x[field] for x in value for field in x if field != "name"}
        else:
            flat[key] = value
    return flat


def with_weights(mix: Sources, weights: Mapping[str, Any]) -> Sources:
    """Returns data.train with new weights for the sources of these names."""
    named = [each for each in mix if isinstance(each, dict)]
    names = [each["name"] for each in named]
    if len(names) < 2:
        raise InputError("data.train has only one source, so a weight has no effect", "leave it out")
    if unknown := [name for name in weights if name not in names]:
        raise InputError(f"data.train has no source named {unknown[0]}", f"name one of {', '.join(names)}")
    return [each | {"weight": weights.get(each["name"], each["weight"])} for each in named]


def kinds_in(task: str, *settings: Sources | None) -> set[str]:
    """The kinds of source in a run's settings. It is empty for a task that knows no kinds."""
    if task not in KIND_OF_TASK:
        return set()
    return {source.kind or KIND_OF_TASK[task] for each in settings for source in sources_of(each)}


def stating_kinds(setting: Any, kinds: Sequence[str], usual: str) -> Sources:
    """Returns the setting with the kind of each source that is not of the `usual` one."""
    sources = setting if isinstance(setting[0], dict) else [{"name": "corpus", "path": setting}]
    return [x if kind == usual else x | {"kind": kind} for x, kind in zip(sources, kinds, strict=True)]


def _source(item: Mapping[str, Any]) -> dict[str, Any]:
    if "path" not in item or item.keys() - {"path", "name", "weight", "kind"}:
        raise ValueError(_FORM)
    entries = values.locations(item["path"])
    first = entries if isinstance(entries, str) else entries[0]
    # Names become TensorBoard tags and folder names.
    stem = os.path.basename(re.split(r"[*?]", first)[0].rstrip("/")).partition(".")[0]
    name = item.get("name") or re.sub(r"[^\w-]+", "-", stem) or "corpus"
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*|-[\w-]*", name)):
        raise ValueError("sources whose names have only letters, digits, dots and dashes")
    parse_weight = values.number(lambda number: number > 0, _WEIGHTS)
    source = {"name": name, "path": entries, "weight": parse_weight(item.get("weight", 1))}
    if (kind := item.get("kind")) not in (None, DOCUMENTS, CONVERSATIONS):
        raise ValueError(f"sources whose kind is {DOCUMENTS} or {CONVERSATIONS}")
    return source | {"kind": kind} if kind else source
