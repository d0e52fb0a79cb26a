"""Which columns of a table hold which fields: by its header or, where it has none, by their numbers."""

import csv
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from lmstream.corpus.conversations import ConversationParser
from lmstream.corpus.fields import as_number, no_such_field
from lmstream.corpus.labelled import MISSING, USUAL_FIELDS
from lmstream.corpus.records import NO_TEXT, BadFileError, ReadOptions

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"
# No row of data has one of these as a whole cell.
_HEADINGS = frozenset({"label", "gold_label", "sentence", "sentence1", "premise", "question1", "sentiment"})
_NUMBER_THE_COLUMNS = "in a table with no header, give each field as a column's number, from 0"
_NAME = re.compile(r"(?![\d.]+$)[\w#.-]+( [\w#()]+)?")


@dataclass(frozen=True)
class Header:
    cells: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter
    quoted: bool  # the file puts quotes even around cells that need none
    columns: Mapping[str, int] = field(default_factory=dict)  # by field
    needed: Sequence[int] = ()  # those that each row must have, in rising order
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


def find_header(top: Sequence[str], reading: ReadOptions, delimiters: str) -> tuple[int, Header]:
    """Also says how many of the table's `top` lines come before its first row of data."""
    parser, wary = reading.parser, reading.version >= 2
    settings = parser.columns if parser else {reading.text_field: "data.text_field"}
    if isinstance(parser, ConversationParser):
        settings = _form_of(top, parser.forms, delimiters) or settings
    numbered = all(name.isdecimal() for name in settings)
    if numbered and (parser or (wary and not _is_a_heading(top, reading.text_field, delimiters))):
        above, header, needed = _by_number(top, settings, delimiters, wary)
    else:
        name, setting = next(iter(settings.items()))
        above, header = _by_name(top, name, setting, delimiters)
        needed = {each: _column(header, each, settings[each]) for each in settings}
        if wary and len(settings) == 1:  # two names in one row are no accident
            header = _scrutinised(top, above - 1, header, name, setting)
    optional = [name for name in parser.fields if not name.isdecimal()] if parser and above else []
    columns = {name: column for name in optional if (column := header.find(name)) is not None} | needed
    return above, replace(header, columns=columns, needed=sorted(needed.values()))


def is_title(line: str, header: Header) -> bool:
    """Of a line above the header. Any other may be a row of data."""
    return line.startswith("sep=") or Header.of(line, header.delimiter).width <= (header.width > 1)


def _form_of(top: Sequence[str], forms: Sequence[dict[str, str]], delimiters: str) -> dict[str, str] | None:
    """The one whose columns the topmost header has; failing that, one whose first column it has."""
    for wanted in (forms, [dict([next(iter(form.items()))]) for form in forms]):
        for line in top:
            folded = line.casefold()
            for form, names in zip(forms, wanted, strict=True):
                named = all(name.casefold() in folded for name in names)
                rows = (Header.of(line, delimiter) for delimiter in delimiters if named)
                if any(None not in map(row.find, names) for row in rows):
                    return form
    return None


def _is_a_heading(top: Sequence[str], number: str, delimiters: str) -> bool:
    """A column may be called 0, as pandas calls it, or 2019. Then it has text beneath it."""
    try:
        above, header = _by_name(top, number, "", delimiters)
    except BadFileError:
        return False
    column = header.find(number)
    beneath = [row[column or 0] for row in _beneath(top, above - 1, header)]
    return 2 * sum(as_number(cell) is None for cell in beneath) > len(beneath)


def _scrutinised(top: Sequence[str], index: int, header: Header, name: str, setting: str) -> Header:
    """In a table with no header, a cell that says `Text` makes its row look like one."""
    above, recurs, numbers = _signs_of_data(top, index, header, name)
    if above + recurs + bool(numbers) > 1:
        advice = f'no field "{name}": the row that says so is like the other rows; {_NUMBER_THE_COLUMNS}'
        raise BadFileError(NO_TEXT, advice if setting else advice.partition(";")[0])
    is_exact = name in (cell.strip() for cell in header.cells)
    return replace(header, doubtful=0 in numbers if is_exact else above or recurs or bool(numbers))


