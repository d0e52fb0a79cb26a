"""Parsers for the values of settings. Each takes text or a Python value, and its error says what it wants."""

import codecs
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator
from pydantic_core import PydanticUndefined

from lmstream.base.errors import InputError

RU_TRANSFORMERS = "ru_transformers:"  # a prefix for a tokenizer's path: use that project's conventions

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?) ?([smhd]) ?")

_SCHEMES = ("https", "http", "s3", "gs", "gcs", "hf")
_ASCII = 'az 09,;"\t\r\n'
_NOT_CODE_PAGES = ("iso2022", "hz", "idna", "utf-7", "raw")

Parser = Callable[[Any], Any]


def parsed(parse: Parser, accepted: Any = PydanticUndefined) -> BeforeValidator:
    """Attaches a parser to a setting. `accepted` is the type that it takes, if wider than the setting's."""
    return BeforeValidator(parse, accepted)


def whole(least: int, *words: str | None) -> Parser:
    """Parses a whole number (`1000`, `1_000` or `1e3`), or one of `words`."""

    def parse(value: Any) -> Any:
        if value in words:
            return value
        number = _as_whole(value)
        if number is None or number < least:
            raise ValueError(_either(f"a whole number from {least} up", words))
        return number

    return parse


def number(accepts: Callable[[float], bool], wanted: str, *words: str | None) -> Parser:
    def parse(value: Any) -> Any:
        if value in words:
            return value
        try:
            parsed = float(str(value))
        except ValueError:
            parsed = math.nan
        if not (math.isfinite(parsed) and accepts(parsed)):
            raise ValueError(_either(wanted, words))
        return parsed

    return parse


def epochs(value: Any) -> Any:
    """Parses a number of epochs. Infinity stays the word `inf`, because JSON has no such number."""
    if str(value).lower().lstrip(".") in ("inf", "infinity"):
        return "inf"
    return number(lambda epochs: epochs > 0, "a number above 0", "inf")(value)


def cadence(*words: str) -> Parser:
    def parse(value: Any) -> Any:
        value = "off" if value is False else value  # what a YAML 1.1 parser makes of `off`
        if value in words or (isinstance(value, str) and duration_seconds(value) > 0):
            return value
        steps = _as_whole(value)
        if steps is None or steps < 1:
            raise ValueError(_either("a number of steps (1000) or a duration (30s, 15m, 2h, 1d)", words))
        return steps

    return parse


def duration(value: Any) -> str:
    if not isinstance(value, str) or not duration_seconds(value):
        raise ValueError("a duration with its unit, such as 90s, 15m, 23h30m or 2d")
    return value


def milestones(value: Any) -> int | list[int] | None:
    try:
        steps: int | list[int] | None = (
            [whole(1)(step) for step in value] if isinstance(value, list | tuple) else whole(1, None)(value)
        )
    except ValueError:
        raise ValueError("a number of steps between milestones, a list of steps, or null") from None
    return steps


def rising(value: Any) -> list[int]:
    numbers = [_as_whole(item) for item in value] if isinstance(value, list | tuple) else [None]
    found = sorted({number for number in numbers if number is not None and number >= 0})
    if found != numbers:
        raise ValueError("a list of whole numbers that rise, such as [0,1,2,4]")
    return found


def unfreezing(value: Any) -> Any:
    try:
        if value and isinstance(value, list | tuple):
            return rising(value)
        return whole(1, None, "plateau")(value)
    except ValueError:
        raise ValueError(
            "a number of steps for each stage, a rising list of steps, plateau, or null"
        ) from None


def betas(value: Any) -> list[float]:
    wanted = "two numbers from 0 to below 1, such as [0.9,0.95]"
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(wanted)
    return list(map(number(lambda beta: 0 <= beta < 1, wanted), value))


def exit_code(value: Any) -> int:
    code = _as_whole(value)
    if code is None or not (code == 0 or 5 <= code <= 125):
        raise ValueError("0, or a code from 5 to 125; lmstream uses 1 to 4 itself")
    return code


def duration_seconds(text: str) -> float:
    """The seconds in `15m` or `1h30m`; 0 for anything that is not a duration."""
    if _DURATION_PART.sub("", text):
        return 0
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in _DURATION_PART.findall(text))


def name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("some text")
    return value


def field(value: Any) -> str:
    """Parses a field's name, or a column's number."""
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not text:
        raise ValueError("a field's name, or a column's number")
    return text


def labels(value: Any) -> Any:
    if value in ("auto", "regression"):
        return value
    items = value if isinstance(value, list | tuple) else []
    names = [str(item).strip() for item in items if isinstance(item, str | int)]
    if len(set(names) - {""}) < max(2, len(items)):
        raise ValueError("a list of two or more different labels, such as [bad,good]; or regression, or auto")
    return names


