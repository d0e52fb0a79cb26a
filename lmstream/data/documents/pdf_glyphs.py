"""The lines of a PDF's page in Arabic, Hebrew or a script of South Asia, from the places of its glyphs.

PDFium's own text of these scripts has reversed words, swapped ligatures, doubled syllables and stray spaces.
"""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

from pypdfium2 import raw

from lmstream.data.documents import bidi, pdf_calls
from lmstream.data.documents.formulas import superscript
from lmstream.data.documents.pdf_lines import Line, are_cell_gaps

# Hebrew to Burmese, Khmer, and the presentation forms of Hebrew and Arabic.
SHAPED_SCRIPT = re.compile("[\u0590-\u109f\u1780-\u17ff\ufb1d-\ufdff\ufe70-\ufefc]")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")
_PRESENTATION_FORM = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]")
_HYPHEN = "\x02"  # PDFium's mark for one that splits a word
_LAST_CODE = 0x10FFFF
_LEFT = attrgetter("left")
# These are shares of the font's size.
_WORD_GAP = 0.15
_NEXT_LINE = 0.6
_RAISED = 0.2
_LINE_HEIGHT = 1.15


@dataclass(slots=True)
class _Glyph:
    """A glyph, or several whose text the file gives as one. Its place is measured along its line."""

    text: str
    left: float  # of its origin
    ink_left: float
    right: float
    baseline: float
    size: float


@dataclass(slots=True)
class _Run:
    """What the glyphs of one text object share."""

    size: float
    cosine: float
    sine: float
    span: int  # the address of the marked content that gives its text, or 0
    actual_text: str

    def extent(self, left: float, bottom: float, right: float, top: float) -> tuple[float, float]:
        one = left * self.cosine + bottom * self.sine
        other = right * self.cosine + top * self.sine
        return (other, one) if other < one else (one, other)


def glyph_lines(page: Any, text_page: Any) -> Iterator[Line]:
    glyphs = _glyphs(page, text_page)
    page_direction = bidi.is_mostly_right_to_left([glyph.text for glyph in glyphs])
    for row in _rows(glyphs):
        while row and row[-1].text.isspace():
            row.pop()
        while row and row[0].text.isspace():
            row.pop(0)
        if row:
            yield _line(row, page_direction)


def _glyphs(page: Any, text_page: Any) -> list[_Glyph]:
    runs: dict[int, _Run] = {}
    glyphs: dict[object, _Glyph] = {}
    shared: set[object] = set()  # glyphs that stand for several letters
    for index, code, address, (x, y), (box_left, top, box_right, bottom) in pdf_calls.characters(text_page):
        text = chr(code if code < _LAST_CODE else _LAST_CODE)
        if text in "\r\n\0" or not address:
            continue
        if (run := runs.get(address)) is None:
            run = runs[address] = _run_of(text_page.raw, index)
        ink_left, right = run.extent(box_left, bottom, box_right, top)
        if text == " " and ink_left == right:  # PDFium's guess
            continue
        key: object = run.span or (address, x, y)
        if (glyph := glyphs.get(key)) is None:
            left = x * run.cosine + y * run.sine
            baseline = y * run.cosine - x * run.sine
            glyphs[key] = _Glyph(run.actual_text or text, left, ink_left, right, baseline, run.size)
            continue
        glyph.ink_left = min(glyph.ink_left, ink_left)
        glyph.right = max(glyph.right, right)
        if not run.span:
            glyph.text += text
            shared.add(key)
    for key in shared:
        glyphs[key].text = _as_written(glyphs[key].text)
    _widen_spans(page, runs, glyphs)
    return list(glyphs.values())


def _run_of(text_page: Any, index: int) -> _Run:
    owner = raw.FPDFText_GetTextObject(text_page, index)
    matrix = raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text_page, index, matrix)
    size = abs(raw.FPDFText_GetFontSize(text_page, index)) * math.hypot(matrix.c, matrix.d)
    angle = round(math.atan2(matrix.b, matrix.a) / (math.pi / 2)) * math.pi / 2
    return _Run(size or 1.0, round(math.cos(angle), 0), round(math.sin(angle), 0), *_actual_text(owner))


def _actual_text(owner: Any) -> tuple[int, str]:
    """The text that the file gives for an object's glyphs, after the address that names their span."""
    length = ctypes.c_ulong()
    for number in reversed(range(raw.FPDFPageObj_CountMarks(owner))):
        mark = raw.FPDFPageObj_GetMark(owner, number)
        if raw.FPDFPageObjMark_GetParamBlobValue(mark, b"ActualText", None, 0, length) and length.value:
            buffer = (ctypes.c_ubyte * length.value)()
            raw.FPDFPageObjMark_GetParamBlobValue(mark, b"ActualText", buffer, length.value, length)
            stored = bytes(buffer)
            text = stored.decode("utf-16" if stored.startswith(b"\xfe\xff") else "utf-8-sig", "ignore")
            text = _PRESENTATION_FORM.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
            return ctypes.addressof(mark.contents) if text else 0, text
    return 0, ""


