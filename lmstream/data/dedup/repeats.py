"""Finds the paragraphs that recur in many of the kept texts, by sorting the keys that the units stored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream.base.config.conditions import fill_template
from lmstream.base.progress import ProgressCallback
from lmstream.data.dedup.hashing import ID, Unit
from lmstream.data.dedup.matching import KEPT, Matches, Numbers, key_ranges
from lmstream.data.dedup.signatures import Hashes
from lmstream.data.texts.cutting import passages
from lmstream.data.texts.paragraphs import Paragraphs
from lmstream.data.texts.records import Text

# A paragraph is repeated if a tenth of the texts have it, within these bounds. Manuals and papers share a
# sentence among a few of their texts by nature.
_FEWEST_TEXTS, _ENOUGH_TEXTS = 3, 20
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
    """The keys of the repeated paragraphs, in the order of the texts that keep them."""

    def __init__(self, matches: Matches, on_progress: ProgressCallback) -> None:
        self._matches = matches
        self._on_progress = on_progress
        least = np.clip(matches.totals(KEPT)[0] // 10, _FEWEST_TEXTS, _ENOUGH_TEXTS)
        stored = sum(len(unit.paragraphs()[0]) for unit, _ in matches.by_unit())
        ranges = key_ranges(stored, matches.keys_at_once // 2)
        found = []
        for done, (low, high) in enumerate(ranges):
            on_progress("finding paragraphs", done / len(ranges))
            # A unit is tallied by itself first, so that a header of every text does not fill the memory.
            tally = _Tally.join([self._tally(unit, own, low, high) for unit, own in matches.by_unit()])
            found.append(tally.part(tally.texts >= least))
        tally = _Tally.join(found)
        keepers = matches.numbers(tally.ranks)
        order = np.argsort(keepers, kind="stable")
        self._tallied = tally.part(order)
        self._keepers = keepers[order]

    def passages(self, unit: Unit, own: slice) -> Iterator[Passage]:
        """Reads those of a unit's texts again that keep a paragraph."""
        first, stop = np.searchsorted(self._keepers, [own.start, own.stop])
        columns = np.unique(self._keepers[first:stop]) - own.start
        template = unit.source.options.selection.template if unit.source.options.selection else None
        ids = unit.row(ID)[columns].tolist() if len(columns) else []
        texts = unit.texts_at(columns, self._on_progress)
        for column, text_id, text in zip(columns.tolist(), ids, texts, strict=True):
            number = own.start + column
            kept = self._tallied.part(slice(*np.searchsorted(self._keepers, [number, number + 1])))
            counts = dict(zip(kept.keys.tolist(), kept.texts.tolist(), strict=True))
            yield from _passages(text, text_id, column, counts, template or "")

    def _tally(self, unit: Unit, own: slice, low: np.uint64, high: np.uint64) -> "_Tally":
        keys, columns = unit.paragraphs()
        part = slice(np.searchsorted(keys, low), np.searchsorted(keys, high, "right"))
        numbers = own.start + columns[part].astype(np.int64)
        every = _Tally(keys[part], np.ones(len(numbers), np.int64), self._matches.ranks(numbers))
        return every.part(self._matches.reasons[numbers] == KEPT).merged()


class _Tally(NamedTuple):
    """For each key: the number of texts that have it, and the best of their ranks."""

    keys: Hashes
    texts: Numbers
    ranks: Numbers

    @classmethod
    def join(cls, tallies: list["_Tally"]) -> "_Tally":
        """Empties the list, to free its memory."""
        joined = cls(*(np.concatenate(each) for each in zip(*tallies, strict=True)))
        tallies.clear()
        joined = joined.part(np.argsort(joined.keys))
        return joined.merged()

    def part(self, chosen: slice | Numbers | NDArray[np.bool_]) -> "_Tally":
        return _Tally(self.keys[chosen], self.texts[chosen], self.ranks[chosen])

    def merged(self) -> "_Tally":
        """The keys must be sorted."""
        is_first = np.ones(len(self.keys), bool)
        is_first[1:] = self.keys[1:] != self.keys[:-1]
        if is_first.all():
            return self
        firsts = np.flatnonzero(is_first)
        texts = np.add.reduceat(self.texts, firsts)
        return _Tally(self.keys[firsts], texts, np.minimum.reduceat(self.ranks, firsts))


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
