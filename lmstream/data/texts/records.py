"""The records that corpus readers yield, the errors that they raise, and their size limits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from lmstream.base import phrases
from lmstream.base.config.conditions import Condition, template_fields
from lmstream.data.documents.extractor import Extractor

# A space between two words. Tokenizers begin a new token there, so a text cut there keeps its token ids.
# The surrogates match the letters of a code page, which `Codec.view` leaves undecoded.
WORD_GAP = re.compile(r" (?<=[\w\udc80-\udcff] )(?=[\w\udc80-\udcff])")

MAX_RECORD_CHARS = 32_000_000  # characters
MAX_EXPANSION = 128 << 20  # bytes of text from one piece


class Reason:
    """The reasons for rejecting a text. These strings are stored in shards, so they must not change."""

    DAMAGED = "in a damaged file"
    UNDECODABLE = "in an unknown encoding"
    MALFORMED = "malformed"
    NO_TEXT = "without text"
    OVER_LIMIT = "over a limit"
    UNKNOWN_LABEL = "with a label outside the head"
    BAD = (DAMAGED, UNDECODABLE, MALFORMED, NO_TEXT, OVER_LIMIT, UNKNOWN_LABEL)
    OTHER_SHEET = "in a sheet without the columns"
    BINARY = "left out as binary"
    MAYBE_MISREAD = "perhaps misread"  # a warning about a file whose texts are kept
    NOT_RECORDS = (BINARY, MAYBE_MISREAD)
    # What the user chose to leave out. These are counted, but nothing warns of them.
    EXCLUDED, OUTSIDE_WHERE = "matched by data.exclude", "outside data.where"
    OTHER_LANGUAGE, NOT_A_PAGE = "in another language", "not a fetched page"
    EXACT_COPY, NEAR_COPY, IN_EVAL = "an exact copy", "a near copy", "overlapping data.eval"
    OTHER_SPLIT = "in another split"
    CHOSEN = (
        EXCLUDED,
        OUTSIDE_WHERE,
        OTHER_LANGUAGE,
        NOT_A_PAGE,
        EXACT_COPY,
        NEAR_COPY,
        IN_EVAL,
        OTHER_SPLIT,
    )


class Origin(NamedTuple):
    """Where a record was found."""

    file: str
    place: str  # the file and the line or row, as messages show them
    size: int


class FilePlace(NamedTuple):
    """Where a file of a followed corpus lies now, and how much of it the run has. It is stored as a list."""

    path: str  # relative to the corpus's root
    size: int
    version: str = ""
    fingerprint: str = ""  # of those `size` bytes, if one has been taken


class RecordParser(Protocol):
    """Turns each record of a file into the examples of a supervised task."""

    @property
    def columns(self) -> dict[str, str]:
        """Maps each required field, the text's first, to the setting that names it, or to an empty string."""

    @property
    def fields(self) -> tuple[str, ...]:
        """Every field that the parser reads if the file has it."""

    def examples(self, record: Any, origin: Origin) -> Iterator["Record"]:
        """Yields the record's examples. Raises BadRecordError if it holds none."""


class RecordSelector(Protocol):
    """What the readers ask of a `Selection`."""

    @property
    def where(self) -> Mapping[str, Condition]: ...
    @property
    def template(self) -> str | None: ...
    @property
    def exclude(self) -> Sequence[str]: ...
    @property
    def key(self) -> str: ...

    def check_fields(self, record: Any) -> None: ...
    def text_from(self, record: Any) -> str: ...
    def choose(self, records: list["Record"], span_start: int) -> list["Record"]: ...


@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide which texts a file holds."""

    text_field: str = "text"
    split: str = "file"
    encoding: str | None = None
    parser: RecordParser | None = None  # None if only the text of each record is read
    setting: str = ""  # the one that names the corpus, which decides the split that an archive gives
    # These have no stable repr, so `PieceReader.stamp` adds what they change to a cache key.
    selection: RecordSelector | None = field(default=None, repr=False)
    extractor: Extractor = field(default_factory=Extractor, repr=False, compare=False)
    places: Mapping[str, FilePlace] = field(default_factory=dict, repr=False, compare=False)  # by name

    @property
    def text_columns(self) -> dict[str, str]:
        """The fields that a record's text is made of, each with the setting that names it."""
        if self.selection and self.selection.template:
            return dict.fromkeys(template_fields(self.selection.template), "data.template")
        return {self.text_field: "data.text_field"}

    @property
    def tested_columns(self) -> dict[str, str]:
        return dict.fromkeys(self.selection.where if self.selection else (), "data.where")


@dataclass(frozen=True, slots=True)
class Text:
    """A text, or a part of one if a plain file spans several pieces."""

    file: str
    content: str
    begins: bool = True
    ends: bool = True
    left_out: int = field(default=0, compare=False)  # characters of its document, such as those of menus


@dataclass(frozen=True, slots=True, kw_only=True)
class DocumentText(Text):
    """The whole text of a document."""

    stored_hash: int  # of the document's own bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Example(Text):
    """A text with the extra fields that a supervised task needs, such as its label."""

    place: str
    id: str | int | None = None

    def rejected(self, reason: str, advice: str) -> "BadText":
        return BadText(reason, len(self.content), f"{self.place}: {advice}")


@dataclass(frozen=True, slots=True)
class BadText:
    """A rejected text or file, or a warning about a file. Readers yield it in order with the texts."""

    reason: str
    size: int  # in bytes of text, as nearly as it is known
    problem: str  # names the file, the place and the cause
    number: int = 1  # how many texts or files; 0 for a later part of one that is already counted
    stored: int = 0  # compressed bytes that gave no text; if there are any, `size` is an estimate

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", phrases.one_line(self.problem))


@dataclass(frozen=True, slots=True)
class PortableSample:
    """One sample of a portable shard. It holds blocks that are already tokenized."""

    file: str
    tar: bytes


Record = Text | BadText | PortableSample


class _UnreadableError(Exception):
    def __init__(self, reason: str, advice: str) -> None:
        self.reason, self.advice = reason, advice

    def at(self, place: str, size: int) -> BadText:
        return BadText(self.reason, size, f"{place}: {self.advice}")


class BadRecordError(_UnreadableError):
    """One record cannot be read. Reading continues with the next."""


class BadFileError(_UnreadableError):
    """The rest of a file cannot be read. With `discard`, the piece's earlier records from it are dropped."""

    expansion = 1.0  # bytes of text for each stored byte, as far as the file could be read

    def __init__(self, reason: str, advice: str, discard: bool = False) -> None:
        super().__init__(reason, advice)
        self.discard = discard


def too_long() -> BadRecordError:
    advice = f"a record has over {MAX_RECORD_CHARS:,} characters; split it, or see data.split"
    return BadRecordError(Reason.OVER_LIMIT, advice)


def expands_too_much() -> BadFileError:
    advice = f"1 MiB of it expands to over {MAX_EXPANSION >> 20} MiB; store it uncompressed"
    return BadFileError(Reason.OVER_LIMIT, advice, discard=True)
