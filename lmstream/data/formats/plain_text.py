"""Reads plain text as one text, as paragraphs or as lines, and splits decoded text into lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lmstream.data.formats.decoding import Codec
from lmstream.data.texts.fields import located, parse_record
from lmstream.data.texts.records import (
    MAX_RECORD_CHARS,
    WORD_GAP,
    BadFileError,
    BadRecordError,
    BadText,
    Location,
    Origin,
    ReadOptions,
    Reason,
    Record,
    Text,
    too_long,
)

LOOKAHEAD = 1 << 16  # how far ahead to look for a place to cut
_LINE_START = re.compile(r"(?<=\n)\S")
_WHOLE_CHARACTER = re.compile("(?<!\r)[^\n\ud800-\udfff]")

NumberedLine = tuple[int, str | None]  # None stands for a line or paragraph that is over the limit


@dataclass(frozen=True)
class Section:
    """The decoded text of a file, or of a part of it that starts where a record may begin."""

    file: str
    chunks: Iterable[str]
    codec: Codec
    options: ReadOptions
    place: Callable[[int], str]  # describes the section's Nth line for messages
    begins: bool = True
    ends: bool = True
    start: int = 0  # the byte of the file at which it begins

    def lines(self) -> Iterator[NumberedLine]:
        return enumerate(_split_lines(self.chunks), 1)

    def parse(self, record: Any, line: int, size: int, number: int = 0) -> Iterable[Record]:
        place = self.place(line) if self.options.parser else ""  # finding it may read the file
        origin = Origin(self.file, place, size, Location(line, self.start, record=number))
        return parse_record(self.options.with_path(record, self.file), self.options, origin)

    def text(self, content: str, line: int, begins: bool = True, ends: bool = True) -> Text:
        """A plain text that begins in the section's Nth line."""
        location = Location(line, self.start, None, True)
        return self.options.templated(Text(self.file, content, begins, ends, location=location))

    def reject(self, error: BadRecordError, line: int, content: str | None) -> BadText:
        return error.at(self.place(line), len(content) if content else MAX_RECORD_CHARS)


def cut_between_words(ahead: str, at_end: bool) -> int:
    """Returns the first index where a cut keeps the token ids, or else the one that changes them least."""
    if gap := WORD_GAP.search(ahead):
        return gap.start()
    if at_end:
        return len(ahead)
    fallback = _LINE_START.search(ahead) or _WHOLE_CHARACTER.search(ahead)
    return fallback.start() if fallback else 0


def _split_lines(chunks: Iterable[str]) -> Iterator[str | None]:
    """Yields lines without their endings, and None for a line over the limit, which is never held whole."""
    parts: list[str] = []
    length = 0
    for chunk in chunks:
        first, *others = chunk.split("\n")
        length += len(first)
        parts = [*parts, first] if length <= MAX_RECORD_CHARS else []
        if others:
            yield "".join(parts) if length <= MAX_RECORD_CHARS else None
            parts, length = [others[-1]], len(others[-1])
            yield from others[:-1]
    if length:
        yield "".join(parts) if length <= MAX_RECORD_CHARS else None


def plain_records(section: Section) -> Iterator[Record]:
    """Splits the text by data.split. For a supervised task, each line is a record with only a text."""
    parser = section.options.parser
    split = "line" if parser else section.options.split
    if split == "file":
        yield from _one_text(section)
        return
    for number, content in _paragraphs(section.lines()) if split == "paragraph" else section.lines():
        if parser and len(parser.columns) > 1:
            needed = ", ".join(parser.columns)
            raise BadFileError(Reason.NO_TEXT, f"plain text has no fields, and {needed} are needed")
        try:
            if content is None:
                raise too_long()
            if not content.strip():
                continue
            text = section.codec.validate(content)
            if parser:
                origin = Origin(section.file, section.place(number), len(content))
                examples = parser.examples(dict.fromkeys(parser.columns, text), origin)
                yield from located(examples, Location(number, section.start))
            else:
                yield section.text(text.removeprefix("\ufeff"), number)
        except BadRecordError as error:
            yield section.reject(error, number, content)


def _paragraphs(lines: Iterable[NumberedLine]) -> Iterator[NumberedLine]:
    buffer: list[str] = []
    first = length = 0
    for number, line in lines:
        if line is None or line.strip(" \t\r"):
            first = first or number
            length += MAX_RECORD_CHARS + 2 if line is None else len(line) + 1
            if line is not None and length <= MAX_RECORD_CHARS + 1:
                buffer.append(line)
        elif first:
            yield first, "\n".join(buffer) if length <= MAX_RECORD_CHARS + 1 else None
            buffer, first, length = [], 0, 0
    if first:
        yield first, "\n".join(buffer) if length <= MAX_RECORD_CHARS + 1 else None


def _one_text(section: Section) -> Iterator[Record]:
    """Yields the section as one text, in parts that are cut between words, so that memory stays bounded."""
    buffer, begins, lines = "", section.begins, 0
    for chunk in section.chunks:
        buffer += chunk
        while len(buffer) > 4 * LOOKAHEAD:
            start = len(buffer) - 2 * LOOKAHEAD
            cut = start + cut_between_words(buffer[start : start + LOOKAHEAD], at_end=False)
            yield _part(section, buffer[:cut], begins, False, lines)
            buffer, begins, lines = buffer[cut:], False, lines + buffer.count("\n", 0, cut)
    if buffer or begins:
        yield _part(section, buffer, begins, section.ends, lines)


def _part(section: Section, content: str, begins: bool, ends: bool, lines_before: int) -> Record:
    try:
        return section.text(section.codec.validate(content), lines_before + 1, begins, ends)
    except BadRecordError as error:
        first = re.search("[\ud800-\udfff]", content)
        line = lines_before + content.count("\n", 0, first.start() if first else 0) + 1
        return error.at(section.place(line), len(content))
