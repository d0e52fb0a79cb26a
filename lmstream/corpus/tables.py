"""CSV and TSV, as spreadsheets and people really save them."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Self

from lmstream.corpus.jsons import no_such_field
from lmstream.corpus.plain import Stretch, lines_of
from lmstream.corpus.texts import (
    LONGEST_RECORD,
    MALFORMED,
    NO_TEXT,
    BadFileError,
    BadRecordError,
    Record,
    Text,
    too_long,
)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_ROWS_ABOVE_THE_HEADER = 50

csv.field_size_limit(max(LONGEST_RECORD, csv.field_size_limit()))


@dataclass(frozen=True)
class _Header:
    cells: list[str]
    column: int
    delimiter: str
    padded: bool  # a space follows each delimiter


class _Lines:
    """Feeds the CSV reader, and can give back the lines that a stray quote swallowed."""

    def __init__(self, stretch: Stretch) -> None:
        self.taken: list[tuple[int, str | None]] = []
        self._fresh = enumerate(lines_of(stretch.chunks), 1)
        self._returned: deque[tuple[int, str | None]] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._fresh))
        if (line := self.taken[-1][1]) is None:
            raise csv.Error
        return line + "\n"

    def not_blank(self) -> Iterator[tuple[int, str]]:
        with suppress(csv.Error):
            for line in self:
                if line.strip():
                    yield self.taken[-1][0], line
                elif len(self.taken) == 1:
                    self.taken.clear()

    def give_back_after(self, number: int) -> None:
        self._returned.extendleft(reversed([each for each in self.taken if each[0] > number]))
        self.taken = [each for each in self.taken if each[0] <= number]


def table_records(stretch: Stretch, tabs: bool) -> Iterator[Record]:
    lines = _Lines(stretch)
    header = _find_header(lines, stretch, "\t" + _DELIMITERS if tabs else _DELIMITERS)
    if header is None:
        return
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        lines.taken.clear()
        try:
            row: list[str] | None = next(rows)
        except StopIteration:
            return
        except csv.Error:
            row = None
        if row is None or _swallowed_rows(row, lines.taken, header):
            lines.give_back_after(lines.taken[0][0])
            row = None
        number, line = lines.taken[0]
        try:
            if line is None:
                raise too_long()
            row = _as_written(line, header) if row is None else row
            if any(cell.strip() for cell in row) and row != header.cells:
                yield Text(stretch.file, stretch.codec.finish(_cell(row, header)))
        except BadRecordError as error:
            yield error.at(stretch.place(number), len(line) if line else LONGEST_RECORD)


def _find_header(lines: _Lines, stretch: Stretch, delimiters: str) -> _Header | None:
    field = stretch.reading.text_field
    top = [
        (number, _recoded(line, stretch))
        for number, line in islice(lines.not_blank(), _ROWS_ABOVE_THE_HEADER)
    ]
    found = [
        (index, header)
        for index, (_, line) in enumerate(top)
        for delimiter in delimiters
        if (header := _as_header(line, top[index - 1][1] if index else "", delimiter, field))
    ]
    if not found:
        rows = [_split(line, delimiter)[0] for _, line in top for delimiter in delimiters]
        if rows:
            raise BadFileError(NO_TEXT, no_such_field(field, max(rows, key=_width)))
        return None
    # A title may be the very word, just above a fuller header.
    near = (
        [each for each in found if each[0] <= found[0][0] + 2]
        if _width(found[0][1].cells) == 1
        else found[:1]
    )
    index, header = max(near, key=lambda each: _width(each[1].cells))
    lines.give_back_after(top[index][0])
    return header


def _as_header(line: str, above: str, delimiter: str, field: str) -> _Header | None:
    cells, padded = _split(line, delimiter)
    names = [cell.strip().casefold() for cell in cells]
    if field.casefold() not in names:
        return None
    # A row of data may hold the word too. It lies under a row as full as itself.
    under_its_like = _width(_split(above, delimiter)[0]) >= _width(cells) > 1
    if under_its_like and (_width(cells) > 2 or any(name.isdigit() for name in names)):
        return None
    column = cells.index(field) if field in cells else names.index(field.casefold())
    return _Header(cells, column, delimiter if len(cells) > 1 else _NO_DELIMITER, padded)


def _split(line: str, delimiter: str) -> tuple[list[str], bool]:
    padded = line.count(delimiter + " ") == line.count(delimiter) > 0
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), []), padded
    except csv.Error:
        return [line], False


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _recoded(line: str, stretch: Stretch) -> str:
    try:
        return stretch.codec.finish(line)
    except BadRecordError:
        return line


def _swallowed_rows(row: list[str], taken: list[tuple[int, str | None]], header: _Header) -> bool:
    """Whether a cell of several lines is really rows between two stray quotes."""
    if len(taken) == 1:
        return False
    if not header.column < len(row) <= len(header.cells) + 1:
        return True
    # It is well formed, so only strong evidence counts: each line is a full row that begins with a number.
    split = [(line or "").split("\t") for _, line in taken] if header.delimiter == "\t" else [[""]]
    return all(len(cells) == len(header.cells) and cells[0].isdigit() for cells in split)


def _as_written(line: str, header: _Header) -> list[str]:
    """For a line whose quotes do not pair up. Many TSV files do not quote at all."""
    cells = line.split(header.delimiter)
    if header.delimiter not in ("\t", _NO_DELIMITER) or len(cells) != len(header.cells):
        raise BadRecordError(MALFORMED, 'its quotes do not pair up; write a quote within a cell as ""')
    return cells


def _cell(row: list[str], header: _Header) -> str:
    # A lone cell under several columns is a note or a total, not a text.
    extra = row[len(header.cells) :]
    if (
        any(extra)
        or (extra and header.column < len(header.cells) - 1)
        or len(row) <= header.column
        or len(row) == 1 < len(header.cells)
    ):
        raise BadRecordError(
            MALFORMED, f"it has {len(row)} cells, and the header {len(header.cells)}; quote its text"
        )
    return row[header.column]
