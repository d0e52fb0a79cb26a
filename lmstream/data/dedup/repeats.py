"""Chooses the text that keeps each repeated paragraph, and finds the paragraph's lines in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmstream.base.config.conditions import fill_template
from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup.hashing import ID, Unit
from lmstream.data.dedup.matching import KEPT, Matches, Numbers
from lmstream.data.texts.cutting import passages
from lmstream.data.texts.paragraphs import Paragraphs
from lmstream.data.texts.records import Text

_TELLING_LENGTH = 20  # characters, from which a part of data.template is recognised within a line
_FIELD = "\0"


class Passage(NamedTuple):
    """Neighbouring repeated paragraphs, in the text that keeps them."""

    text: Text
    text_id: int
    column: int  # of its text, in the unit
    lines: range  # of the text, from 0
    content: str
    keys: list[int]
    others: int  # the most texts that lose one of the paragraphs
    dropped_bytes: int  # in those together; an estimate


class Repeats:
    """The frequent paragraphs that more than one kept text has, in the order of the texts that keep them."""

    def __init__(self, matches: Matches, on_progress: ProgressCallback) -> None:
        self._on_progress = on_progress
        keys = matches.frequent.keys
        counts = np.zeros(len(keys), np.int64)
        ranks = np.full(len(keys), np.iinfo(np.int64).max)
        for unit, own in matches.by_unit():
            on_progress("choosing paragraphs", own.start / max(1, matches.texts))
            rows, places = matches.frequent.within(unit)
            numbers = own.start + unit.paragraphs().columns(rows)
            is_kept = matches.reasons[numbers] == KEPT
            np.add.at(counts, places[is_kept], 1)
            np.minimum.at(ranks, places[is_kept], matches.ranks(numbers[is_kept]))
        keepers = matches.numbers(ranks)
        order = np.argsort(keepers)
        order = order[counts[order] > 1]
        self._keys = keys[order]
        self._counts = counts[order]
        self._keepers = keepers[order]

    def keeping_columns(self, own: slice) -> Numbers:
        """Those of a unit's texts that keep a paragraph."""
        first, stop = np.searchsorted(self._keepers, [own.start, own.stop])
        return np.asarray(np.unique(self._keepers[first:stop]) - own.start)

    def passages(self, unit: Unit, own: slice) -> Iterator[Passage]:
        """Reads those of a unit's texts again that keep a paragraph."""
        columns = self.keeping_columns(own)
        template = unit.source.options.selection.template if unit.source.options.selection else None
        ids = unit.row(ID)[columns].tolist() if len(columns) else []
        texts = unit.texts_at(columns, self._on_progress)
        for column, text_id, text in zip(columns.tolist(), ids, texts, strict=True):
            number = own.start + column
            kept = slice(*np.searchsorted(self._keepers, [number, number + 1]))
            counts = dict(zip(self._keys[kept].tolist(), self._counts[kept].tolist(), strict=True))
            yield from _passages(text, text_id, column, counts, template or "")


def _passages(
    text: Text, text_id: int, column: int, counts: dict[int, int], template: str
) -> Iterator[Passage]:
    lines = text.content.split("\n")
    paragraphs = Paragraphs.of([text.content])
    others = np.zeros(len(lines), np.int64)
    ranges: dict[int, range] = {}
    for row in np.argsort(paragraphs.firsts, kind="stable").tolist():
        key = int(paragraphs.keys[row])
        own = slice(int(paragraphs.firsts[row]), int(paragraphs.stops[row]))
        if key in counts and key not in ranges and not (template and _has_part_of(template, lines[own])):
            ranges[key] = range(own.start, own.stop)
            others[own] = others[own].clip(counts[key] - 1)
    keys = list(ranges)
    starts = [each.start for each in ranges.values()]
    for passage in passages(lines, ranges.values()):
        own = slice(passage.start, passage.stop)
        size = int(others[own] @ [len(line.encode()) + 1 for line in lines[own]])
        listed = keys[slice(*np.searchsorted(starts, [passage.start, passage.stop]))]
        content = "\n".join(lines[own])
        yield Passage(text, text_id, column, passage, content, listed, int(others[own].max()), size)


def _has_part_of(template: str, lines: Sequence[str]) -> bool:
    """What data.template adds recurs in every text, and is meant to."""
    for template_line in fill_template(template, lambda _: _FIELD).split("\n"):
        parts = [each.strip() for each in template_line.split(_FIELD)]
        telling = [each for each in parts if len(each) >= _TELLING_LENGTH]
        for line in map(str.strip, lines):
            is_at_an_end = (parts[0] and line.startswith(parts[0])) or (
                parts[-1] and line.endswith(parts[-1])
            )
            if is_at_an_end or any(each in line for each in telling):
                return True
    return False