def _signs_of_data(top: Sequence[str], index: int, row: Header, name: str) -> tuple[bool, bool, list[int]]:
    """Whether the row lies under its like; whether others have its word; where it has a number as they do."""
    column, others = row.find(name) or 0, _beneath(top, index, row)
    return (
        bool(index)
        and len(Header.of(top[index - 1], row.delimiter).cells) == len(row.cells)
        and not is_title(top[index - 1], row),
        any(cells[column].strip() == row.cells[column].strip() for cells in others),
        _numbers_in(row.cells, others),
    )


def _beneath(top: Sequence[str], index: int, header: Header) -> list[list[str]]:
    """The full rows, but for repeats of the header."""
    cells = [cell.strip() for cell in header.cells]
    rows = ([cell.strip() for cell in row] for row in _rows(top[index + 1 :], header.delimiter))
    return [row for row in rows if len(row) == len(cells) and row != cells]


def _numbers_in(first: list[str], rows: list[list[str]]) -> list[int]:
    columns = zip(first, *rows, strict=True) if rows else ()
    return [place for place, cells in enumerate(columns) if None not in map(as_number, cells)]


def _by_name(top: Sequence[str], name: str, setting: str, delimiters: str) -> tuple[int, Header]:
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
        hint = f"; {_NUMBER_THE_COLUMNS}" if unnamed else ""
        raise BadFileError(NO_TEXT, no_such_field(name, cells, setting) + hint)
    # A title may be the very word, just above a fuller header.
    near = [each for each in found if each[0] <= found[0][0] + 2] if found[0][1].width == 1 else found[:1]
    index, header = max(near, key=lambda each: each[1].width)
    return index + 1, header


def _is_header(row: Header, above: str, name: str, delimiter: str) -> bool:
    if row.find(name) is None:
        return False
    # A row of data may hold the word too. It lies under a row as full as itself.
    under_its_like = Header.of(above, delimiter).width >= row.width > 1
    return not (under_its_like and (row.width > 2 or any(cell.strip().isdigit() for cell in row.cells)))


def _column(header: Header, name: str, setting: str) -> int:
    column = header.find(name)
    if column is None and name.isdecimal():
        column = header.find(USUAL_FIELDS.get(setting, name))
    if column is None and name.isdecimal() and int(name) < len(header.cells):
        return int(name)
    if column is None:
        raise BadFileError(NO_TEXT, no_such_field(name, header.cells, setting))
    return column


def _by_number(
    top: Sequence[str], settings: Mapping[str, str], delimiters: str, wary: bool
) -> tuple[int, Header, dict[str, int]]:
    """One run may read files with a header and files without, so the top row has to tell."""
    delimiter, width = _layout(top, delimiters)
    first, columns = Header.of(top[0], delimiter), {name: int(name) for name in settings}
    usual = {name: first.find(USUAL_FIELDS[setting]) for name, setting in settings.items()}
    is_data = wary and _is_like_the_rest(top, first, [USUAL_FIELDS[each] for each in settings.values()])
    if None not in usual.values() and not is_data:
        return 1, first, {name: column or 0 for name, column in usual.items()}
    for name, setting in settings.items():
        if columns[name] >= width:
            advice = f"{setting} is {name}, but its columns are numbered from 0 to {width - 1}"
            raise BadFileError(NO_TEXT, advice)
    if len(first.cells) == width and _heads(first.cells, _rows(top[1:], delimiter)) and not is_data:
        return 1, first, columns
    numbers = [str(number) for number in range(width)]
    return 0, Header(numbers, delimiter if width > 1 else NO_DELIMITER, first.padded, first.quoted), columns


def _is_like_the_rest(top: Sequence[str], first: Header, usual: list[str]) -> bool:
    """Whether a top row that holds one usual heading is data all the same."""
    names = [name for name in {*usual, *_HEADINGS} if first.find(name) is not None]
    return len(names) == 1 and any(_signs_of_data(top, 0, first, names[0]))


def _layout(top: Sequence[str], delimiters: str) -> tuple[str, int]:
    """The first delimiter that cuts the most rows into the same number of cells, and that number."""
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


def _heads(first: list[str], rows: list[list[str]]) -> bool:
    """Whether the top row is a header: it has a usual heading, or only names above a column of numbers."""
    if any(cell.strip().casefold() in _HEADINGS for cell in first):
        return True
    columns = zip(*(row for row in rows if len(row) == len(first)), strict=True)
    numeric = any(all(as_number(cell) is not None for cell in column) for column in columns)
    return numeric and all(_NAME.fullmatch(cell.strip()) and not MISSING.fullmatch(cell) for cell in first)
