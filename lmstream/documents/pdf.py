"""The text of a PDF, through PDFium. A PDF stores only lines, so paragraphs are rebuilt from their places."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise
from typing import Any, NamedTuple

import pypdfium2
from pypdfium2 import raw

from lmstream.documents.kinds import ENCRYPTED, SCANNED, UnreadableDocumentError

_LINE = re.compile(r"[^\s\x02\ufffe](?:[^\r\n\x02\ufffe]*[^\s\x02\ufffe])?(?P<hyphen>[\x02\ufffe]?)")
_CONTENTS_LINE = re.compile(r"(?:\. ?){4}\s*[\divxlc]+$")  # a title, a row of dots and a page number
_PAGE_NUMBER = re.compile(r"\d+|\b[ivxlc]+$")
_LIST_ITEM = re.compile(r"[•◦▪‣*–-] |\d+[.)] ")
_LEAST_REPEATS = 3  # a line at the edge of so many pages is a running header or footer
_LETTERS_A_PAGE = 10  # with fewer, the text is no more than a scanner's stamp
_PARAGRAPH_GAP, _FULL_LINE = 0.45, 0.85  # of a line's height, and of the longest lines' width


class _Line(NamedTuple):
    text: str
    hyphenated: bool
    left: float
    right: float
    bottom: float
    height: float
    letter_width: float


def pdf_texts(content: bytes) -> list[str]:
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise UnreadableDocumentError(ENCRYPTED, "it needs a password; save a copy without one") from None
        raise
    with closing(document):
        pages = [list(_lines_of(page)) for page in document]
    if sum(len(line.text) for line in chain(*pages)) < _LETTERS_A_PAGE * max(1, len(pages)):
        raise UnreadableDocumentError(SCANNED, "it has pictures but no text; run OCR on it, as with ocrmypdf")
    lines = [line for line in _without_running_lines(pages) if not _CONTENTS_LINE.search(line.text)]
    return ["".join(_joined(lines))]


def _lines_of(page: Any) -> Iterator[_Line]:
    with closing(page), closing(page.get_textpage()) as text_page:
        text, units, done = text_page.get_text_range(), 0, 0

        def box(index: int) -> tuple[float, float, float, float]:
            nonlocal units, done
            units, done = units + len(text[done:index].encode("utf-16-le")) // 2, index  # as PDFium counts
            letter = max(0, raw.FPDFText_GetCharIndexFromTextIndex(text_page, units))
            found: tuple[float, float, float, float] = text_page.get_charbox(letter, loose=True)
            return found

        for line in _LINE.finditer(text):
            (left, bottom, first_right, top), (_, _, right, _) = (
                box(line.start()),
                box(line.start("hyphen") - 1),
            )
            content = line[0].removesuffix(line["hyphen"])
            yield _Line(content, bool(line["hyphen"]), left, right, bottom, top - bottom, first_right - left)


def _without_running_lines(pages: Sequence[Sequence[_Line]]) -> Iterator[_Line]:
    """Drops the headers, footers and page numbers: the lines that recur at the same edge of several pages."""

    def marks(page: Sequence[_Line]) -> dict[int, tuple[str, int]]:
        edges = {index % len(page) for index in (0, 1, -2, -1)[: 4 * bool(page)]}
        return {
            index: (_PAGE_NUMBER.sub("", page[index].text).strip(), round(page[index].bottom))
            for index in edges
        }

    repeats = Counter(mark for page in pages for mark in set(marks(page).values()))
    for page in pages:
        running = {index for index, mark in marks(page).items() if repeats[mark] >= _LEAST_REPEATS}
        yield from (line for index, line in enumerate(page) if index not in running)


def _joined(lines: Sequence[_Line]) -> Iterator[str]:
    """Yields each line, and before it what separates it from the previous one."""
    if not lines:
        return
    gaps = sorted(one.bottom - other.bottom for one, other in pairwise(lines) if one.bottom > other.bottom)
    usual_gap = gaps[len(gaps) // 4] if gaps else 0
    full = _FULL_LINE * sorted(line.right - line.left for line in lines)[len(lines) * 9 // 10]
    margin = lines[0].left
    yield lines[0].text
    for previous, line in pairwise(lines):
        gap, was_full = previous.bottom - line.bottom, previous.right - previous.left >= full
        if previous.hyphenated:
            yield ""
        elif gap > min(usual_gap, 1.6 * line.height) + _PARAGRAPH_GAP * line.height or (
            gap < -line.height and not was_full
        ):
            margin = line.left
            yield "\n\n"
        elif was_full and not _LIST_ITEM.match(line.text):
            yield " "
        else:  # code and lists keep their lines and their indentation
            margin = min(margin, line.left)
            yield "\n" + " " * min(40, round((line.left - margin) / max(1, line.letter_width)))
        yield line.text
