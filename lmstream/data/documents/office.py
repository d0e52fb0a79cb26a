"""Word documents through python-docx, and Excel workbooks through openpyxl."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any

from lxml import etree

from lmstream.data.documents.formulas import omml_text, subscript, superscript
from lmstream.data.documents.kinds import ENCRYPTED, Extraction, UnreadableDocumentError, count_characters

_OLD_CONTAINER = bytes.fromhex("d0cf11e0")  # Office keeps an encrypted file in the container of .doc and .xls
_CODE_STYLES = ("code", "preformatted", "verbatim", "macro")
_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_COMPATIBILITY = "{http://schemas.openxmlformats.org/markup-compatibility/2006}"
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOT_IN_THE_LINE = ("pPr", "rPr", "del", "moveFrom", "rt")  # the last is a reading above a word
# The font Symbol draws these in place of the characters of Latin-1.
_SYMBOL_FONT = dict(
    zip(
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-£¥¬®°±³´µ¶·¸¹º»ÎÖ×åò+<=>",
        "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖαβχδεφγηιϕκλμνοπθρστυϖωξψζ−≤∞←→°±≥×∝∂•÷≠≡≈∈√⋅∑∫+<=>",
        strict=True,
    )
)
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F]|005F)_")  # as Excel stores what XML cannot hold


def docx_texts(content: bytes) -> Extraction:
    import docx

    return _WordReader(docx.Document(_unless_encrypted(content))).read()


class _WordReader:
    """Reads one document. Unlike python-docx's `text`, it has fields, insertions, equations and notes."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self._styles = {style.style_id: (style.name or "").lower() for style in document.styles}
        self._numbering = _Numbering(document)
        self._cited: dict[tuple[str, str], int] = {}  # each note's number, by its kind and its id
        self._boxes: list[Any] = []  # the text boxes of the paragraph that is being read
        self._kept = 0  # characters

    def read(self) -> Extraction:
        parts = [self._document.element.body, *self._parts("footnotes", "endnotes", "header", "footer")]
        for part in parts:  # Word stores a text box or an emoji twice: in a new form, and in an old one
            for alternatives in list(part.iter(f"{_COMPATIBILITY}AlternateContent")):
                with_text = [each for each in alternatives if each.find(f".//{_W}t") is not None]
                alternatives[:] = with_text[:1] or alternatives[:1]
        blocks = list(self._blocks(parts[0]))
        notes = {(_tag(note), note.get(f"{_W}id")): note for part in parts[1:] for note in part}
        for key, number in list(self._cited.items()):
            note = " ".join(text.strip() for _, text in self._blocks(notes.get(key, ())))
            blocks.append(("note", f"[{number}] {note}"))
        # Lines of one list, table or piece of code stay together.
        text = "\n\n".join(
            ("\n" if kind else "\n\n").join(text for _, text in group)
            for kind, group in groupby(blocks, lambda block: block[0])
        )
        stored = "".join(each.text or "" for part in parts for each in part.iter(f"{_W}t"))
        symbols = sum(1 for part in parts for _ in part.iter(f"{_W}sym"))
        return Extraction([text], count_characters(stored) + symbols - self._kept)

    def _parts(self, *kinds: str) -> Iterator[Any]:
        for relation in self._document.part.rels.values():
            if not relation.is_external and relation.reltype.rpartition("/")[2] in kinds:
                yield etree.fromstring(relation.target_part.blob, etree.XMLParser(resolve_entities=False))

    def _blocks(self, parent: Any) -> Iterator[tuple[str, str]]:
        """Yields the kind and the text of each paragraph or table row. An ordinary paragraph has no kind."""
        for element in parent:
            match _tag(element):
                case "p":
                    self._boxes = []
                    yield from self._paragraph(element)
                    for box in self._boxes:
                        yield from self._blocks(box)
                case "tr":
                    yield "table", "\t".join(text for _, text in self._blocks(element))
                case "tc":
                    yield "cell", " ".join(text for _, text in self._blocks(element))
                case "tbl" | "sdt" | "sdtContent" | "customXml":  # such as a form's field
                    yield from self._blocks(element)

    def _paragraph(self, element: Any) -> Iterator[tuple[str, str]]:
        style = self._styles.get(_value(element, "pPr", "pStyle"), "")
        if style.startswith(("toc", "contents")):
            return
        text = self._line(element)
        list_id = _value(element, "pPr", "numPr", "numId")
        is_item = list_id not in ("", "0") or style.startswith(("list bullet", "list number"))
        if any(word in style for word in _CODE_STYLES):
            yield "code", text
        elif not text.strip():
            return
        elif is_item and "heading" not in style:
            depth = int(_value(element, "pPr", "numPr", "ilvl") or 0)
            yield "list", f"{'  ' * (1 + depth)}{self._numbering.mark(list_id, depth, style)} {text}"
        else:
            yield "", text

    def _line(self, paragraph: Any) -> str:
        line = ""
        for position, group in groupby(self._pieces(paragraph, ""), lambda piece: piece[0]):
            text = "".join(text for _, text in group)
            word = text.rstrip()
            if position == "superscript" and line[-1:].strip():
                text = superscript(word) + text[len(word) :]
            line += subscript(text, line) if position == "subscript" else text
        return line

    def _pieces(self, parent: Any, position: str) -> Iterator[tuple[str, str]]:
        """Yields each piece of a paragraph's text, after its position: raised, lowered or neither."""
        for element in parent:
            match tag := _tag(element):
                case "r":
                    hidden = element.find(f"{_W}rPr/{_W}vanish")
                    if hidden is None or hidden.get(f"{_W}val") in ("0", "false", "off"):
                        yield from self._pieces(element, _position(element))
                case "t" | "sym":
                    text = _symbol(element) if tag == "sym" else element.text or ""
                    self._kept += count_characters(text) if element.tag.startswith(_W) else 0
                    yield position, text
                case "footnoteReference" | "endnoteReference":
                    key = (tag.removesuffix("Reference"), element.get(f"{_W}id"))
                    yield "", f"[{self._cited.setdefault(key, len(self._cited) + 1)}]"
                case "oMath":
                    yield "", omml_text(element)
                case "txbxContent":
                    self._boxes.append(element)
                case _ if tag in _SIGNS:
                    yield "", _SIGNS[tag]
                case _ if tag not in _NOT_IN_THE_LINE:
                    yield from self._pieces(element, position)


