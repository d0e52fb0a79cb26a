"""Plain text, as one text or as its paragraphs or lines."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lmstream.corpus.decoding import Codec
from lmstream.corpus.records import (
    LONGEST_RECORD,
    NO_TEXT,
    WORD_GAP,
    BadFileError,
    BadRecordError,
    Origin,
    ReadOptions,
    Record,
    RecordParser,
    Text,
    too_long,
)

REACH = 1 << 16  # how far a place to cut is sought
_LINE_START = re.compile(r"(?<=\n)\S")
_WHOLE_CHARACTER = re.compile("(?<!\r)[^\n\ud800-\udfff]")


@dataclass(frozen=True)
class Stretch:
    """Some of a file's characters, from a place where a record may begin."""

    file: str
    chunks: Iterable[str]
    codec: Codec
    reading: ReadOptions
    place: Callable[[int], str]  # of its Nth line, for messages
    begins: bool = True
    ends: bool = True


def cut_between_words(ahead: str, at_end: bool) -> int:
    """The first place where a text can be cut at no cost to its ids, or else at the least."""
    if gap := WORD_GAP.search(ahead):
        return gap.start()
    if at_end:
        return len(ahead)
    fallback = _LINE_START.search(ahead) or _WHOLE_CHARACTER.search(ahead)
    return fallback.start() if fallback else 0


def lines_of(chunks: Iterable[str]) -> Iterator[str | None]:
    """Without their ends. None stands for a line over the limit, which is never held whole."""
    parts: list[str] = []
    length = 0
    for chunk in chunks:
        first, *others = chunk.split("\n")
        length += len(first)
        parts = [*parts, first] if length <= LONGEST_RECORD else []
        if others:
            yield "".join(parts) if length <= LONGEST_RECORD else None
            parts, length = [others[-1]], len(others[-1])
            yield from others[:-1]
    if length:
        yield "".join(parts) if length <= LONGEST_RECORD else None


def plain_records(stretch: Stretch) -> Iterator[Record]:
    if stretch.reading.split == "file":
        yield from _whole(stretch)
        return
    numbered = enumerate(lines_of(stretch.chunks), 1)
    for number, content in _paragraphs(numbered) if stretch.reading.split == "paragraph" else numbered:
        try:
            if content is None:
                raise too_long()
            if content.strip():
                yield Text(stretch.file, stretch.codec.finish(content).removeprefix("\ufeff"))
        except BadRecordError as error:
            yield error.at(stretch.place(number), len(content) if content else LONGEST_RECORD)


def line_examples(stretch: Stretch, parser: RecordParser) -> Iterator[Record]:
    """Each line is a record that has a text and nothing else."""
    for number, line in enumerate(lines_of(stretch.chunks), 1):
        origin = Origin(stretch.file, stretch.place(number), LONGEST_RECORD if line is None else len(line))
        if len(parser.columns) > 1:
            raise BadFileError(
                NO_TEXT, f"plain text has no fields, and {', '.join(parser.columns)} are needed"
            )
        try:
            if line is None:
                raise too_long()
            if line.strip():
                yield from parser.examples(dict.fromkeys(parser.columns, stretch.codec.finish(line)), origin)
        except BadRecordError as error:
            yield error.at(origin.place, origin.size)


def _paragraphs(lines: Iterable[tuple[int, str | None]]) -> Iterator[tuple[int, str | None]]:
    held: list[str] = []
    first = length = 0
    for number, line in lines:
        if line is None or line.strip(" \t\r"):
            first = first or number
            length += LONGEST_RECORD + 2 if line is None else len(line) + 1
            if line is not None and length <= LONGEST_RECORD + 1:
                held.append(line)
        elif first:
            yield first, "\n".join(held) if length <= LONGEST_RECORD + 1 else None
            held, first, length = [], 0, 0
    if first:
        yield first, "\n".join(held) if length <= LONGEST_RECORD + 1 else None


def _whole(stretch: Stretch) -> Iterator[Record]:
    """In parts, each given as soon as a chunk shows where it can end."""
    held, begins, lines = "", stretch.begins, 0
    for chunk in stretch.chunks:
        held += chunk
        while len(held) > 4 * REACH:
            start = len(held) - 2 * REACH
            cut = start + cut_between_words(held[start : start + REACH], at_end=False)
            yield _part(stretch, held[:cut], begins, False, lines)
            held, begins, lines = held[cut:], False, lines + held.count("\n", 0, cut)
    if held or begins:
        yield _part(stretch, held, begins, stretch.ends, lines)


def _part(stretch: Stretch, content: str, begins: bool, ends: bool, lines_before: int) -> Record:
    try:
        return Text(stretch.file, stretch.codec.finish(content), begins, ends)
    except BadRecordError as error:
        first = re.search("[\ud800-\udfff]", content)
        line = lines_before + content.count("\n", 0, first.start() if first else 0) + 1
        return error.at(stretch.place(line), len(content))
