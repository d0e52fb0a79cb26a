"""Finds a table's header and delimiter, and the column that holds each field, by name or by number."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.fields import as_number, no_such_field
from lmstream.data.texts.labelled import MISSING, USUAL_FIELDS
from lmstream.data.texts.records import BadFileError, ReadOptions, Reason

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
# A row that has one of these as a whole cell is a header.
_USUAL_COLUMNS = frozenset(
    {"label", "gold_label", "sentence", "sentence1", "premise", "question1", "sentiment"}
)
_NO_HEADER_ADVICE = "in a table with no header, give each field as a column's number, from 0"
_NAME = re.compile(r"(?![\d.]+$)[\w#.-]+( [\w#()]+)?")


@dataclass(frozen=True)
class Header:
    """A table's header, or a row that may be one, with the way in which the table is written."""

    cells: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter
    quoted: bool  # the file puts quotes even around cells that need none
    columns: Mapping[str, int] = field(default_factory=dict)  # each field's column
    needed: Sequence[int] = ()  # the columns that every row must have, in ascending order
    doubtful: bool = False  # it may be a row of data that happens to hold a field's name

    @classmethod
    def of(cls, line: str, delimiter: str) -> "Header":
        padded = line.count(delimiter + " ") == line.count(delimiter) > 0
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded), [])
        except csv.Error:
            cells, padded = [line], False
        words = [cell.strip() for cell in line.split(delimiter) if as_number(cell) is None]
        quoted = len(words) > 1 and all(word[:1] == word[-1:] == '"' for word in words)
        return cls(cells, delimiter if len(cells) > 1 else NO_DELIMITER, padded, quoted)

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def find(self, name: str) -> int | None:
        names = [cell.strip().casefold() for cell in self.cells]
        if name in self.cells:
            return self.cells.index(name)
        return names.index(name.casefold()) if name.casefold() in names else None


def find_header(top: Sequence[str], options: ReadOptions, delimiters: str) -> tuple[int, Header]:
    """Returns how many of the table's `top` lines come before its first row of data, and the header."""
    parser = options.parser
    settings = parser.columns if parser else options.text_columns
    if isinstance(parser, ConversationParser):
        settings = _find_chat_form(top, parser.forms, delimiters) or settings
    numbered = all(name.isdecimal() for name in settings)
    if numbered and (parser or not _is_column_name(top, options.text_field, delimiters)):
        above, header, needed = _find_by_number(top, settings, delimiters)
    else:
        name, setting = next(iter(settings.items()))
        above, header = _find_by_name(top, name, setting, delimiters)
        needed = {each: _column(header, each, settings[each]) for each in settings}
        if len(settings) == 1:  # a row with two of the names is surely the header
            header = _check_header(top, above - 1, header, name, setting)
    optional = [name for name in parser.fields if not name.isdecimal()] if parser and above else []
    optional += options.optional_columns if above else []
    columns = {name: column for name in optional if (column := header.find(name)) is not None} | needed
    columns |= {name: _column(header, name, setting) for name, setting in options.tested_columns.items()}
    return above, replace(header, columns=columns, needed=sorted(needed.values()))


def is_title(line: str, header: Header) -> bool:
    """Whether a line above the header is a title or a `sep=` line. Any other may be a row of data."""
    return line.startswith("sep=") or Header.of(line, header.delimiter).width <= (header.width > 1)


def _find_chat_form(
    top: Sequence[str], forms: Sequence[dict[str, str]], delimiters: str
) -> dict[str, str] | None:
    """Returns the chat form whose columns all appear in a top row, or else one whose first column does."""
    for wanted in (forms, [dict([next(iter(form.items()))]) for form in forms]):
        for line in top:
            folded = line.casefold()
            for form, names in zip(forms, wanted, strict=True):
                named = all(name.casefold() in folded for name in names)
                rows = (Header.of(line, delimiter) for delimiter in delimiters if named)
                if any(None not in map(row.find, names) for row in rows):
                    return form
    return None


def _is_column_name(top: Sequence[str], number: str, delimiters: str) -> bool:
    """Whether a number is a column's name, like pandas' 0 or the year 2019: such a column holds text."""
    try:
        above, header = _find_by_name(top, number, "", delimiters)
    except BadFileError:
        return False
    column = header.find(number)
    beneath = [row[column or 0] for row in _rows_below(top, above - 1, header)]
    return 2 * sum(as_number(cell) is None for cell in beneath) > len(beneath)


def _check_header(top: Sequence[str], index: int, header: Header, name: str, setting: str) -> Header:
    """Rejects, or marks as doubtful, a header that may be a row of data with a cell such as `Text`."""
    above, recurs, numbers = _signs_of_data(top, index, header, name)
    if above + recurs + bool(numbers) > 1:
        advice = f'no field "{name}": the row that says so is like the other rows; {_NO_HEADER_ADVICE}'
        raise BadFileError(Reason.NO_TEXT, advice if setting else advice.partition(";")[0])
    is_exact = name in (cell.strip() for cell in header.cells)
    return replace(header, doubtful=0 in numbers if is_exact else above or recurs or bool(numbers))


