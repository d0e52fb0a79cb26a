"""Reads JSON Lines files, and JSON arrays one element at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lmstream.data.formats.plain_text import Section
from lmstream.data.texts import records
from lmstream.data.texts.records import MAX_RECORD_CHARS, BadFileError, BadRecordError, Reason, Record

_MAX_NESTING = 200
_CONTAINERS = (dict, list)
_DECODER = json.JSONDecoder(strict=False)
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
# The start of a SQuAD file: an object that wraps the array of records in its "data" field.
_ENVELOPE = re.compile(r'\s*\{\s*("\w+"\s*:\s*("[^"\\]*"|[\w.]+)\s*,\s*)*"data"\s*:\s*(?=\[)')
_STRUCTURE = re.compile(r'["\[\]{}]')
_WITHIN_A_STRING = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_LONGEST_TOKEN = 16  # such as `-Infinity`, or a pair of escapes
_TOO_DEEP = f"it nests deeper than {_MAX_NESTING} levels"


def is_json_lines(head: str) -> bool:
    """Whether text begins like JSON Lines. A `.json` file may hold lines, and a `.jsonl` file an array."""
    first, _, rest = (part.strip() for part in head.lstrip().partition("\n"))
    if first.endswith("]") and rest.startswith("{"):
        return True  # only its first line is an array
    return first != "{" and not re.match(r'\[\s*($|[{"\]])', first)


def line_records(section: Section) -> Iterator[Record]:
    for number, line in section.lines():
        try:
            if line is None:
                raise records.too_long()
            if line := line.strip().lstrip("\ufeff"):  # `cat` leaves each file's byte-order mark
                yield from _records_of(section, _parse(line := section.codec.validate(line)), line, number)
        except BadRecordError as error:
            yield section.reject(error, number, line)


def json_records(section: Section, head: str) -> Iterator[Record]:
    parser = section.options.parser
    if parser and "data" in parser.fields and (envelope := _ENVELOPE.match(head)):
        return _value_records(section, envelope[0])
    return line_records(section) if is_json_lines(head) else _value_records(section)


def _value_records(section: Section, envelope: str = "") -> Iterator[Record]:
    """Yields the records of a JSON array, or of objects that follow one another over many lines.

    If the array lies inside one huge object, `envelope` is the text that comes before the array.
    """
    chunks, buffer, pos, line = chain(section.chunks, [None]), "", len(envelope), 1 + envelope.count("\n")
    while len(buffer) < pos:
        buffer += next(chunks) or ""
    ended = in_array = False
    number = 0  # of the last record; they may all be in one line
    while True:
        after = _SEPARATORS.match(buffer, pos).end()  # type: ignore[union-attr]
        line, pos = line + buffer.count("\n", pos, after), after
        if buffer[pos : pos + 1] == ("]" if in_array else "["):
            in_array, pos = not in_array, pos + 1
            if envelope and not in_array:
                return _close_envelope(buffer[pos:], chunks, line)
            continue
        try:
            value, after = _DECODER.raw_decode(buffer, pos)
        except RecursionError:
            raise BadFileError(Reason.OVER_LIMIT, f"at line {line} {_TOO_DEEP}") from None
        except ValueError as error:
            value, after = None, -1
            if len(buffer) - pos > MAX_RECORD_CHARS and _is_unfinished(error):
                buffer, lines = _skip_value(buffer[pos:], chunks, line)
                yield records.too_long().at(section.place(line), MAX_RECORD_CHARS)
                line, pos = line + lines, 0
                number += 1
                continue
        if after < 0 or (after == len(buffer) and not ended):
            if ended and pos == len(buffer) and not in_array:
                return
            if ended:
                raise _cut_short(line)
            if len(buffer) - pos > MAX_RECORD_CHARS:
                cause = f"a record has over {MAX_RECORD_CHARS:,} characters, or it is not JSON"
                raise BadFileError(Reason.MALFORMED, f"from line {line} on, {cause}")
            # Double the buffer, so that a long record is not parsed again for every chunk.
            buffer, pos, wanted = buffer[pos:], 0, 2 * (len(buffer) - pos)
            while len(buffer) <= wanted and not ended:
                ended = (chunk := next(chunks, None)) is None
                buffer += chunk or ""
            continue
        source = buffer[pos:after]
        number += 1
        try:
            if len(source) > MAX_RECORD_CHARS:
                raise records.too_long()
            valid = section.codec.validate(source)
            record = value if valid is source else _parse(valid)
            yield from _records_of(section, record, source, line, number)
        except BadRecordError as error:
            yield section.reject(error, line, source)
        line, pos = line + source.count("\n"), after


def _cut_short(line: int) -> BadFileError:
    return BadFileError(Reason.MALFORMED, f"from line {line} on, it is cut short, or not JSON")


def _is_unfinished(error: ValueError) -> bool:
    """Whether parsing failed only because the text ended too early."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or error.pos >= len(error.doc) - _LONGEST_TOKEN
    )


def _skip_value(buffer: str, chunks: Iterator[str | None], line: int) -> tuple[str, int]:
    """Skips the value at the start of `buffer`. Returns the text after it and how many lines it had."""
    depth = lines = pos = 0
    in_string = False
    while True:
        if in_string:
            pos = _WITHIN_A_STRING.match(buffer, pos).end()  # type: ignore[union-attr]
            mark = buffer[pos : pos + 1].strip("\\")  # an escape may straddle two chunks
        else:
            match = _STRUCTURE.search(buffer, pos)
            pos, mark = (match.start(), match[0]) if match else (len(buffer), "")
        if mark:
            in_string ^= mark == '"'
            depth, pos = depth + (mark in "[{") - (mark in "]}"), pos + 1
            if not (depth or in_string):
                return buffer[pos:], lines + buffer.count("\n", 0, pos)
        elif (chunk := next(chunks, None)) is None:
            raise _cut_short(line)
        else:
            buffer, lines, pos = buffer[pos:] + chunk, lines + buffer.count("\n", 0, pos), 0


def _close_envelope(rest: str, chunks: Iterable[str | None], line: int) -> None:
    for chunk in chunks:
        rest += (chunk or "") if len(rest) <= MAX_RECORD_CHARS else ""
    try:
        _DECODER.decode('{"data": []' + rest)
    except (ValueError, RecursionError):
        raise _cut_short(line) from None


def _parse(source: str) -> Any:
    try:
        return _DECODER.decode(source.removesuffix(","))
    except RecursionError:
        raise BadRecordError(Reason.OVER_LIMIT, _TOO_DEEP) from None
    except ValueError:
        raise BadRecordError(Reason.MALFORMED, "not JSON; write one whole object a line") from None


def _records_of(section: Section, record: Any, source: str, line: int, number: int = 0) -> Iterable[Record]:
    # Python's recursion limit differs between versions, and the rejected records must not.
    if len(source) > 2 * _MAX_NESTING and _is_too_deep(record):
        raise BadRecordError(Reason.OVER_LIMIT, _TOO_DEEP)
    return section.parse(record, line, len(source), number)


def _is_too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(_MAX_NESTING + 1):
        containers = [each for each in level if isinstance(each, _CONTAINERS)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True
