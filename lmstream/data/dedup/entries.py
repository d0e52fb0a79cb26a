"""Turns what `dedup` found into the lines of its list, each with its place and its first words."""

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from lmstream.base import phrases
from lmstream.base.key_scan import mask_keys
from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup import matching
from lmstream.data.dedup.hashing import HEAD_LENGTH, ID, LINE, SPAN, Notes, Unit
from lmstream.data.dedup.matching import Matches, Numbers
from lmstream.data.dedup.repeats import Passage, Repeats
from lmstream.data.file_names import FileNamer
from lmstream.data.files.file_types import format_of
from lmstream.data.texts import drop_file

_REASONS = {
    matching.EXACT: drop_file.EXACT,
    matching.NEAR: drop_file.NEAR,
    matching.OVERLAPS: drop_file.OVERLAP,
}
_SHOWN_LENGTH = 60
_SCANNED_AT_ONCE = 200
_LAST_WORD = re.compile(r"(?<![!-~])[!-~]+\Z")


class Entries:
    """The lines of a list: the paragraphs and then the texts, in the order of the corpus."""

    def __init__(
        self, matches: Matches, shown: int, file_name: FileNamer, on_progress: ProgressCallback
    ) -> None:
        self._file_name = file_name
        self._matches = matches
        self._repeats = Repeats(matches, on_progress)
        self._shown = shown
        self._on_progress = on_progress
        # These are complete once the lines have been taken.
        self.paragraphs = 0
        self.paragraph_bytes = 0
        self.most_repeated: list[dict[str, Any]] = []

    def __iter__(self) -> Iterator[str]:
        if len(self._matches.frequent.keys):
            for unit, own, places in self._units("listing paragraphs", self._repeats.keeping_columns):
                for passage in self._repeats.passages(unit, own):
                    yield self._paragraph_line(passage, places)
        for unit, own, places in self._units("listing copies", self._dropped_columns):
            reasons = self._matches.reasons[own]
            columns = places.columns
            ids = unit.row(ID)[columns].tolist()
            words = _first_words(places.notes.heads)
            for column, text_id, shown in zip(columns.tolist(), ids, words, strict=True):
                yield drop_file.copy_line(_REASONS[reasons[column]], places.of(column), shown, text_id)

    def _paragraph_line(self, passage: Passage, places: "_Places") -> str:
        location = passage.text.location
        added = sum(lines for _, lines in location.shifts)
        within = range(passage.lines.start + added, passage.lines.stop + added)
        place = places.of(passage.column, within) if location.runs_on else places.of(passage.column)
        words = phrases.beginning(passage.content, _SHOWN_LENGTH)
        self.paragraphs += 1
        self.paragraph_bytes += passage.dropped_bytes
        shown = {"copies": passage.others, "file": passage.text.file, "place": place, "text": words}
        self.most_repeated = heapq.nlargest(self._shown, [*self.most_repeated, shown], lambda x: x["copies"])
        return drop_file.paragraph_line(place, passage.others, words, passage.text_id, passage.keys)

    def _dropped_columns(self, own: slice) -> Numbers:
        return np.flatnonzero(self._matches.reasons[own])

    def _units(
        self, activity: str, columns_of: Callable[[slice], Numbers]
    ) -> Iterator[tuple[Unit, slice, "_Places"]]:
        lines = 0
        for unit, own in self._matches.by_unit():
            self._on_progress(activity, own.start / max(1, self._matches.texts))
            places = _Places(unit, columns_of(own), lines, partial(self._file_name, unit.source.root))
            lines = places.lines_after
            yield unit, own, places


class _Places:
    """Names the places of some of a unit's texts. Earlier units had so many `lines` of its first file."""

    def __init__(self, unit: Unit, columns: Numbers, lines: int, file_name: Callable[[str], str]) -> None:
        self._file_name = file_name
        self.columns = columns
        self.notes: Notes = unit.notes(columns)
        self._lines = unit.row(LINE)
        self._spans = unit.row(SPAN)
        self._lines_before = []
        for span, own in zip(unit.spans, self.notes.span_lines, strict=True):
            self._lines_before.append(lines if span.start else 0)
            lines = self._lines_before[-1] + own
        self.lines_after = lines

    def of(self, column: int, within: range = range(1)) -> str:
        row = int(self.columns.searchsorted(column))
        file = self._file_name(self.notes.files[row])
        detail = mask_keys(self.notes.details[row])
        if not self._lines[column] or detail.startswith("record"):
            return f"{file}, {detail}" if detail else file
        line = int(self._lines[column]) + self._lines_before[self._spans[column]]
        noun = "row" if format_of(file).kind in ("parquet", "arrow") else "line"
        first = line + within[0]
        numbers = f"lines {first}-{line + within[-1]}" if len(within) > 1 else f"{noun} {first}"
        return f"{file}, {detail}, {numbers}" if detail else f"{file}, {numbers}"


def _first_words(heads: Sequence[str]) -> Iterator[str]:
    """Shows only whole words, as a key that the end of a head has cut would not be recognised."""
    for first in range(0, len(heads), _SCANNED_AT_ONCE):
        some = heads[first : first + _SCANNED_AT_ONCE]
        has_keys = mask_keys(whole := "\n".join(some)) != whole
        for head in some:
            words = " ".join((mask_keys(head) if has_keys else head).split())
            if len(head) < HEAD_LENGTH and len(words) <= _SHOWN_LENGTH:
                yield words
            else:
                yield _LAST_WORD.sub("", words[:_SHOWN_LENGTH]).rstrip() + "…"
