"""Formats numbers and untrusted text for a person to read."""

import re
from collections.abc import Sequence
from typing import TextIO

from lmstream.base.key_scan import mask_keys
from lmstream.base.redaction import redact_text

# Control characters except tab and line feed, and the surrogates that undecodable file names contain.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LINE_BREAK = re.compile("[\n\r\u2028\u2029]")
_LONGEST_KEY = 8192  # characters


def printable(text: str) -> str:
    """Escapes control characters, so that the text cannot send commands to a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escapes line breaks, so that a file name cannot look like a separate message."""
    return _LINE_BREAK.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: str, length: int = 40) -> str:
    """The first characters of a text of the corpus, with any key in them masked."""
    return mask_keys(text[: length + _LONGEST_KEY])[:length]


def beginning(text: str, length: int = 100) -> str:
    """Like `excerpt`, on one line."""
    words = " ".join(excerpt(text, 4 * length).split())
    return words if len(words) <= length else f"{words[:length]}…"


def write(stream: TextIO, text: str) -> None:
    """Writes and flushes the text, escaping any character that the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(fraction: float) -> str:
    """Formats a fraction as a percentage, without rounding it to 0% or 100%."""
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def size(amount: float) -> str:
    for unit, unit_bytes in [("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)]:
        if amount >= unit_bytes:
            return f"{amount / unit_bytes:.1f} {unit}"
    return count(round(amount), "byte")


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def decimal(value: float | None, places: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:,.{places}f}" if abs(value) < 1e9 else f"{value:.2e}"


def first_few(items: Sequence[str], shown: int = 5) -> list[str]:
    hidden = len(items) - shown
    return [*items[:shown], f"and {hidden:,} more"] if hidden > 0 else list(items)


def listing(items: Sequence[str], shown: int = 5) -> str:
    return ", ".join(first_few(items, shown))


def first_line(error: BaseException) -> str:
    return redact_text(str(error).strip().partition("\n")[0]) or type(error).__name__
