"""CSV and TSV, as spreadsheets and people really save them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Self

from lmstream.corpus.csv_headers import DELIMITERS, NO_DELIMITER, Header, find_header, is_title
from lmstream.corpus.plain_text import Stretch, lines_of
from lmstream.corpus.records import (
    LONGEST_RECORD,
    MALFORMED,
    BadRecordError,
    BadText,
    Origin,
    Record,
    Text,
    too_long,
)

NOT_A_ROW = "taken for a table's header or title"

_ROWS_ABOVE_THE_HEADER = 50
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

csv.field_size_limit(max(LONGEST_RECORD, csv.field_size_limit()))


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
    lines, parser = _Lines(stretch), stretch.reading.parser
    top = [
        (number, _recoded(line, stretch))
        for number, line in islice(lines.not_blank(), _ROWS_ABOVE_THE_HEADER)
    ]
    if not top:
        return
    above, header = find_header([line for _, line in top], stretch.reading, "\t" * tabs + DELIMITERS)
    counting = stretch.reading.version >= 2
    for index, (number, text) in enumerate(top[:above] if counting else ()):
        if header.doubtful if index == above - 1 else not is_title(text, header):
            yield _passed_over(stretch.place(number), text, top[above - 1][0])
    lines.give_back_after(top[above - 1][0] if above else 0)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        lines.taken.clear()
        try:
            row: list[str] | None = next(rows)
        except StopIteration:
            return
        except csv.Error:
            row = None
        bare = _bare_row(lines.taken, header) if parser else None
        if bare or row is None or _swallowed_rows(row, lines.taken, header):
            lines.give_back_after(lines.taken[0][0])
            row = bare
        number, line = lines.taken[0]
        try:
            if line is None:
                raise too_long()
            row = _as_written(line, header) if row is None else row
            # A table of one column spells an empty text as "", and predictions must stay in step with it.
            spelt_empty = parser and row == [""] and len(header.cells) == 1
            if not (spelt_empty or any(cell.strip() for cell in row)):
                continue
            # pandas writes the columns' numbers as a header, but further down they are data.
            if row == header.cells and (above or not counting or number == top[0][0]):
                if counting and above and (header.doubtful or len(row) == 1):
                    yield _passed_over(stretch.place(number), line, top[above - 1][0])
                continue
            cells = {field: stretch.codec.finish(cell) for field, cell in _cells(row, header).items()}
            if parser:
                yield from parser.examples(cells, Origin(stretch.file, stretch.place(number), len(line)))
            else:
                yield Text(stretch.file, cells[stretch.reading.text_field])
        except BadRecordError as error:
            yield error.at(stretch.place(number), len(line) if line else LONGEST_RECORD)


def _passed_over(place: str, line: str, header_line: int) -> BadText:
    advice = "if the table has no header, add one, or give each field as a column's number, from 0"
    return BadText(NOT_A_ROW, len(line), f"{place}: not read, as line {header_line} is the header; {advice}")


def _recoded(line: str, stretch: Stretch) -> str:
    try:
        return stretch.codec.finish(line)
    except BadRecordError:
        return line


def _bare_row(taken: list[tuple[int, str | None]], header: Header) -> list[str] | None:
    """GLUE's files quote nothing, so a full row between tabs is one, whatever its quotes seem to open."""
    split = [(line or "").split("\t") for _, line in taken if line != ""][:2]
    if header.delimiter != "\t" or header.quoted or not split:
        return None
    if any(len(cells) != len(header.cells) for cells in split):
        return None
    # Only a program that quotes its cells doubles the quotes within them.
    return [
        quoted[1].replace('""', '"') if '""' in cell and (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in split[0]
    ]


def _swallowed_rows(row: list[str], taken: list[tuple[int, str | None]], header: Header) -> bool:
    """Whether a cell of several lines is really rows between two stray quotes."""
    if len(taken) == 1:
        return False
    if not header.needed[-1] < len(row) <= len(header.cells) + 1:
        return True
    # It is well formed, so only strong evidence counts: each line is a full row that begins with a number.
    split = [(line or "").split("\t") for _, line in taken] if header.delimiter == "\t" else [[""]]
    return all(len(cells) == len(header.cells) and cells[0].isdigit() for cells in split)


def _as_written(line: str, header: Header) -> list[str]:
    """For a line whose quotes do not pair up. Many TSV files do not quote at all."""
    cells = line.split(header.delimiter)
    if header.delimiter not in ("\t", NO_DELIMITER) or len(cells) != len(header.cells):
        raise BadRecordError(MALFORMED, 'its quotes do not pair up; write a quote within a cell as ""')
    return cells


def _cells(row: list[str], header: Header) -> dict[str, str]:
    # A lone cell under several columns is a note or a total, not a text.
    extra = row[len(header.cells) :]
    if (
        any(extra)
        or (extra and header.needed[0] < len(header.cells) - 1)
        or len(row) <= header.needed[-1]
        or len(row) == 1 < len(header.cells)
    ):
        raise BadRecordError(
            MALFORMED, f"it has {len(row)} cells, and the first row {len(header.cells)}; quote its text"
        )
    return {field: row[column] for field, column in header.columns.items() if column < len(row)}
