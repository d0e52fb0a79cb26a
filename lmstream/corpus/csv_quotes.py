"""Tells a table's cell of several lines from rows that lie between two stray quotes. Both are valid CSV."""

from collections.abc import Sequence
from typing import NamedTuple

from lmstream.corpus.csv_headers import Header
from lmstream.corpus.fields import as_number

_ENOUGH_LINES = 3  # two lines of a text may look like rows by chance


class HiddenRows(NamedTuple):
    """How many lines within a quoted cell look like rows of the table, and whether they surely are."""

    number: int = 0
    are_certain: bool = False


def find_hidden_rows(row: Sequence[str], lines: Sequence[str], header: Header) -> HiddenRows:
    """`row` has the cells that the quotes make of several `lines`."""
    width = len(header.cells)
    if not header.needed[-1] < len(row) <= width + 1:
        return HiddenRows(len(lines) - 1, are_certain=True)
    if width == 1:  # any line is a row of one column
        return HiddenRows()
    separator = header.delimiter + " " * header.padded
    own = row if len(row) == width else [""] * width
    split = [line.split(separator) for line in lines if line]
    are_rows = [len(cells) == width and _is_like(cells, own) for cells in split]
    if header.delimiter == "\t" and all(len(cells) == width and cells[0].isdigit() for cells in split):
        return HiddenRows(len(split) - 1, are_certain=True)
    if all(are_rows) and (len(row) != width or len(split) >= _ENOUGH_LINES):
        words = [column for column, cell in enumerate(own) if len(cell.split()) == 1]  # such as labels
        is_regular = all(len(cells[column].split()) <= 1 for cells in split for column in words)
        return HiddenRows(len(split) - 1, is_regular)
    # The line that has all the row's other cells is a full row in any case, so it proves nothing.
    if "\n" not in "".join(row[:-1]):
        del are_rows[0]
    elif "\n" not in "".join(row[1:]):
        del are_rows[-1]
    return HiddenRows(len(split) - 1) if 2 * sum(are_rows) > len(are_rows) else HiddenRows()


def _is_like(cells: Sequence[str], row: Sequence[str]) -> bool:
    """In running text, a space or the line's end follows a comma, and no column holds only numbers."""
    if sum(map(bool, cells)) < 2 or any(cell[:1].isspace() for cell in cells):
        return False
    numeric = (cell for cell, own in zip(cells, row, strict=True) if cell and as_number(own) is not None)
    return all(as_number(cell) is not None for cell in numeric)
