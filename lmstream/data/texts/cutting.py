"""Cuts lines out of a text, counts them under a reason, and keeps track of the file's line numbers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from lmstream.data.texts.records import BadText, Reason, Record, Text

_OPENS_OR_CLOSES = re.compile(r"/\*|\*/|<!--|-->|\"{3}|'{3}|`{3}")
_CLOSING = {"/*": "*/", "<!--": "-->"}
_GAP = re.compile(r"\s*(#+|//+|\*|--|;+|%+)?\s*")  # an empty line, also within a comment
_FRAME = re.compile(r"""\s*([#*;%=]|/[/*]|--|<!|"{3})[\W_]*""")  # a comment's line without letters


def passages(lines: Sequence[str], paragraphs: Iterable[range]) -> list[range]:
    """Joins the paragraphs of a text that overlap, or have only empty lines between them."""
    joined: list[range] = []
    for each in sorted(paragraphs, key=lambda each: each.start):
        if joined and all(map(_GAP.fullmatch, lines[joined[-1].stop : each.start])):
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, each.stop))
        else:
            joined.append(each)
    return joined


def lines_of_passage(lines: Sequence[str], passage: range) -> list[int]:
    """Its lines, with its comment's frame and the gap after it. A comment that stays is still closed."""
    first = passage.start
    stop = passage.stop
    while first and _FRAME.fullmatch(lines[first - 1]):
        first -= 1
    while stop < len(lines) and _FRAME.fullmatch(lines[stop]):
        stop += 1
    mark = lines[passage.stop - 1].lstrip()[:1]
    is_after_gap = not first or not lines[first - 1].strip()
    is_last_of_comment = stop == len(lines) or not lines[stop].lstrip().startswith(mark)
    if not (is_after_gap and is_last_of_comment and _is_balanced(lines[first:stop])):
        first = passage.start
        stop = passage.stop
    before = lines[first - 1].strip() if first else None
    while stop < len(lines) and _GAP.fullmatch(lines[stop]) and before in (None, lines[stop].strip()):
        stop += 1
    if _is_balanced(lines[first:stop]):
        return list(range(first, stop))
    return [number for number in range(first, stop) if not _OPENS_OR_CLOSES.search(lines[number])]


def _is_balanced(lines: Sequence[str]) -> bool:
    """Whether these lines close each comment and quotation that they open, and no other."""
    awaited = None
    for mark in _OPENS_OR_CLOSES.findall("\n".join(lines)):
        if awaited and mark != awaited:
            return False
        if not awaited and mark in _CLOSING.values():
            return False
        awaited = None if awaited else _CLOSING.get(mark, mark)
    return not awaited


def without_lines(text: Text, lines: Sequence[str], reasons: Mapping[int, str], own: range) -> list[Record]:
    """Returns what is left of a text, and then each stretch that is cut.

    `reasons` has the lines to cut, from 0. `own` are the lines that do not come from data.template.
    """
    if not reasons:
        return [text]
    if not any(lines[number].strip() for number in own if number not in reasons):
        return [rejected(text, reasons[min(reasons)])]
    kept: list[str] = []
    cut: list[Record] = []
    shifts = list(text.location.shifts)
    for reason, numbers in groupby(range(len(lines)), reasons.get):
        stretch = [lines[number] for number in numbers]
        if reason:
            shifts.append((len(kept), len(stretch)))
            cut.append(rejected(replace(text, content="\n".join([*stretch, ""])), reason))
        else:
            kept += stretch
    location = text.location._replace(shifts=tuple(shifts)) if text.location.runs_on else text.location
    return [replace(text, content="\n".join(kept), location=location), *cut]


def rejected(text: Text, reason: str, detail: str = "") -> BadText:
    # What a person has named may be a secret that no rule recognises, so it is never shown.
    content = "" if reason == Reason.LISTED else text.content
    return BadText(reason, len(text.content.encode()), text.file + detail, content=content)
