"""The text of a PDF, through PDFium. A PDF stores only lines, so paragraphs are rebuilt from their places."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, pairwise
from typing import Any

import pypdfium2
from pypdfium2 import raw

from lmstream.data.documents.kinds import (
    ENCRYPTED,
    SCANNED,
    Extraction,
    UnreadableDocumentError,
    count_characters,
)
from lmstream.data.documents.pdf_glyphs import SHAPED_SCRIPT, glyph_lines
from lmstream.data.documents.pdf_lines import Line, PageText
from lmstream.data.documents.scripts import space_between

_CONTENTS_LINE = re.compile(r"(?:\. ?){4}\s*[\divxlc]+$")  # a title, a row of dots and a page number
_PAGE_NUMBER = re.compile(r"[0-9]{1,9}|\b[ivxlc]+$")
_WORD, _COMPOUND = re.compile(r"\w+"), re.compile(r"\b\w+(?:-\w+)+")
_LIST_ITEM = re.compile(r"[•◦▪‣*–-] |\d+[.)] ")
_LEAST_REPEATS, _NEARBY_PAGES = 3, 3  # a header is on so many of the pages within this distance
_LETTERS_A_PAGE = 10  # with fewer, the text is no more than a scanner's stamp
_PARAGRAPH_GAP, _FULL_LINE = 0.45, 0.85  # of a line's height, and of the longest lines' width


def pdf_texts(content: bytes) -> Extraction:
    try:
        document = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise UnreadableDocumentError(ENCRYPTED, "it needs a password; save a copy without one") from None
        raise
    with closing(document):
        pages = [_lines_of(page) for page in document]
    if sum(len(line.text) for line in chain(*pages)) < _LETTERS_A_PAGE * max(1, len(pages)):
        raise UnreadableDocumentError(SCANNED, "it has pictures but no text; run OCR on it, as with ocrmypdf")
    lines = [line for line in _without_running_lines(pages) if not _CONTENTS_LINE.search(line.text)]
    left_out = _characters(chain(*pages)) - _characters(lines)
    return Extraction(["".join(_joined(lines))], left_out)


def _characters(lines: Iterable[Line]) -> int:
    return count_characters("".join(line.text for line in lines))


def _lines_of(page: Any) -> list[Line]:
    with closing(page), closing(page.get_textpage()) as text_page:
        plain = PageText(text_page)
        return list(glyph_lines(page, text_page) if SHAPED_SCRIPT.search(plain.text) else plain.lines())


def _without_running_lines(pages: Sequence[Sequence[Line]]) -> Iterator[Line]:
    """Drops the headers, footers and page numbers: the lines that recur at the same edge of nearby pages."""
    marks = [dict(_edge_marks(page, number)) for number, page in enumerate(pages)]
    for number, page in enumerate(pages):
        first = max(0, min(number - _NEARBY_PAGES, len(pages) - 2 * _NEARBY_PAGES - 1))
        repeats = Counter(chain.from_iterable(marks[first : first + 2 * _NEARBY_PAGES + 1]))
        running = {index for mark, index in marks[number].items() if repeats[mark] >= _LEAST_REPEATS}
        yield from (line for index, line in enumerate(page) if index not in running)


def _edge_marks(page: Sequence[Line], number: int) -> Iterator[tuple[tuple[object, ...], int]]:
    """Yields what each line at an edge would share with other pages if it were a header, with its index."""
    for index in {each % len(page) for each in (0, 1, -2, -1)[: 4 * bool(page)]}:
        text, height = page[index].text, round(page[index].bottom)
        yield (text, height), index
        for found in _PAGE_NUMBER.finditer(text):  # one number may differ, if it rises with the page
            rest, offset = (
                text[: found.start()] + text[found.end() :],
                found[0].isdigit() and int(found[0]) - number,
            )
            yield (rest.strip(), height, offset), index


def _is_item_or_row(line: str, previous: str) -> bool:
    within_brackets = previous.rfind("(") > previous.rfind(")")
    return "\t" in previous + line or bool(_LIST_ITEM.match(line) and not within_brackets)


def _joined(lines: Sequence[Line]) -> Iterator[str]:
    """Yields each line, and before it what separates it from the previous one."""
    if not lines:
        return
    gaps = sorted(one.bottom - other.bottom for one, other in pairwise(lines) if one.bottom > other.bottom)
    usual_gap = gaps[len(gaps) // 4] if gaps else 0
    full = _FULL_LINE * sorted(line.right - line.left for line in lines)[len(lines) * 9 // 10]
    margin = lines[0].left
    # A hyphen at a line's end stays if the document writes the word with it elsewhere.
    compounds = {
        "-".join(pair)
        for line in lines
        if "-" in line.text
        for word in _COMPOUND.findall(line.text.lower())
        for pair in pairwise(word.split("-"))
    }
    yield lines[0].text
    for previous, line in pairwise(lines):
        gap, was_full = previous.bottom - line.bottom, previous.right - previous.left >= full
        if previous.ending == "-":
            start, end = _WORD.findall(previous.text)[-1:], _WORD.findall(line.text)[:1]
            yield "-" if "-".join(start + end).lower() in compounds or not line.text[0].islower() else ""
        elif gap > min(usual_gap, 1.6 * line.height) + _PARAGRAPH_GAP * line.height or (
            gap < -line.height and not was_full
        ):
            margin = line.left
            yield "\n\n"
        elif was_full and not _is_item_or_row(line.text, previous.text):
            yield previous.ending or space_between(previous.text, line.text)
        else:  # code, lists and tables keep their lines and their indentation
            margin = min(margin, line.left)
            yield "\n" + " " * min(40, round((line.left - margin) / max(1, line.letter_width)))
        yield line.text