def _widen_spans(page: Any, runs: dict[int, _Run], glyphs: dict[object, _Glyph]) -> None:
    """PDFium gives the place of only the first object of a span, so the others would look like a gap."""
    spans = {run.span: run for run in runs.values() if run.span in glyphs}
    edges = [ctypes.c_float() for _ in range(4)]
    for number in range(raw.FPDFPage_CountObjects(page.raw) if spans else 0):
        owner = raw.FPDFPage_GetObject(page.raw, number)
        if ctypes.addressof(owner.contents) not in runs and (run := spans.get(_actual_text(owner)[0])):
            raw.FPDFPageObj_GetBounds(owner, *edges)
            left, right = run.extent(*(edge.value for edge in edges))
            glyph = glyphs[run.span]
            if _RIGHT_TO_LEFT.match(glyph.text):  # its first object is a mark, whose origin may lie anywhere
                glyph.left = glyph.ink_left = min(glyph.ink_left, left)
            glyph.right = max(glyph.right, right)


@cache
def _as_written(letters: str) -> str:
    """PDFium reverses the letters of an Arabic ligature, unless it has split a presentation form itself."""
    if not _RIGHT_TO_LEFT.search(letters):
        halves = letters[::-1] if "\udc00" <= letters[0] <= "\udfff" else letters  # of an emoji, say
        return halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return letters if letters in _ligatures() and letters[::-1] not in _ligatures() else letters[::-1]


@cache
def _ligatures() -> set[str]:
    return {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD)}


@cache
def _is_mark(text: str) -> bool:
    return unicodedata.category(text[0]) == "Mn" and unicodedata.category(text[-1]) == "Mn"


def _rows(glyphs: list[_Glyph]) -> list[list[_Glyph]]:
    """Groups glyphs into lines, each from left to right, and joins each mark to its letter."""
    rows: list[list[_Glyph]] = []
    marks: list[tuple[_Glyph, int]] = []
    first: _Glyph | None = None  # of the last row
    for glyph in glyphs:
        if _is_mark(glyph.text):
            marks.append((glyph, len(rows)))
        elif first and (
            glyph.baseline == first.baseline  # as nearly always
            or abs(glyph.baseline - first.baseline) < _NEXT_LINE * max(glyph.size, first.size)
        ):
            rows[-1].append(glyph)
        else:
            first = glyph
            rows.append([glyph])
    for row in rows:
        row.sort(key=_LEFT)
    for mark, begun in marks if rows else ():
        row = min(rows[max(0, begun - 1) : begun + 1], key=lambda row: abs(row[0].baseline - mark.baseline))
        after = bisect_left(row, (mark.ink_left + mark.right) / 2, key=_LEFT)
        nearest = [glyph for glyph in row[max(0, after - 2) : after + 1] if not glyph.text.isspace()]
        letter = row[max(0, after - 1)]
        (nearest[0] if letter.text.isspace() and nearest else letter).text += mark.text
    return rows


def _line(row: list[_Glyph], page_direction: bool) -> Line:
    largest = max(row, key=attrgetter("size"))
    height = _LINE_HEIGHT * largest.size
    words = [[row[0]]]
    gaps: list[float] = []
    reached = row[0].right
    for previous, glyph in pairwise(row):
        if glyph.text.isspace():
            continue
        if previous.text.isspace() or glyph.left - reached > _WORD_GAP * glyph.size:
            words.append([])
            gaps.append(glyph.left - reached)
        words[-1].append(glyph)
        if glyph.right > reached:
            reached = glyph.right
    cells = are_cell_gaps(("".join(glyph.text for glyph in word) for word in words), gaps, height)
    texts = _word_texts(words[0])
    for word, is_cell in zip(words[1:], cells, strict=True):
        texts += ["\t" if is_cell else " ", *_word_texts(word)]
    direction = bidi.direction_of(texts)
    right_to_left = page_direction if direction is None else direction
    text = bidi.reading_order(texts, right_to_left)
    # Seen in a mirror, a line that begins on the right has its margin and its indentation on the left.
    left, right = (-reached, -row[0].left) if page_direction else (row[0].left, reached)
    ending = "-" if text.endswith(_HYPHEN) else ""
    return Line(text.removesuffix(_HYPHEN) or "-", ending, left, right, largest.baseline, height, height / 2)


def _word_texts(word: list[_Glyph]) -> list[str]:
    """The text of each glyph. A power at the word's end becomes one with its mark."""
    base = word[0]
    texts = [glyph.text for glyph in word]
    for index, glyph in enumerate(word):
        if glyph.size < base.size and glyph.baseline > base.baseline + _RAISED * base.size:
            stop = next((at for at in range(index, len(word)) if word[at].size == base.size), len(word))
            power = texts[index - 1] + superscript("".join(texts[index:stop]))
            return [*texts[: index - 1], power, *texts[stop:]]
    return texts
