"""Finds the places in a drop list that take nothing out, such as a line past the end of its file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

from lmstream.base import phrases
from lmstream.base.progress import ProgressCallback
from lmstream.data.builder import ShardBuilder, is_excluded_file
from lmstream.data.files.storage import FileLostError
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.drop_file import Place, as_listed
from lmstream.data.texts.drop_list import DropList
from lmstream.data.texts.records import SpanPlace, Text
from lmstream.data.texts.selection import Selection


def idle_place_warnings(
    drop: DropList | None, builders: Sequence[ShardBuilder], on_progress: ProgressCallback, most_bytes: float
) -> list[str]:
    """Reads the files that the list names parts of, but of each source at most so many stored bytes."""
    if not (drop and drop.places):
        return []
    idle = sorted(place for each in builders for place in _idle_places(drop, each, on_progress, most_bytes))
    heading = "data.drop: these entries name no text, and take nothing out:"
    return ["\n  ".join([heading, *phrases.first_few(list(map(str, idle)))])] if idle else []


def _idle_places(
    drop: DropList, builder: ShardBuilder, on_progress: ProgressCallback, most_bytes: float
) -> set[Place]:
    own = builder.options.selection
    unchosen = Selection(template=own.template if own else None)
    selection = replace(unchosen, drop=drop)
    options = replace(builder.options, selection=unchosen)
    reader = PieceReader(builder.root, options, builder.plan.piece_bytes, on_progress)
    unmatched = drop.parts_by_file(builder.root)
    opened = set[str]()
    with closing(reader.extractor):
        for span in builder.plan.spans_of(lambda name: as_listed(name) in unmatched):
            places = unmatched[name := as_listed(span.file.name)]
            opened.add(name)
            if not places:
                continue
            if most_bytes <= 0 or is_excluded_file(span.file.name, own):
                places.clear()  # they may lie in what is not read
                continue
            on_progress("checking data.drop", span.start / max(1, span.file.size))
            most_bytes -= span.stop - span.start
            at = SpanPlace(builder.root, span.start, cache(partial(reader.lines_before, span.file)))
            try:
                for record in reader.records((span,)):
                    places -= selection.places_of(record, at) if isinstance(record, Text) else set()
            except FileLostError:
                places.clear()
    return {place for name in opened for place in unmatched[name]}