def _tag(element: Any) -> str:
    return str(element.tag).rpartition("}")[2]


def _value(element: Any, *path: str) -> str:
    found = element.find("/".join(_W + name for name in path))
    return "" if found is None else found.get(f"{_W}val", "")


def _position(run: Any) -> str:
    """LibreOffice may store how far a run is raised, in place of saying that it is a superscript."""
    if (rise := _value(run, "rPr", "position")).strip("-0"):
        return _value(run, "rPr", "vertAlign") or ("subscript" if rise.startswith("-") else "superscript")
    return _value(run, "rPr", "vertAlign")


def _symbol(element: Any) -> str:
    code = int(element.get(f"{_W}char", "0"), 16)
    if element.get(f"{_W}font") == "Symbol":
        return _SYMBOL_FONT.get(chr(code & 0xFF), "")
    return chr(code) if 0xFF < code < 0xE000 else ""  # the rest are the pictures of fonts like Wingdings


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


def xlsx_sheets(content: bytes) -> Extraction:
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
    return Extraction(sheets)


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat().removesuffix("T00:00:00")
    text = _ESCAPED_CONTROL.sub(lambda found: chr(int(found[1], 16)), "" if value is None else str(value))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _unless_encrypted(content: bytes) -> io.BytesIO:
    if content.startswith(_OLD_CONTAINER):
        advice = (
            "it needs a password, or is in the format of Office 2003; save a copy in today's, without one"
        )
        raise UnreadableDocumentError(ENCRYPTED, advice)
    return io.BytesIO(content)
