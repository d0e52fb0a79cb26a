"""Word documents through python-docx, and Excel workbooks through openpyxl."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import Any

from lmstream.documents.kinds import ENCRYPTED, UnreadableDocumentError

_OLD_CONTAINER = bytes.fromhex("d0cf11e0")  # Office keeps an encrypted file in the container of .doc and .xls
_CODE_STYLES = ("code", "preformatted", "verbatim", "macro")
# Unlike python-docx's `text`, these have fields, tracked insertions and equations, and no hidden text.
# The braces take how deep in text boxes the paragraph lies. Word stores each box twice.
_RUNS = (
    "(.//w:r[not(w:rPr/w:vanish)] | .//m:t)"
    "[not(ancestor::w:del or ancestor::w:moveFrom) and count(ancestor::w:txbxContent) = {}]"
)
_TEXT_BOXES = (
    ".//w:txbxContent[not(ancestor::*[local-name() = 'Fallback']) and count(ancestor::w:txbxContent) = {}]"
)


def docx_texts(content: bytes) -> list[str]:
    import docx

    document = docx.Document(_unless_encrypted(content))
    styles = {style.style_id: (style.name or "").lower() for style in document.styles}
    groups = groupby(_blocks(document.element.body, styles, _Numbering(document)), lambda block: block[0])
    # Lines of one list, table or piece of code stay together.
    return [
        "\n\n".join(("\n" if kind else "\n\n").join(text for _, text in blocks) for kind, blocks in groups)
    ]


class _Numbering:
    """Gives each item of a list its bullet or its number."""

    def __init__(self, document: Any) -> None:
        self._document, self._counts = document, dict[tuple[str, int], int]()

    def mark(self, list_id: str, level: int, style: str) -> str:
        name = list_id or style
        self._counts = {
            key: count for key, count in self._counts.items() if key[0] != name or key[1] <= level
        }
        number = self._counts[name, level] = self._counts.get((name, level), 0) + 1
        is_numbered = self._format(list_id, level) != ["bullet"] if list_id else "number" in style
        return f"{number}." if is_numbered else "•"

    def _format(self, list_id: str, level: int) -> list[str]:
        shared = f"../w:num[@w:numId={int(list_id)}]/w:abstractNumId/@w:val"
        path = f"./w:abstractNum[@w:abstractNumId={shared}]/w:lvl[@w:ilvl={level}]/w:numFmt/@w:val"
        with suppress(NotImplementedError):  # the document defines no lists
            return list(self._document.part.numbering_part.element.xpath(path)) or ["bullet"]
        return ["bullet"]


def _blocks(parent: Any, styles: dict[str, str], numbering: _Numbering) -> Iterator[tuple[str, str]]:
    """Yields the kind and the text of each paragraph or table row. An ordinary paragraph has no kind."""
    inner = partial(_blocks, styles=styles, numbering=numbering)
    for element in parent:
        tag = str(element.tag).rpartition("}")[2]
        if tag == "tbl":
            for row in element.xpath("./w:tr | ./w:sdt/w:sdtContent/w:tr"):
                cells = row.xpath("./w:tc | ./w:sdt/w:sdtContent/w:tc")
                yield "table", "\t".join(" ".join(text for _, text in inner(cell)) for cell in cells)
        elif tag in ("sdt", "sdtContent", "customXml"):  # such as a form's field
            yield from inner(element)
        elif tag == "p":
            yield from _paragraph(element, styles.get(element.style, ""), numbering)
            for box in element.xpath(_TEXT_BOXES.format(len(element.xpath("ancestor::w:txbxContent")))):
                yield from inner(box)


def _paragraph(element: Any, style: str, numbering: _Numbering) -> Iterator[tuple[str, str]]:
    runs = element.xpath(_RUNS.format(len(element.xpath("ancestor::w:txbxContent"))))
    text = "".join(run.text or "" for run in runs)
    [list_id, *_], [level, *_] = (
        [*element.xpath(f"./w:pPr/w:numPr/w:{name}/@w:val"), ""] for name in ("numId", "ilvl")
    )
    is_item = list_id not in ("", "0") or style.startswith(("list bullet", "list number"))
    if any(word in style for word in _CODE_STYLES):
        yield "code", text
    elif not text.strip() or style.startswith(("toc", "contents")):
        return
    elif is_item and "heading" not in style:
        depth = int(level or 0)
        yield "list", f"{'  ' * (1 + depth)}{numbering.mark(list_id, depth, style)} {text}"
    else:
        yield "", text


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
