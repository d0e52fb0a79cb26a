"""Finds the places of a drop list that a text lies in, however many its file has."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lmstream.data.texts.drop_file import Place
from lmstream.data.texts.records import Example, SpanPlace, Text


def has_lines(text: Text) -> bool:
    """Whether lines can be cut out of it. A document's lines are those of its extracted text."""
    return not isinstance(text, Example) and (text.location.runs_on or not text.location.line)


class FilePlaces:
    """The places that a list names in one file."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._by_id = defaultdict[str, list[Place]](list)  # the whole file has the empty id
        numbered = defaultdict[tuple[bool, int], list[Place]](list)
        for place in places:
            if place.first:
                numbered[place.by_record, place.from_byte].append(place)
            else:
                self._by_id[place.id].append(place)
        self._ranges = {key: _Ranges(own) for key, own in numbered.items()}
        self.has_numbers = bool(numbered)

    def of(self, text: Text, span: SpanPlace) -> Iterator[tuple[Place, range | None]]:
        """Yields each place with its lines, from 0 at the text's first, or with None for the whole text."""
        location = text.location
        for own_id in {"", str(location.id)} if location.id is not None else [""]:
            yield from ((place, None) for place in self._by_id.get(own_id, ()))
        if records := self._ranges.get((True, location.skipped)):
            yield from ((place, None) for place in records.overlapping(location.record, location.record))
        for from_byte in {0, location.start + location.skipped}:
            if not (lines := self._ranges.get((False, from_byte))):
                continue
            first = (location.line or 1) + (0 if from_byte else span.lines_before(location.start))
            if has_lines(text):
                for place in lines.overlapping(first, first + text.content.count("\n")):
                    yield place, range(max(0, place.first - first), place.last + 1 - first)
            else:
                yield from ((place, None) for place in lines.overlapping(first, first))


class _Ranges:
    def __init__(self, places: Sequence[Place]) -> None:
        self._places = sorted(places, key=lambda place: place.first)
        self._firsts = [place.first for place in self._places]
        self._reached = list(accumulate((place.last for place in self._places), max))

    def overlapping(self, first: int, last: int) -> list[Place]:
        near = self._places[bisect_left(self._reached, first) : bisect_right(self._firsts, last)]
        return [place for place in near if place.last >= first]