def _signs_of_data(top: Sequence[str], index: int, row: Header, name: str) -> tuple[bool, bool, list[int]]:
    """Returns three signs that a supposed header, which has the cell `name`, is really a row of data."""
    column, others = row.find(name) or 0, _rows_below(top, index, row)
    same_width_above = index > 0 and len(Header.of(top[index - 1], row.delimiter).cells) == len(row.cells)
    name_recurs = any(cells[column].strip() == row.cells[column].strip() for cells in others)
    columns = zip(row.cells, *others, strict=True) if others else ()
    numeric_columns = [place for place, cells in enumerate(columns) if None not in map(as_number, cells)]
    return same_width_above and not is_title(top[index - 1], row), name_recurs, numeric_columns


def _rows_below(top: Sequence[str], index: int, header: Header) -> list[list[str]]:
    """Returns the full rows below the header, except for repeats of the header."""
    cells = [cell.strip() for cell in header.cells]
    rows = ([cell.strip() for cell in row] for row in _rows(top[index + 1 :], header.delimiter))
    return [row for row in rows if len(row) == len(cells) and row != cells]


def _find_by_name(top: Sequence[str], name: str, setting: str, delimiters: str) -> tuple[int, Header]:
    found = [
        (index, header)
        for index, line in enumerate(top)
        for delimiter in delimiters
        if _is_header(header := Header.of(line, delimiter), top[index - 1] if index else "", name, delimiter)
    ]
    if not found:
        rows = [Header.of(line, delimiter) for line in top for delimiter in delimiters]
        tabbed = [rows[0]] if delimiters[0] == "\t" and rows[0].width > 1 else []
        cells = max(tabbed or rows, key=lambda row: row.width).cells
        unnamed = setting and any(as_number(cell) is not None for cell in cells)
        hint = f"; {_NO_HEADER_ADVICE}" if unnamed else ""
        raise BadFileError(Reason.NO_TEXT, no_such_field(name, cells, setting) + hint)
    # A title may consist of the field's name alone, just above the real, wider header.
    near = [each for each in found if each[0] <= found[0][0] + 2] if found[0][1].width == 1 else found[:1]
    index, header = max(near, key=lambda each: each[1].width)
    return index + 1, header


def _is_header(row: Header, above: str, name: str, delimiter: str) -> bool:
    if row.find(name) is None:
        return False
    # A row of data may hold the name too. It shows by lying under a row that is at least as wide.
    under_full_row = Header.of(above, delimiter).width >= row.width > 1
    return not (under_full_row and (row.width > 2 or any(cell.strip().isdigit() for cell in row.cells)))


def _column(header: Header, name: str, setting: str) -> int:
    column = header.find(name)
    if column is None and name.isdecimal():
        column = header.find(USUAL_FIELDS.get(setting, name))
    if column is None and name.isdecimal() and int(name) < len(header.cells):
        return int(name)
    if column is None:
        raise BadFileError(Reason.NO_TEXT, no_such_field(name, header.cells, setting))
    return column


def _find_by_number(
    top: Sequence[str], settings: Mapping[str, str], delimiters: str
) -> tuple[int, Header, dict[str, int]]:
    """Finds columns by number. Files with and without a header may be mixed, so each top row is checked."""
    delimiter, width = _find_delimiter(top, delimiters)
    first, columns = Header.of(top[0], delimiter), {name: int(name) for name in settings}
    usual = {name: first.find(USUAL_FIELDS[setting]) for name, setting in settings.items()}
    is_data = _top_row_is_data(top, first, [USUAL_FIELDS[each] for each in settings.values()])
    if None not in usual.values() and not is_data:
        return 1, first, {name: column or 0 for name, column in usual.items()}
    for name, setting in settings.items():
        if columns[name] >= width:
            advice = f"{setting} is {name}, but its columns are numbered from 0 to {width - 1}"
            raise BadFileError(Reason.NO_TEXT, advice)
    if (
        len(first.cells) == width
        and _top_row_is_header(first.cells, _rows(top[1:], delimiter))
        and not is_data
    ):
        return 1, first, columns
    numbers = [str(number) for number in range(width)]
    return 0, Header(numbers, delimiter if width > 1 else NO_DELIMITER, first.padded, first.quoted), columns


def _top_row_is_data(top: Sequence[str], first: Header, usual: list[str]) -> bool:
    """Whether the top row is data, although it holds one of the usual column names."""
    names = [name for name in {*usual, *_USUAL_COLUMNS} if first.find(name) is not None]
    return len(names) == 1 and any(_signs_of_data(top, 0, first, names[0]))


def _find_delimiter(top: Sequence[str], delimiters: str) -> tuple[str, int]:
    """Returns the first delimiter that splits most rows into equally many cells, and that number of cells."""
    best = (0.5, NO_DELIMITER, 1)
    for delimiter in delimiters:
        rows = _rows(top, delimiter)
        for width, number in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
            if delimiter == delimiters[0] == "\t":
                return delimiter, width
            best = max(best, (number / len(rows), delimiter, width), key=lambda each: each[0])
    return best[1:]


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    with suppress(csv.Error):
        return list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=delimiter == "\t"))
    return [line.split(delimiter) for line in lines]


def _top_row_is_header(first: list[str], rows: list[list[str]]) -> bool:
    """Whether the top row is a header: it has a usual column name, or only names above a numeric column."""
    if any(cell.strip().casefold() in _USUAL_COLUMNS for cell in first):
        return True
    columns = zip(*(row for row in rows if len(row) == len(first)), strict=True)
    numeric = any(all(as_number(cell) is not None for cell in column) for column in columns)
    return numeric and all(_NAME.fullmatch(cell.strip()) and not MISSING.fullmatch(cell) for cell in first)
