"""Finds the texts of a corpus that hold keys or tokens. Only places and kinds are kept, never a key."""

import hashlib
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any, NamedTuple

from lmstream.base.imports import installed_version, source_digest
from lmstream.base.key_scan import find_keys, mask_keys
from lmstream.data.block_texts import LineFinder, NamedText, joined
from lmstream.data.builder import ShardBuilder
from lmstream.data.file_names import FileNamer
from lmstream.data.files.plan import Piece
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import Example, Location, Record, Text

_NOT_LEARNED = ("file", "place", "id", "location", "content")


class KeyInText(NamedTuple):
    """A key in one of several texts. Its lines count from 0, at the start of that text."""

    text: int
    first_line: int
    last_line: int
    kind: str


class KeyPlace(NamedTuple):
    """The lines or the record that hold a key, and its kind."""

    text: NamedText
    kind: str


def keys_in(texts: Sequence[Text]) -> Iterator[KeyInText]:
    """Searches the texts as one. That is faster, and finds a private key whose lines are separate texts."""
    contents = [_all_words(text) for text in texts]
    whole = "\n".join(contents)
    starts = list(accumulate((len(each) + 1 for each in contents), initial=0))
    counted, line = 0, 0
    for key in find_keys(whole):
        if not key.is_certain:
            continue
        stop = key.start + len(whole[key.start : key.stop].rstrip())
        for text in range(bisect_right(starts, key.start) - 1, bisect_right(starts, stop - 1)):
            if counted < starts[text]:
                counted, line = starts[text], 0
            start = max(key.start, starts[text])
            counted, line = start, line + whole.count("\n", counted, start)
            more = whole.count("\n", start, min(stop, starts[text + 1] - 1))
            yield KeyInText(text, line, line + more, key.kind)


class KeySearch:
    """Searches each piece as its builder reads it, and keeps the result in the cache, beside its shard."""

    def __init__(self, builder: ShardBuilder, file_name: FileNamer) -> None:
        self._file_name = file_name
        self._builder = builder
        self._reader = PieceReader(
            builder.root, builder.options, builder.plan.piece_bytes, builder.on_progress
        )
        self._lines = LineFinder(builder, builder.on_progress)
        self._rules = f"{installed_version('kingfisher-secret-scanner')} {source_digest('base')}"
        builder.on_read = self._search

    def close(self) -> None:
        self._reader.extractor.close()

    def places_in(self, index: int) -> list[KeyPlace]:
        """Call the builder's `get` for that piece first."""
        key, piece = self._builder.key(index), self._builder.plan.piece(index)
        cache, cache_key = self._builder.cache, self._cache_key(key)
        if not (found := cache.find_text(cache_key)):  # a run builds its shards without a search
            cache.store_text(cache_key, found := _findings_of(self._reader.records_by_span(piece)))
        places: list[KeyPlace] = []
        for file, location, first, last, kind in json.loads(found):
            named = self._lines.name(file, Location(*location), (first, last))
            place = KeyPlace(replace(named, file=self._file_name(self._builder.root, file)), kind)
            if places and places[-1].kind == kind:
                neighbours = [places.pop().text, place.text]
                places += [KeyPlace(each, kind) for each in dict.fromkeys(joined(neighbours))]
            else:
                places.append(place)
        return places

    def _search(self, key: str, piece: Piece, records: list[list[Record]]) -> None:
        self._builder.cache.store_text(self._cache_key(key), _findings_of(records))

    def _cache_key(self, shard_key: str) -> str:
        return hashlib.sha256(f"keys {shard_key} {self._rules}".encode()).hexdigest()


def _findings_of(records: list[list[Record]]) -> bytes:
    texts = [each for own in records for each in own if isinstance(each, Text)]
    found = [
        (texts[number].file, _without_key(texts[number].location), *lines_and_kind)
        for number, *lines_and_kind in keys_in(texts)
    ]
    return json.dumps(found).encode()


def _without_key(location: Location) -> Location:
    """A web page's id is its address, which may hold a key too."""
    return location._replace(id=mask_keys(location.id)) if isinstance(location.id, str) else location


def _all_words(text: Text) -> str:
    """An example has more that a model learns than its content, such as a tool call's arguments."""
    if not isinstance(text, Example):
        return text.content
    others = (getattr(text, each.name) for each in fields(text) if each.name not in _NOT_LEARNED)
    return "\n".join([text.content, *_strings_in(list(others))])


def _strings_in(value: Any, name: str = "") -> Iterator[str]:
    """Each comes after its name, as some rules know a key only by the name that it is given."""
    if isinstance(value, str):
        yield f"{name}= {value}"
    elif isinstance(value, dict):
        for name, each in value.items():
            yield from _strings_in(each, name)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _strings_in(each, name)
