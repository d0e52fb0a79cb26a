"""What readers give, and the limits that they keep."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lmstream import phrases
from lmstream.formats import DATA_VERSION, stored_repr

# Tokenizers begin a new token here, so text cut at this place keeps its ids.
# The surrogates stand for the letters of a legacy code page.
WORD_GAP = re.compile(r" (?<=[\w\udc80-\udcff] )(?=[\w\udc80-\udcff])")

LONGEST_RECORD = 32_000_000  # characters
DEEPEST_NESTING = 200
MOST_EXPANSION = 128 << 20  # bytes of text from one piece

DAMAGED = "in a damaged file"
UNDECODABLE = "in an unknown encoding"
MALFORMED = "malformed"
NO_TEXT = "without text"
OVER_LIMIT = "over a limit"
UNKNOWN_LABEL = "with a label outside the head"
BAD_REASONS = (DAMAGED, UNDECODABLE, MALFORMED, NO_TEXT, OVER_LIMIT, UNKNOWN_LABEL)
BINARY = "left out as binary"
DOUBTFUL = "perhaps misread"  # a warning about a file whose texts are kept
NOT_RECORDS = (BINARY, DOUBTFUL)


class Origin(NamedTuple):
    """Where a record was found."""

    file: str
    place: str  # for messages
    size: int


class RecordParser(Protocol):
    """What a supervised task takes from each record of a file."""

    @property
    def columns(self) -> dict[str, str]:
        """The fields that a table must have, a text's first; each with the setting that names it, if any."""

    @property
    def fields(self) -> tuple[str, ...]:
        """All that are read, where a file has them."""

    def examples(self, record: Any, origin: Origin) -> Iterator["Record"]:
        """Raises BadRecordError if the record holds none."""


@stored_repr("Reading", parser="shape")
@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide which texts a file holds."""

    text_field: str = "text"
    split: str = "file"
    encoding: str | None = None
    parser: RecordParser | None = None  # None: a record is only its text
    version: int = DATA_VERSION


@dataclass(frozen=True, slots=True)
class Text:
    """A text or, where a plain file spans pieces, a part of one."""

    file: str
    content: str
    begins: bool = True
    ends: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Example(Text):
    """A text with whatever a supervised task needs beside it."""

    place: str
    id: str | int | None = None

    def rejected(self, reason: str, advice: str) -> "BadText":
        return BadText(reason, len(self.content), f"{self.place}: {advice}")


@dataclass(frozen=True, slots=True)
class BadText:
    reason: str
    size: int  # as near as is known, in bytes of text
    problem: str  # names the file, the place and the cause
    number: int = 1  # of texts or files; 0 for a later part of one that is counted already
    stored: int = 0  # compressed bytes that gave no text, so that `size` is only an estimate

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", phrases.one_line(self.problem))


@dataclass(frozen=True, slots=True)
class PortableSample:
    """One sample of a portable shard: blocks that need no tokenizer."""

    file: str
    tar: bytes


Record = Text | BadText | PortableSample


class _UnreadableError(Exception):
    def __init__(self, reason: str, advice: str) -> None:
        self.reason, self.advice = reason, advice

    def at(self, place: str, size: int) -> BadText:
        return BadText(self.reason, size, f"{place}: {self.advice}")


class BadRecordError(_UnreadableError):
    """One record cannot be read; the next can."""


class BadFileError(_UnreadableError):
    """Nothing further in the file can be read. With `taints`, what came just before is suspect too."""

    expansion = 1.0  # bytes of text for each stored byte, as far as the file could be read

    def __init__(self, reason: str, advice: str, taints: bool = False) -> None:
        super().__init__(reason, advice)
        self.taints = taints


def too_long() -> BadRecordError:
    return BadRecordError(
        OVER_LIMIT, f"a record has over {LONGEST_RECORD:,} characters; split it, or see data.split"
    )


def too_expansive() -> BadFileError:
    advice = f"1 MiB of it expands to over {MOST_EXPANSION >> 20} MiB; store it uncompressed"
    return BadFileError(OVER_LIMIT, advice, taints=True)
