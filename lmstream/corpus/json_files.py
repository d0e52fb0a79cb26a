"""JSON Lines, and JSON arrays read an element at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lmstream.corpus.fields import text_of
from lmstream.corpus.plain_text import Stretch, lines_of
from lmstream.corpus.records import (
    DEEPEST_NESTING,
    DOUBTFUL,
    LONGEST_RECORD,
    MALFORMED,
    OVER_LIMIT,
    BadFileError,
    BadRecordError,
    BadText,
    Origin,
    Record,
    Text,
    too_long,
)

_DECODER = json.JSONDecoder(strict=False)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
# How SQuAD's files begin.
_ENVELOPE = re.compile(r'\s*\{\s*("\w+"\s*:\s*("[^"\\]*"|[\w.]+)\s*,\s*)*"data"\s*:\s*(?=\[)')
_STRUCTURE = re.compile(r'["\[\]{}]')
_WITHIN_A_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_LONGEST_TOKEN = 16  # such as `-Infinity`, or a pair of escapes
_TOO_DEEP = f"it nests deeper than {DEEPEST_NESTING} levels"


def is_json_lines(head: str) -> bool:
    """Names mislead both ways: `.json` files often hold lines, and `.jsonl` files an array."""
    first, _, rest = (part.strip() for part in head.lstrip().partition("\n"))
    if first.endswith("]") and rest.startswith("{"):
        return True  # only its first line is an array
    return first != "{" and not re.match(r'\[\s*($|[{"\]])', first)


def line_records(stretch: Stretch) -> Iterator[Record]:
    for number, line in enumerate(lines_of(stretch.chunks), 1):
        try:
            if line is None:
                raise too_long()
            if line := line.strip().lstrip("\ufeff"):  # files joined with `cat` keep their marks
                yield from _texts(stretch, _parse(line := stretch.codec.finish(line)), line, number)
        except BadRecordError as error:
            yield error.at(stretch.place(number), len(line) if line else LONGEST_RECORD)


def json_records(stretch: Stretch, head: str) -> Iterator[Record]:
    parser = stretch.reading.parser
    if parser and "data" in parser.fields and (envelope := _ENVELOPE.match(head)):
        return _values(stretch, envelope[0])
    return line_records(stretch) if is_json_lines(head) else _values(stretch)


def _values(stretch: Stretch, envelope: str = "") -> Iterator[Record]:
    """The elements of an array, or objects that follow one another over many lines.

    `envelope` is how the stretch begins, where the array lies within one huge object.
    """
    chunks, held, place, line = chain(stretch.chunks, [None]), "", len(envelope), 1 + envelope.count("\n")
    while len(held) < place:
        held += next(chunks) or ""
    ended = in_array = False
    while True:
        after = _BETWEEN.match(held, place).end()  # type: ignore[union-attr]
        line, place = line + held.count("\n", place, after), after
        if held[place : place + 1] == ("]" if in_array else "["):
            in_array, place = not in_array, place + 1
            if envelope and not in_array:
                return _close_envelope(held[place:], chunks, line)
            continue
        try:
            value, after = _DECODER.raw_decode(held, place)
        except RecursionError:
            raise BadFileError(OVER_LIMIT, f"at line {line} {_TOO_DEEP}") from None
        except ValueError as error:
            value, after = None, -1
            if len(held) - place > LONGEST_RECORD and stretch.reading.version >= 2 and _is_unfinished(error):
                held, lines = _pass_over(held[place:], chunks, line)
                yield too_long().at(stretch.place(line), LONGEST_RECORD)
                line, place = line + lines, 0
                continue
        if after < 0 or (after == len(held) and not ended):
            if ended and place == len(held) and not in_array:
                return
            if ended or len(held) - place > LONGEST_RECORD:
                cause = (
                    "it is cut short, or"
                    if ended
                    else f"a record has over {LONGEST_RECORD:,} characters, or it is"
                )
                raise BadFileError(MALFORMED, f"from line {line} on, {cause} not JSON")
            # Doubling keeps a long record from being parsed over and over.
            held, place, wanted = held[place:], 0, 2 * (len(held) - place)
            while len(held) <= wanted and not ended:
                ended = (chunk := next(chunks, None)) is None
                held += chunk or ""
            continue
        source = held[place:after]
        try:
            if len(source) > LONGEST_RECORD:
                if stretch.reading.version >= 2:
                    raise too_long()
                note = "a record over the limit is read under data.version=1; a new run rejects it"
                yield BadText(DOUBTFUL, 0, f"{stretch.place(line)}: {note}")
            finished = stretch.codec.finish(source)
            yield from _texts(stretch, value if finished is source else _parse(finished), source, line)
        except BadRecordError as error:
            yield error.at(stretch.place(line), len(source))
        line, place = line + source.count("\n"), after


def _is_unfinished(error: ValueError) -> bool:
    """Whether the JSON is sound as far as it goes."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _LONGEST_TOKEN
    )


def _pass_over(held: str, chunks: Iterator[str | None], line: int) -> tuple[str, int]:
    """Skips the value that `held` begins with, a chunk at a time. Returns what follows, and its lines."""
    depth = lines = place = 0
    in_string = False
    while True:
        if in_string:
            place = _WITHIN_A_STRING.match(held, place).end()  # type: ignore[union-attr]
            mark = held[place : place + 1].strip("\\")  # an escape may straddle two chunks
        else:
            match = _STRUCTURE.search(held, place)
            place, mark = (match.start(), match[0]) if match else (len(held), "")
        if mark:
            in_string ^= mark == '"'
            depth, place = depth + (mark in "[{") - (mark in "]}"), place + 1
            if not (depth or in_string):
                return held[place:], lines + held.count("\n", 0, place)
        elif (chunk := next(chunks, None)) is None:
            raise BadFileError(MALFORMED, f"from line {line} on, it is cut short, or not JSON")
        else:
            held, lines, place = held[place:] + chunk, lines + held.count("\n", 0, place), 0


def _close_envelope(rest: str, chunks: Iterable[str | None], line: int) -> None:
    for chunk in chunks:
        rest += (chunk or "") if len(rest) <= LONGEST_RECORD else ""
    try:
        _DECODER.decode('{"data": []' + rest)
    except (ValueError, RecursionError):
        raise BadFileError(MALFORMED, f"from line {line} on, it is cut short, or not JSON") from None


def _parse(source: str) -> Any:
    try:
        return _DECODER.decode(source.removesuffix(","))
    except RecursionError:
        raise BadRecordError(OVER_LIMIT, _TOO_DEEP) from None
    except ValueError:
        raise BadRecordError(MALFORMED, "not JSON; write one whole object a line") from None


def _texts(stretch: Stretch, record: Any, source: str, line: int) -> Iterable[Record]:
    # Python's own limit differs between versions, and skipping must not.
    if len(source) > 2 * DEEPEST_NESTING and _is_too_deep(record):
        raise BadRecordError(OVER_LIMIT, _TOO_DEEP)
    if parser := stretch.reading.parser:
        return parser.examples(record, Origin(stretch.file, stretch.place(line), len(source)))
    return [Text(stretch.file, text_of(record, stretch.reading.text_field))]


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        ]
        if not containers:
            return False
        level = list(chain.from_iterable(containers))
    return True
