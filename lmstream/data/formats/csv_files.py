"""Reads the rows of CSV and TSV files, allowing for titles, repeated headers and stray quotes."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from lmstream.base import phrases
from lmstream.data.formats.csv_headers import DELIMITERS, NO_DELIMITER, Header, find_header, is_title
from lmstream.data.formats.csv_quotes import count_hidden_rows
from lmstream.data.formats.plain_text import NumberedLine, Section
from lmstream.data.texts.records import MAX_RECORD_CHARS, BadRecordError, BadText, Reason, Record, too_long

SKIPPED_AS_HEADER = "taken for a table's header or title"

_MAX_HEADER_ROW = 50
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

csv.field_size_limit(max(MAX_RECORD_CHARS, csv.field_size_limit()))


class _Lines(Iterator[str]):
    """The line iterator for `csv.reader`. Lines that a stray quote consumed can be pushed back."""

    def __init__(self, section: Section) -> None:
        self.consumed: list[NumberedLine] = []
        self._unread = section.lines()
        self._pushed_back: deque[NumberedLine] = deque()

    def __next__(self) -> str:
        self.consumed.append(self._pushed_back.popleft() if self._pushed_back else next(self._unread))
        if (line := self.consumed[-1][1]) is None:
            raise csv.Error
        return line + "\n"

    def not_blank(self) -> Iterator[tuple[int, str]]:
        with suppress(csv.Error):
            for line in self:
                if line.strip():
                    yield self.consumed[-1][0], line
                elif len(self.consumed) == 1:
                    self.consumed.clear()

    def push_back_after(self, number: int) -> None:
        self._pushed_back.extendleft(reversed([each for each in self.consumed if each[0] > number]))
        self.consumed = [each for each in self.consumed if each[0] <= number]


def table_records(section: Section, tabs: bool) -> Iterator[Record]:
    lines, parser = _Lines(section), section.options.parser
    first_lines = islice(lines.not_blank(), _MAX_HEADER_ROW)
    top = [(number, _try_validate(line, section)) for number, line in first_lines]
    if not top:
        return
    above, header = find_header([line for _, line in top], section.options, "\t" * tabs + DELIMITERS)
    for index, (number, text) in enumerate(top[:above]):
        if header.doubtful if index == above - 1 else not is_title(text, header):
            yield _skipped_row(section.place(number), text, top[above - 1][0])
    lines.push_back_after(top[above - 1][0] if above else 0)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    doubtful_rows = first_doubt = 0
    is_standard = header.delimiter == "\t"  # a CSV writer may have written this TSV file, so far
    while True:
        lines.consumed.clear()
        try:
            row: list[str] | None = next(rows)
        except StopIteration:
            break
        except csv.Error:
            row = None
        number, line = lines.consumed[0]
        texts = [text or "" for _, text in lines.consumed]
        is_standard = is_standard and row is not None and not _has_bare_quote(row, texts)
        may_be_unquoted = parser if len(texts) == 1 else not is_standard
        unquoted = _unquoted_row(lines.consumed, header) if may_be_unquoted else None
        if unquoted or row is None:
            lines.push_back_after(number)
            row = unquoted
        elif len(texts) > 1 and (hidden := count_hidden_rows(row, texts, header)):
            doubtful_rows += hidden
            first_doubt = first_doubt or number
        try:
            if line is None:
                raise too_long()
            row = _split_literally(line, header) if row is None else row
            # A one-column table writes an empty text as "". Keep it, so predictions line up with the rows.
            is_empty_text = parser and row == [""] and len(header.cells) == 1
            if not (is_empty_text or any(cell.strip() for cell in row)):
                continue
            # Skip a repeated header. pandas writes column numbers as a header, but lower down they are data.
            if row == header.cells and (above or number == top[0][0]):
                if above and (header.doubtful or len(row) == 1):
                    yield _skipped_row(section.place(number), line, top[above - 1][0])
                continue
            cells = {field: section.codec.validate(cell) for field, cell in _fields_of(row, header).items()}
            yield from section.parse(cells, number, len(line))
        except BadRecordError as error:
            yield section.reject(error, number, line)
    if doubtful_rows:
        yield _perhaps_merged(section.place(first_doubt), doubtful_rows)


def _perhaps_merged(place: str, rows: int) -> BadText:
    cause = f"from here on, quoted cells hold {phrases.count(rows, 'line')} in the form of a row"
    advice = 'if they are rows, quote the cell that has the stray quote, and write that quote as ""'
    return BadText(Reason.MAYBE_MISREAD, 0, f"{place}: {cause}; {advice}")


def _skipped_row(place: str, line: str, header_line: int) -> BadText:
    advice = "if the table has no header, add one, or give each field as a column's number, from 0"
    return BadText(
        SKIPPED_AS_HEADER, len(line), f"{place}: not read, as line {header_line} is the header; {advice}"
    )


def _try_validate(line: str, section: Section) -> str:
    try:
        return section.codec.validate(line)
    except BadRecordError:
        return line


def _has_bare_quote(row: list[str], lines: list[str]) -> bool:
    """Whether a cell holds a quote and is not quoted. No CSV writer writes that."""
    return any('"' in cell and cell.replace('"', '""') not in "\n".join(lines) for cell in row)


def _unquoted_row(consumed: list[NumberedLine], header: Header) -> list[str] | None:
    """Splits a full TSV row at its tabs, whatever quotes it seems to open. GLUE's files quote nothing."""
    split = [(line or "").split("\t") for _, line in consumed if line != ""][:2]
    if header.delimiter != "\t" or header.quoted or not split:
        return None
    if any(len(cells) != len(header.cells) for cells in split):
        return None
    # Only a program that quotes its cells doubles the quotes within them.
    return [
        quoted[1].replace('""', '"') if '""' in cell and (quoted := _QUOTED.fullmatch(cell)) else cell
        for cell in split[0]
    ]


def _split_literally(line: str, header: Header) -> list[str]:
    """Splits a line whose quotes do not pair up, keeping them as text. Many TSV files use no quoting."""
    cells = line.split(header.delimiter)
    if header.delimiter not in ("\t", NO_DELIMITER) or len(cells) != len(header.cells):
        raise BadRecordError(Reason.MALFORMED, 'its quotes do not pair up; write a quote within a cell as ""')
    return cells


def _fields_of(row: list[str], header: Header) -> dict[str, str]:
    extra = row[len(header.cells) :]
    too_many = any(extra) or (extra and header.needed[0] < len(header.cells) - 1)
    is_note = len(row) == 1 < len(header.cells)  # a lone cell under several columns is a note or a total
    if too_many or is_note or len(row) <= header.needed[-1]:
        cells = phrases.count(len(row), "cell")
        advice = f"it has {cells}, and the first row {len(header.cells)}; quote its text"
        raise BadRecordError(Reason.MALFORMED, advice)
    return {field: row[column] for field, column in header.columns.items() if column < len(row)}
