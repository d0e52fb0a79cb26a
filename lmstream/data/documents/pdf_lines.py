"""The lines of a PDF's page, from PDFium's text, with the cells and the powers that it does not mark."""

import ctypes
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import compress, pairwise
from typing import Any, NamedTuple

from pypdfium2 import raw

from lmstream.data.documents import pdf_calls
from lmstream.data.documents.formulas import superscript

_LINE = re.compile(r"[^\s\x02\ufffe](?:[^\r\n\x02\ufffe]*[^\s\x02\ufffe])?(?P<hyphen>[\x02\ufffe]?)")
# These look behind only after their first character, which lets the search skip to it.
_MAY_BE_RAISED = re.compile(r"[-−\d](?<=\S.)\d*(?<=\d)")
_GAP = re.compile(r" (?<=\S ) *(?=\S)")
_LIST_MARK = re.compile(r"\W|\(?\w{1,3}[.)]|\d+(?:\.\d+)+\.?")
# These are shares of a line's height.
_WORD_GAP = 0.15
_CELL_GAP = 0.9
_WIDEST_SPACE = 2.0
_RAISED = 0.2
# A line is searched for gaps only if its characters take more room than those of the page's running text.
_PROSE = re.compile(r"(?:[^\d ]+ ){7}")
_LEAST_PROSE_LINES = 4
_LOOSE = 1.1


class Line(NamedTuple):
    """A line of text and its place. In a table's row, tabs part the cells."""

    text: str
    ending: str  # a hyphen that splits a word, a space, or nothing
    left: float
    right: float
    bottom: float
    height: float
    letter_width: float


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom


def are_cell_gaps(words: Iterable[str], gaps: list[float], height: float) -> list[bool]:
    """Which of the gaps between a line's words part two cells, and are not the spaces of justified text."""
    if max(gaps, default=0) <= _CELL_GAP * height:
        return [False] * len(gaps)
    is_justified = max(gaps, default=0) < 1.2 * min(gaps, default=0)
    found = []
    for number, (word, gap) in enumerate(zip(words, gaps, strict=False)):
        may_be_wide = is_justified or word.rstrip(")]”’").endswith((".", ":", "?", "!"))
        follows_mark = not number and _LIST_MARK.fullmatch(word)
        found.append(not follows_mark and gap > (_WIDEST_SPACE if may_be_wide else _CELL_GAP) * height)
    return found


class PageText:
    """Asks for the places of as few characters as it can, because each costs a call."""

    def __init__(self, text_page: Any) -> None:
        self.text: str = text_page.get_text_range()
        self._page = pdf_calls.handle_of(text_page)
        self._rect = raw.FS_RECTF()
        self._into_rect = ctypes.byref(self._rect)
        # PDFium counts in UTF-16, and its text lacks some of its characters.
        self._is_aligned = len(self.text) == text_page.count_chars()
        self._units: list[int] = []
        if len(self.text.encode("utf-16-le", "surrogatepass")) > 2 * len(self.text):
            self._units = [
                index for index, each in enumerate(self.text) for _ in range(1 + (each > "\uffff"))
            ]

    def lines(self) -> Iterator[Line]:
        matches = list(_LINE.finditer(self.text))
        ends = [(self._box(found.start()), self._box(found.start("hyphen") - 1)) for found in matches]
        pitches = [
            (last.right - first.left) / max(first.height, 0.1) / len(found[0])
            for found, (first, last) in zip(matches, ends, strict=True)
        ]
        prose = sorted(pitch for found, pitch in zip(matches, pitches, strict=True) if _PROSE.match(found[0]))
        usual_pitch = prose[len(prose) // 4] if len(prose) >= _LEAST_PROSE_LINES else 0
        line = None
        for number, found in enumerate(matches):
            start, stop = found.start(), found.start("hyphen")
            first, last = ends[number]
            edits = [(at, at, "^") for at in self._powers(start, stop)]
            if pitches[number] > _LOOSE * usual_pitch:
                edits += [(*span, "\t") for span in self._cell_gaps(start, stop, first.height)]
            text = self.text[start:stop]
            for at, after, mark in sorted(edits, reverse=True):
                text = text[: at - start] + mark + text[after - start :]
            ending = "-" if found["hyphen"] else " " if self.text[stop : stop + 1] == " " else ""
            if line and _goes_on(line, first):  # PDFium may begin a new line at a power or a cell
                distance = (first.left - line.right) / line.height
                gap = "\t" if distance > _CELL_GAP else " " if distance > _WORD_GAP else ""
                if (
                    not gap
                    and _is_raised(first, ends[number - 1][1])
                    and (power := re.match(r"[-−]?\w+", text))
                ):
                    text = superscript(power[0]) + text[power.end() :]
                line = line._replace(text=line.text + gap + text, ending=ending, right=last.right)
                continue
            if line:
                yield line
            width = first.right - first.left
            line = Line(text, ending, first.left, last.right, first.bottom, first.height, width)
        if line:
            yield line

    def _cell_gaps(self, start: int, stop: int, height: float) -> list[tuple[int, int]]:
        spaces = [found.span() for found in _GAP.finditer(self.text, start, stop)]
        gaps = [self._measure(after).left - self._measure(at - 1).right for at, after in spaces]
        if max(gaps, default=0) <= _CELL_GAP * height:
            return []
        words = [self.text[one[1] : other[0]] for one, other in pairwise([(0, start), *spaces])]
        return list(compress(spaces, are_cell_gaps(words, gaps, height)))

    def _powers(self, start: int, stop: int) -> Iterator[int]:
        for found in _MAY_BE_RAISED.finditer(self.text, start + 1, stop):
            base = self._box(found.start() - 1)
            if _is_raised(self._box(found.end() - 1), base):
                yield next(at for at in range(*found.span()) if _is_raised(self._box(at), base))

    def _box(self, index: int) -> _Box:
        rect = self._measure(index)
        return _Box(rect.left, rect.bottom, rect.right, rect.top)

    def _measure(self, index: int) -> Any:
        """The result holds until the next call."""
        if self._units or not self._is_aligned:
            unit = bisect_left(self._units, index) if self._units else index
            index = max(0, pdf_calls.get_char_index(self._page, unit))
        pdf_calls.get_loose_box(self._page, index, self._into_rect)
        return self._rect


def _goes_on(line: Line, box: _Box) -> bool:
    """Whether a character stands in this line, beyond its end."""
    is_level = box.bottom < line.bottom + 0.8 * line.height and box.top > line.bottom + line.height / 2
    return is_level and line.height > 0 and box.left - line.right > -_WORD_GAP * line.height


def _is_raised(box: _Box, base: _Box) -> bool:
    return box.bottom > base.bottom + _RAISED * base.height and box.height < 0.95 * base.height
