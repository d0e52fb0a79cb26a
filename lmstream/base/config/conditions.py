"""The small languages of data.where, data.template and data.exclude."""

import json
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate
from functools import cache
from typing import Any

from lmstream.base.config import values

_COMPARISON = re.compile(r"\s*(>=|<=|!=|==|=|>|<)?\s*(.*?)\s*", re.DOTALL)
_NEXT_COMPARISON = re.compile(r"(?:,|\band\b|&)\s*(?=[<>!])|\s+(?=[<>])")
_OPERATORS: dict[str | None, Callable[[Any, Any], bool]] = {
    **dict.fromkeys([None, "=", "=="], operator.eq),
    **{"!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le},
}
_DATE = re.compile(r"\d{4}-\d\d")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
PATH_FIELD = "path"  # of data.template; a record without it gets the path of its file
Condition = str | list[str]


def parse_where(value: Any) -> dict[str, Condition]:
    wanted = 'fields and their values, such as {lang: ru, score: ">=0.8"}'
    if not isinstance(value, Mapping | None):
        raise ValueError(wanted)
    found: dict[str, Condition] = {}
    for field, each in (value or {}).items():
        choices = each if isinstance(each, list | tuple) else [each]
        if not choices or any(isinstance(choice, Mapping | list | tuple) for choice in choices):
            raise ValueError(f"{wanted}; write a nested field as meta.score")
        texts = [_as_text(choice) for choice in choices]
        if any(
            sign and (not bound or bound[0] in "<>=") for text in texts for sign, bound in _comparisons(text)
        ):
            raise ValueError(f'{wanted}; a range is ">=0.5, <0.9"')
        found[str(field)] = texts if isinstance(each, list | tuple) else texts[0]
    return found


def satisfies(value: Any, condition: Condition) -> bool:
    """Whether a field meets any of the choices. In a list, one item must match, and none if it is `!=`."""
    items = list(map(_as_text, value if isinstance(value, list) else [value]))
    return any(
        (all if each.lstrip().startswith("!=") else any)(
            all(_holds(item, sign, bound) for sign, bound in _comparisons(each)) for item in items
        )
        for each in ([condition] if isinstance(condition, str) else condition)
    )


def _holds(text: str, sign: str | None, bound_text: str) -> bool:
    own, bound = _comparable(text), _comparable(bound_text)
    if _DATE.match(text) and _DATE.match(f"{bound_text}-01"):  # `<=2020` takes in all of that year
        own, bound = text[: len(bound_text)], bound_text
    if isinstance(own, str) != isinstance(bound, str) or (own in ("", "null") and sign and sign[0] in "<>"):
        return sign == "!="
    return _OPERATORS[sign](own, bound)


@cache
def _comparisons(text: str) -> list[tuple[str | None, str]]:
    parts = _NEXT_COMPARISON.split(text) if text.lstrip().startswith(("<", ">", "!=")) else [text]
    return [(match[1], match[2]) for part in parts if (match := _COMPARISON.fullmatch(part))]


def _as_text(value: Any) -> str:
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _comparable(text: str) -> float | str:
    """A number if it is one, with either decimal mark, so that a table's cell compares as JSON's would."""
    with suppress(ValueError):
        if "_" not in text and text.strip()[-1:].isdigit():
            return int(text) if text.strip().isdecimal() else float(text.replace(",", "."))
    return text.strip().casefold()


def parse_template(value: Any) -> str:
    text = (
        values.name(value).replace("\\n", "\n").replace("\\t", "\t")
    )  # a shell passes these on as two letters
    if not template_fields(text) or any(name.isdecimal() for name in template_fields(text)):
        raise ValueError(r'a text with the names of fields in braces, such as "{title}\n\n{body}"')
    return text


def template_fields(template: str) -> list[str]:
    return [match[1] for match in _PLACEHOLDER.finditer(template) if match[1]]


def fill_template(template: str, text_of: Callable[[str], str]) -> str:
    return _PLACEHOLDER.sub(lambda match: text_of(match[1]) if match[1] else match[0][0], template)


def around_text(template: str) -> tuple[str, str] | None:
    """What a template has before and after `{text}`. None unless it suits a file without fields."""
    found = [match for match in _PLACEHOLDER.finditer(template) if match[1] not in (None, PATH_FIELD)]
    if [match[1] for match in found] != ["text"]:
        return None
    return template[: found[0].start()], template[found[0].end() :]


def parse_languages(value: Any) -> list[str] | None:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    codes = ["no" if item is False else str(item).strip().lower() for item in items]  # YAML 1.1's Norwegian
    if value is not None and not all(re.fullmatch("[a-z]{2,3}", code) for code in codes):
        raise ValueError("a language's code, such as ru, or a list of them")
    return None if value is None else codes or None


def parse_patterns(value: Any) -> list[str]:
    """YAML takes `[*.pdf, drafts]` for no list, because of the star."""
    if isinstance(value, str) and (listed := re.fullmatch(r"\[([^][]*\*[^][]*)\]", value)):
        return [each.strip(" '\"") for each in listed[1].split(",") if each.strip()]
    return values.texts(value)


@cache
def exclusion(pattern: str) -> re.Pattern[str]:
    """Matches a path between slashes. As in .gitignore, a pattern without a slash matches at any depth."""
    glob = pattern.removeprefix("./").rstrip("/")
    start = "/" if "/" in glob or pattern.startswith("./") else ".*/"
    parts = (_part_pattern(part) for part in glob.strip("/").split("/"))
    return re.compile(start + "".join(parts), re.DOTALL | re.IGNORECASE)


def _part_pattern(part: str) -> str:
    if part == "**":
        return "(?:[^/]+/)*"
    pieces = re.findall(r"\*+|\?|\[[^]/]+\]|.", part)
    return (
        "".join(
            "[^/]*" if each[0] == "*" else "[^/]" if each == "?" else translate(each)[:-2] for each in pieces
        )
        + "/"
    )


def is_named(name: str, entries: Collection[str]) -> bool:
    """Whether one of these relative paths is the file's, or is a glob with an ending that matches it."""
    globs = (each for each in entries if "." in each.rpartition("/")[2] and not each.endswith("*"))
    return name in entries or any(exclusion(f"./{each}").fullmatch(f"/{name}/") for each in globs)


def is_excluded(name: str, patterns: Sequence[str]) -> bool:
    return any(exclusion(pattern).match(f"/{name}/") for pattern in patterns)
