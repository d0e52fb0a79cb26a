"""Counts the lines in a table's quoted cell that may be rows between two stray quotes.

Both are valid CSV, and a CSV writer could have written either, so the cell is always read as one cell.
"""

from collections.abc import Sequence

from lmstream.data.formats.csv_headers import Header
from lmstream.data.texts.fields import as_number


def count_hidden_rows(row: Sequence[str], lines: Sequence[str], header: Header) -> int:
    """`row` has the cells that the quotes make of several `lines`."""
    width = len(header.cells)
    if not header.needed[-1] < len(row) <= width + 1:
        return len(lines) - 1
    if width == 1:  # any line is a row of one column
        return 0
    separator = header.delimiter + " " * header.padded
    own = row if len(row) == width else [""] * width
    split = [line.split(separator) for line in lines if line]
    are_rows = [len(cells) == width and _is_like(cells, own) for cells in split]
    # The line that has all the row's other cells is a full row in any case, so it proves nothing.
    if "\n" not in "".join(row[:-1]):
        del are_rows[0]
    elif "\n" not in "".join(row[1:]):
        del are_rows[-1]
    return len(split) - 1 if 2 * sum(are_rows) > len(are_rows) else 0


def _is_like(cells: Sequence[str], row: Sequence[str]) -> bool:
    """In running text, a space or the line's end follows a comma, and no column holds only numbers."""
    if sum(map(bool, cells)) < 2 or any(cell[:1].isspace() for cell in cells):
        return False
    numeric = (cell for cell, own in zip(cells, row, strict=True) if cell and as_number(own) is not None)
    return all(as_number(cell) is not None for cell in numeric)
