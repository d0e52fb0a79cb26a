"""Word documents through python-docx, and Excel workbooks through openpyxl."""

import csv
import io
from collections.abc import Iterator
from datetime import datetime
from itertools import groupby
from typing import Any

from lmstream.documents.kinds import ENCRYPTED, UnreadableDocumentError

_OLD_CONTAINER = bytes.fromhex("d0cf11e0")  # Office keeps an encrypted file in the container of .doc and .xls
_CODE_STYLES = ("code", "preformatted", "verbatim", "macro")


def docx_texts(content: bytes) -> list[str]:
    import docx

    document = docx.Document(_unless_encrypted(content))
    styles = {style.style_id: (style.name or "").lower() for style in document.styles}
    groups = groupby(_blocks(document.element.body, styles), lambda block: block[0])
    # Lines of one list, table or piece of code stay together.
    return [
        "\n\n".join(("\n" if kind else "\n\n").join(text for _, text in blocks) for kind, blocks in groups)
    ]


def _blocks(parent: Any, styles: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yields the kind and the text of each paragraph or table row. An ordinary paragraph has no kind."""
    for element in parent:
        tag = str(element.tag).rpartition("}")[2]
        if tag == "tbl":
            for row in element.tr_lst:
                yield (
                    "table",
                    "\t".join(" ".join(text for _, text in _blocks(cell, styles)) for cell in row.tc_lst),
                )
        elif tag in ("sdt", "sdtContent", "customXml"):  # such as a form's field
            yield from _blocks(element, styles)
        elif tag == "p":
            # Unlike `element.text`, this has the runs in fields and in tracked insertions.
            text = "".join(
                run.text for run in element.xpath("./w:r | ./*[not(self::w:del or self::w:moveFrom)]//w:r")
            )
            style, level = styles.get(element.style, ""), element.xpath("./w:pPr/w:numPr/w:ilvl/@w:val")
            if any(word in style for word in _CODE_STYLES):
                yield "code", text
            elif text.strip() and not style.startswith(("toc", "contents")):
                is_item = (
                    level or style.startswith(("list bullet", "list number"))
                ) and "heading" not in style
                yield (
                    ("list", f"{'  ' * (1 + int(level[0] if level else 0))}• {text}")
                    if is_item
                    else ("", text)
                )


def xlsx_sheets(content: bytes) -> list[str]:
    import openpyxl

    workbook, sheets = openpyxl.load_workbook(_unless_encrypted(content), read_only=True, data_only=True), []
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size
        rows = [list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True)]
        used = [max((column for column, cell in enumerate(row, 1) if cell), default=0) for row in rows]
        width, text = max(used, default=0), io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            (row + [""] * width)[:width] if cells else [] for row, cells in zip(rows, used, strict=True)
        )
        sheets.append(text.getvalue())
    return sheets


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value)


def _unless_encrypted(content: bytes) -> io.BytesIO:
    if content.startswith(_OLD_CONTAINER):
        advice = (
            "it needs a password, or is in the format of Office 2003; save a copy in today's, without one"
        )
        raise UnreadableDocumentError(ENCRYPTED, advice)
    return io.BytesIO(content)