def template(value: Any) -> str:
    """Replaces a template's file name by its text, so that the run keeps the template."""
    text = name(os.fspath(value) if isinstance(value, os.PathLike) else value)
    with suppress(OSError, ValueError):
        text = text if "{{" in text else Path(text).expanduser().read_text("utf-8-sig")
    if "{{" not in text:
        raise ValueError("a Jinja chat template, or a UTF-8 file that holds one")
    return text


def path(value: Any) -> str:
    """Makes a path absolute, so that the run resumes from any working directory."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError("a path")
    if re.match(r"[a-z0-9]+://", text):
        raise ValueError("a path on this machine")
    return os.path.abspath(os.path.expanduser(text))


def location(value: Any) -> str:
    scheme, is_url, rest = value.partition("://") if isinstance(value, str) else ("", "", "")
    if not (is_url and re.fullmatch("[a-z0-9]+", scheme)):
        return path(value)
    if scheme not in ("file", *_SCHEMES) or not rest:
        raise ValueError(f"a path, or a URL that begins with one of {', '.join(_SCHEMES)}")
    return path(rest) if scheme == "file" else str(value)


def url(value: Any) -> str:
    """Parses a URL of any file system that fsspec knows, or a local path."""
    if isinstance(value, str) and re.match(r"(?!file:)[a-z0-9]+://.", value):
        return value.rstrip("/")
    return path(value.removeprefix("file://") if isinstance(value, str) else value)


def locations(value: Any) -> str | list[str]:
    return list(map(location, value)) if value and isinstance(value, list | tuple) else location(value)


def retain(value: Any) -> str | list[str]:
    word = "off" if value is None or value is False else "auto" if value is True else str(value).lower()
    return word if word in ("auto", "off") else locations(value)


def size(value: Any) -> str:
    if not size_bytes(str(value)):
        raise ValueError("a size with its unit, such as 500MB or 50GB")
    return str(value)


def size_bytes(text: str) -> int:
    """The bytes in `500MB` or `2GiB`; 0 for anything that is not a size."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    return (
        int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")) if match else 0
    )


def encoding(value: Any) -> str:
    """Accepts Unicode, and code pages that keep ASCII's bytes: the readers search for ASCII line ends."""
    try:
        name = codecs.lookup(value).name
        is_wide = name.startswith(("utf-16", "utf-32", "utf-8"))
        if is_wide or (_ASCII.encode(name) == _ASCII.encode() and not name.startswith(_NOT_CODE_PAGES)):
            return str(value)
    except (LookupError, TypeError, ValueError):
        pass
    raise ValueError("a code page such as cp1252, cp1251, koi8-r, shift_jis or gb18030; or utf-16-le")


def model_name(value: Any) -> str:
    text = name(os.fspath(value) if isinstance(value, os.PathLike) else value)
    return path(text) if text.startswith((".", "~", "/")) or os.path.isdir(text) else text


def tokenizer_name(value: Any) -> str:
    if isinstance(value, str) and value.startswith(RU_TRANSFORMERS):
        return RU_TRANSFORMERS + path(value.removeprefix(RU_TRANSFORMERS))
    text = model_name(value)
    return path(text) if os.path.isfile(text) or text.endswith((".json", ".model")) else text


def texts(value: Any) -> list[str]:
    items = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("a list of texts, each in quotes")
    return list(items)


def tokens(value: Any) -> list[str]:
    if not all(each.strip() for each in texts(value)):
        raise ValueError("a list of tokens that are not blank, such as [<think>,</think>]")
    return list(dict.fromkeys(texts(value)))


def some_of(*choices: str) -> Parser:
    def parse(value: Any) -> list[str]:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        names = [str(item).strip().lower() for item in items]
        if not set(names) <= set(choices):
            raise ValueError(f"a list of some of {', '.join(choices)}")
        return list(dict.fromkeys(names))

    return parse


def or_auto(parse: Parser) -> Parser:
    return lambda value: "auto" if value == "auto" else parse(value)


def optional(parse: Parser) -> Parser:
    return lambda value: None if value is None else parse(value)


def matching(pattern: str, wanted: str) -> Parser:
    def parse(value: Any) -> Any:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(wanted)
        return _as_whole(value) or value

    return parse


def _as_whole(value: Any) -> int | None:
    try:
        exact = Decimal(str(value))
        return int(exact) if abs(exact) < 2**63 and exact == exact.to_integral_value() else None
    except (InvalidOperation, ArithmeticError):
        return None


def _either(wanted: str, words: tuple[str | None, ...]) -> str:
    return ", or ".join([wanted, *(word or "null" for word in words)])


def part_of(part: str | None) -> tuple[int, int]:
    """Parses the flag `--part`."""
    number, _, total = (part or "1/1").partition("/")
    if not (number.isdecimal() and total.isdecimal() and 1 <= int(number) <= int(total)):
        raise InputError(
            f"--part cannot be {part}", "write it as 3/16: the third of sixteen, counting from 1"
        )
    return int(number), int(total)
