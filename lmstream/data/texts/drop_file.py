"""Writes and parses the lines of a drop list, which a person may read and edit."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from lmstream.base import phrases

HELP = """\
# What data.drop leaves out. Delete a line to keep its text. Only what is in [brackets] identifies it.
# One copy of each paragraph stays, at the place shown. To drop that too, delete "keep" and its id.
# To drop more, add lines such as `a.jsonl, line 17`, `b.txt, lines 3-24`, `c.parquet, row 5` or `d.pdf`.
"""
EXACT, NEAR, OVERLAP, PARAGRAPH = "exact copy", "near copy", "overlap", "paragraph"

_ID = "[0-9a-f]{16}"
_COPY = re.compile(rf"({EXACT}|{NEAR}|{OVERLAP}): .*\[({_ID})\]", re.IGNORECASE)
_PARAGRAPH = re.compile(rf"{PARAGRAPH}: .*\[ *(?:keep +({_ID}) +)?drop((?: +{_ID})+) *\]", re.IGNORECASE)
_FROM_DEDUP = re.compile(f"({EXACT}|{NEAR}|{OVERLAP}|{PARAGRAPH}):", re.IGNORECASE)
_NUMBER = r"(?:\d{1,3}(?:,\d{3}){1,5}|\d{1,18})"
_UNIT = r"[,:;]?\s*(?<=[,:;\s])(?P<unit>line|row|record)s?\s*"
_RANGE = rf"(?P<first>{_NUMBER})(?:\s*(?:[-\u2013]|to)\s*(?P<last>{_NUMBER}))?"
_LINES = rf"(?:{_UNIT}|:){_RANGE}(?: counting from byte (?P<byte>{_NUMBER}))?"
_REMARK = r":|:\s.*|\s+#(?!\d).*"
# After a bare name, a remark that looks like a place would drop the whole file by mistake.
_OWN_REMARK = r"highest loss|[\d,]+ tokens?\b"  # those of `peek` and `eval --recite`
_NEARLY_A_PLACE = r"(?:line|row|record)s?\d|id\s|(?:\S+\s+){0,2}\S*?\b\d+\b"
_WHOLE_FILE = rf"(?P<ending>\.\w{{1,10}})(?!\s*[:#]\s*+(?!{_OWN_REMARK})(?:{_NEARLY_A_PLACE}))"
_PLACE = re.compile(
    rf"(?P<file>.+?)(?:{_LINES}|,\s*id\s+(?P<id>.+?)|{_WHOLE_FILE})(?:{_REMARK})?", re.IGNORECASE | re.ASCII
)
_FORMS = (
    "`FILE, line 17`, `FILE, lines 3-24`, `FILE, row 5`, `FILE, record 5`, `FILE, id ID` or `FILE.ENDING`"
)


class Copy(NamedTuple):
    """A whole text, known by its id."""

    reason: str
    id: str


class Repeat(NamedTuple):
    """The keys of neighbouring paragraphs, and the id of the one text that keeps them."""

    keys: list[str]
    kept_in: str | None


class Place(NamedTuple):
    """Some lines or rows of a file, or its records with one id, or else all of it."""

    file: str
    first: int = 0
    last: int = 0
    id: str = ""
    from_byte: int = 0  # where a piece begins, if the lines count from there
    by_record: bool = False  # it counts the records of a JSON array, which may share a line

    def __str__(self) -> str:
        if not self.first:
            return f"{self.file}, id {self.id}" if self.id else self.file
        unit = "record" if self.by_record else "line"
        numbers = f"{unit} {self.first}" if self.first == self.last else f"{unit}s {self.first}-{self.last}"
        return f"{self.file}, {numbers}" + f" counting from byte {self.from_byte}" * bool(self.from_byte)


def copy_line(reason: str, place: str, words: str, text_id: int) -> str:
    return f"{reason}: {as_listed(place)}: {as_listed(words)} [{text_id:016x}]\n"


def paragraph_line(place: str, others: int, words: str, kept_in: int, keys: Iterable[int]) -> str:
    shown = f"{as_listed(place)}, and {phrases.count(others, 'other text')}: {as_listed(words)}"
    return f"{PARAGRAPH}: {shown} [keep {kept_in:016x} drop {' '.join(f'{key:016x}' for key in keys)}]\n"


def as_listed(text: str) -> str:
    """A file's name or a text's words, as a list and a terminal show them."""
    return text if text.isprintable() else phrases.printable(phrases.one_line(text))


def is_from_dedup(line: str) -> bool:
    return bool(_FROM_DEDUP.match(line))


def parse_line(line: str) -> Copy | Repeat | Place:
    """Takes a line that is stripped, and is no comment. Raises ValueError with the remedy."""
    if match := _COPY.fullmatch(line):
        return Copy(match[1].lower(), match[2].lower())
    if match := _PARAGRAPH.fullmatch(line):
        return Repeat(match[2].lower().split(), match[1] and match[1].lower())
    if is_from_dedup(line):
        raise ValueError("it lacks the whole ids in [brackets] at its end; restore them, or delete the line")
    if "\0" in line:
        raise ValueError("it is not UTF-8; save the list as UTF-8")
    if not (match := _PLACE.fullmatch(line)):
        raise ValueError(f"write {_FORMS}")
    file = re.sub(r"^(\.\.?/)+", "", match["file"] + (match["ending"] or ""))
    if not match["first"]:
        return Place(file, id=match["id"] or "")
    first = _number(match["first"])
    last = _number(match["last"] or match["first"])
    if not 1 <= first <= last:
        raise ValueError("lines count from 1, and a range begins with its first")
    by_record = (match["unit"] or "").lower() == "record"
    return Place(file, first, last, from_byte=_number(match["byte"] or "0"), by_record=by_record)


def _number(digits: str) -> int:
    return int(digits.replace(",", ""))


def leading_folders(root: str) -> list[str]:
    """What may stand before the name of a file of this root: nothing, or its last folders, or all of it."""
    folders = f"{root.rstrip('/')}/" if root else ""
    return [folders, *(folders[match.end() :] for match in re.finditer("/", folders))]


def with_archives(name: str) -> list[str]:
    """The name, and each of its beginnings that could be an archive which holds it."""
    return [name[: end.start()] for end in re.finditer("/|$", name)]
