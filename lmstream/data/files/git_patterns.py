"""Matches the patterns of .gitignore and .gitattributes as git does, one folder at a time."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase, translate
from functools import cached_property, lru_cache
from typing import NamedTuple

_ANY_FOLDERS = "**"
_SPECIAL = re.compile(r"\\?/|\\(.)|\[([!^]?)(\]?(?:\[:\w+:\]|\\.|[^]\\])*+)\]|([\[\\]).*", re.DOTALL)
_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_WITHOUT_TRAILING_SPACES = re.compile(r"(?: *+(?:\\.|[^ ]))*+")
_NO_NAME = "/"
_BETWEEN_PARTS = "\n"  # a set may hold a slash, but no pattern holds this


class _Rule(NamedTuple):
    parts: tuple[str, ...]  # of the path that is still to be matched, in fnmatch's syntax
    only_folders: bool
    value: bool | None


@dataclass(frozen=True)
class GitPatterns:
    """The patterns that hold in one folder. The last one that matches a name gives its value."""

    _rules: tuple[_Rule, ...] = ()

    def with_ignore_file(self, content: bytes) -> "GitPatterns":
        """Adds this folder's .gitignore. The value of an ignored name is True."""
        lines = (_WITHOUT_TRAILING_SPACES.findall(line)[0] for line in _lines(content))
        rules = (_rule(line.removeprefix("!"), not line.startswith("!")) for line in lines)
        return GitPatterns((*self._rules, *filter(None, rules)))

    def with_attribute(self, content: bytes, attribute: str) -> "GitPatterns":
        """Adds what this folder's .gitattributes says of one attribute."""
        values = {
            **dict.fromkeys([attribute, f"{attribute}=true"], True),
            **dict.fromkeys([f"-{attribute}", f"{attribute}=false"], False),
            f"!{attribute}": None,
        }
        lines = map(str.split, _lines(content))
        rules = (_rule(words[0], values[word]) for words in lines for word in words[1:] if word in values)
        return GitPatterns((*self._rules, *filter(None, rules)))

    def within(self, folder: str) -> "GitPatterns":
        if self._holds_at_any_depth:
            return self
        name = _as_bytes(folder)
        rules = [
            rule if parts == rule.parts else rule._replace(parts=parts)
            for rule in self._rules
            for parts in _remainders(rule.parts, name)
        ]
        distinct = tuple(reversed(dict.fromkeys(reversed(rules))))
        return self if distinct == self._rules else GitPatterns(distinct)

    def value_of(self, name: str, is_folder: bool = False) -> bool | None:
        if not self._rules:
            return None
        pattern, values = self._for_folders if is_folder else self._for_files
        match = pattern.match(_as_bytes(name))
        return values[match.lastindex - 1] if match and match.lastindex else None

    @cached_property
    def _holds_at_any_depth(self) -> bool:
        return all(rule.parts[:-1] == (_ANY_FOLDERS,) for rule in self._rules)

    @cached_property
    def _for_folders(self) -> tuple[re.Pattern[str], list[bool | None]]:
        return _joined(self._rules)

    @cached_property
    def _for_files(self) -> tuple[re.Pattern[str], list[bool | None]]:
        return _joined(tuple(rule for rule in self._rules if not rule.only_folders))


@lru_cache(256)
def _joined(rules: tuple[_Rule, ...]) -> tuple[re.Pattern[str], list[bool | None]]:
    """One expression with a group for each rule that ends in this folder, the last rule first."""
    ending = [rule for rule in reversed(rules) if rule.parts[:-1] in ((), (_ANY_FOLDERS,))]
    pattern = "|".join(f"({translate(rule.parts[-1])})" for rule in ending)
    return re.compile(pattern), [rule.value for rule in ending]


def _remainders(parts: tuple[str, ...], folder: str) -> Iterator[tuple[str, ...]]:
    if parts[0] == _ANY_FOLDERS:
        yield parts
        parts = parts[1:]
    if len(parts) > 1 and fnmatchcase(folder, parts[0]):
        yield parts[1:]


def _as_bytes(name: str) -> str:
    """One character for each byte, as git's `?` matches a byte."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode("latin-1")


def _lines(content: bytes) -> list[str]:
    lines = content.removeprefix(codecs.BOM_UTF8).decode("latin-1").replace("\r\n", "\n").split("\n")
    return [line for line in lines if not line.startswith("#")]


def _rule(pattern: str, value: bool | None) -> _Rule | None:
    path = pattern.removesuffix("/")
    if not path:
        return None
    parts: list[str] = []
    anchored = path.removeprefix("/") if "/" in path else f"{_ANY_FOLDERS}/{path}"
    for part in _SPECIAL.sub(_for_fnmatch, anchored).split(_BETWEEN_PARTS):
        if len(part) < 2 or part.strip("*"):
            parts.append(part)
        elif parts[-1:] != [_ANY_FOLDERS]:
            parts.append(_ANY_FOLDERS)
    if parts[-1] == _ANY_FOLDERS:
        parts.append("*")
    return _Rule(tuple(parts), pattern.endswith("/"), value)


def _for_fnmatch(match: re.Match[str]) -> str:
    escaped, negation, members, unfinished = match.groups()
    if unfinished:
        return _NO_NAME
    if escaped:
        return f"[{escaped}]" if escaped in "*?[" else escaped
    if members is None:
        return _BETWEEN_PARTS
    members = re.sub(r"\[:(\w+):\]|\\(.)", lambda each: each[2] or _CLASSES.get(each[1], ""), members)
    return f"[{'!' if negation else ''}{members}]"
