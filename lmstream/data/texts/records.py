"""The records that corpus readers yield, the errors that they raise, and their size limits."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from lmstream.base import phrases
from lmstream.base.config.conditions import (
    PATH_FIELD,
    Condition,
    around_text,
    fill_template,
    is_named,
    template_fields,
)
from lmstream.data.documents.extractor import Extractor
from lmstream.data.files import left_out
from lmstream.data.files.source_names import is_source_file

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
    CODE_PAGE = "source code in another encoding"
    BINARY = "left out as binary"
    MAYBE_MISREAD = "perhaps misread"  # a warning about a file whose texts are kept
    NOT_RECORDS = (BINARY, MAYBE_MISREAD)
    # What the user chose to leave out. These are counted, but nothing warns of them.
    EXCLUDED, OUTSIDE_WHERE = "matched by data.exclude", "outside data.where"
    OTHER_LANGUAGE, NOT_A_PAGE = "in another language", "not a fetched page"
    EXACT_COPY, NEAR_COPY, IN_EVAL = "an exact copy", "a near copy", "overlapping data.eval"
    REPEATED, LISTED = "a repeated paragraph", "named in data.drop"  # these may be parts of kept texts
    OTHER_SPLIT = "in another split"
    GENERATED, MINIFIED, PRIVATE_KEY = left_out.GENERATED, left_out.MINIFIED, left_out.SECRETS
    CHOSEN = (
        *left_out.NOT_SOURCE,
        EXCLUDED,
        OUTSIDE_WHERE,
        OTHER_LANGUAGE,
        NOT_A_PAGE,
        EXACT_COPY,
        NEAR_COPY,
        IN_EVAL,
        REPEATED,
        LISTED,
        OTHER_SPLIT,
    )


class Location(NamedTuple):
    """Where in its file a text begins. Counting from `start` spares a reader the rest of the file."""

    line: int = 0  # or a table's row, from 1; 0 if the text has neither
    start: int = 0  # the byte that `line` counts from; in an Arrow file, the batch
    id: str | int | None = None  # the record's own
    runs_on: bool = False  # the text's later lines are the file's later lines, as in plain text
    shifts: tuple[tuple[int, int], ...] = ()  # (n, lines): after n line feeds, the file is so many lines on
    skipped: int = 0  # tells which appended part of a followed file it is in: see `CorpusFile`
    record: int = 0  # its number from 1, in a file whose records may have the same line


class Origin(NamedTuple):
    """Where a record was found."""

    file: str
    place: str  # the file and the line or row, as messages show them
    size: int
    location: Location = Location()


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


class SpanPlace(NamedTuple):
    """Where the records of one span lie."""

    root: str
    start: int
    lines_before: Callable[[int], int]  # given a `Location.start`; it may have to read the file up to there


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
    def depends_on_lines(self, root: str, file: str) -> bool: ...
    def choose(self, records: list["Record"], span: SpanPlace) -> list["Record"]: ...


@dataclass(frozen=True)
class ReadOptions:
    """The settings that decide which texts a file holds."""

    text_field: str = "text"
    split: str = "file"
    encoding: str | None = None
    parser: RecordParser | None = None  # None if only the text of each record is read
    setting: str = ""  # the one that names the corpus, which decides the split that an archive gives
    finds_code: bool = True  # whether an archive may be read as source code
    # These have no stable repr, so `PieceReader.stamp` adds what they change to a cache key.
    named: Collection[str] = field(default=(), repr=False)  # the source's entries, relative to its root
    selection: RecordSelector | None = field(default=None, repr=False)
    extractor: Extractor = field(default_factory=Extractor, repr=False, compare=False)
    places: Mapping[str, FilePlace] = field(default_factory=dict, repr=False, compare=False)  # by name

    @property
    def text_columns(self) -> dict[str, str]:
        """The fields that a record's text is made of, each with the setting that names it."""
        if fields := self._template_fields:
            needed = [name for name in fields if name != PATH_FIELD] or fields
            return dict.fromkeys(needed, "data.template")
        return {self.text_field: "data.text_field"}

    @cached_property
    def optional_columns(self) -> list[str]:
        """The fields that a record's text is made of, if it has them."""
        return [PATH_FIELD] if PATH_FIELD in self._template_fields else []

    @property
    def tested_columns(self) -> dict[str, str]:
        return dict.fromkeys(self.selection.where if self.selection else (), "data.where")

    def is_screened(self, name: str) -> bool:
        """Whether this is a source file that its content may leave out, as the user has not named it."""
        return self.finds_code and is_source_file(name) and not is_named(name, self.named)

    def with_path(self, record: Any, file: str) -> Any:
        """Gives a record the path of its file, if data.template asks for a path and the record has none."""
        if not self.optional_columns or not isinstance(record, dict | str):
            return record
        fields = record if isinstance(record, dict) else {"text": record}
        return fields if PATH_FIELD in fields else fields | {PATH_FIELD: _as_valid_text(file)}

    def templated(self, text: "Text") -> "Text":
        """Applies data.template to a text without fields. Of its parts, only the first and last change."""
        if not self._around_text or (text.begins and text.ends and not text.content.strip()):
            return text
        before, after = (
            fill_template(each, lambda _: _as_valid_text(text.file)) for each in self._around_text
        )
        location = text.location
        if added := before.count("\n") * text.begins:
            location = location._replace(shifts=((0, -added),))
        content = before * text.begins + text.content + after * text.ends
        return replace(text, content=content, location=location)

    @cached_property
    def _template_fields(self) -> list[str]:
        return template_fields(self.selection.template or "") if self.selection else []

    @cached_property
    def _around_text(self) -> tuple[str, str] | None:
        return around_text(self.selection.template or "") if self.selection else None


def _as_valid_text(name: str) -> str:
    """A file's name need not be valid UTF-8."""
    return name.encode(errors="replace").decode()


@dataclass(frozen=True, slots=True)
class Text:
    """A text, or a part of one if a plain file spans several pieces."""

    file: str
    content: str
    begins: bool = True
    ends: bool = True
    left_out: int = field(default=0, compare=False)  # characters of its document, such as those of menus
    location: Location = field(default=Location(), compare=False, repr=False)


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
    content: str = field(default="", compare=False, repr=False)  # of a readable text that is left out

    def __post_init__(self) -> None:
        object.__setattr__(self, "problem", phrases.one_line(self.problem))

    def quoted(self) -> str:
        """With its first words. They must be searched for keys, so only what is shown is quoted."""
        return f"{self.problem}: {phrases.beginning(self.content)}" if self.content else self.problem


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
