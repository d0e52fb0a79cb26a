"""Says which texts the blocks of a shard hold, and where in its file each text is."""

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest

from lmstream.data.texts.records import Example, Location, Text

# A part is the tokens of one text that lie together in one block. `offset` orders the parts of a text.
_PART = np.dtype([(name, "<i4") for name in ("row", "column", "length", "text", "offset")])
_TEXT = np.dtype([("key", "<u8"), *((name, "<i4") for name in ("section", "line", "record", "line_feeds"))])
_LONGEST_ID = 300  # characters; a longer one is some other field

Parts = NDArray[np.void]
Keys = NDArray[np.uint64]


class IndexedText(NamedTuple):
    """What a shard knows of one of its texts."""

    file: str
    location: Location
    line_feeds: int  # of a text whose lines run on in the file, and otherwise 0


def text_keys(texts: Iterable[Text]) -> Keys:
    """Identifies each text by its content and its place. No other text has a say, nor has the tokenizer."""
    return np.array([_key(text) for text in texts], np.uint64)


def _key(text: Text) -> int:
    location = text.location
    place = text.place if isinstance(text, Example) else location.line
    named = f"{text.file}\0{location.start} {location.skipped} {location.record}\0{place}\0{text.content}"
    return xxh3_64_intdigest(named.encode(errors="surrogatepass"))


def parts_of(
    rows: ArrayLike, columns: ArrayLike, lengths: ArrayLike, texts: ArrayLike, offsets: ArrayLike = 0
) -> Parts:
    parts = np.empty(np.size(rows), _PART)
    for name, values in zip(_PART.names or (), (rows, columns, lengths, texts, offsets), strict=True):
        parts[name] = values
    return parts


@dataclass(frozen=True)
class TextIndex:
    """The texts of a shard, and their parts in the order of the blocks.

    It stays compressed, as a window's worth is held in memory and seldom looked at. So each method takes
    time in proportion to the shard. It is empty for replayed text, and in a shard of an earlier release.
    """

    packed_texts: bytes = b""
    packed_parts: bytes = b""
    packed_notes: bytes = b""  # each section's file and start, and the rest of each text's location

    @classmethod
    def of(cls, texts: Sequence[Text], parts: Parts) -> Self:
        """`parts` refer to `texts` by index."""
        return cls._pack(text_keys(texts), [_indexed(text) for text in texts], parts)

    @classmethod
    def merged(cls, indexes: Sequence["TextIndex"], first_rows: Sequence[int]) -> Self:
        texts: list[IndexedText] = []
        parts = []
        for index, first_row in zip(indexes, first_rows, strict=True):
            parts.append(index.parts())
            parts[-1]["row"] += first_row
            parts[-1]["text"] += len(texts)
            texts += index.texts()
        return cls._pack(np.concatenate([each.keys() for each in indexes]), texts, np.concatenate(parts))

    @classmethod
    def parse(cls, stored: Sequence[str]) -> Self:
        return cls(*map(base64.b64decode, stored))

    def stored(self) -> list[str]:
        packed = (self.packed_texts, self.packed_parts, self.packed_notes)
        return [base64.b64encode(each).decode() for each in packed]

    def keys(self) -> Keys:
        """The `text_keys` of the texts."""
        return _unpack(self.packed_texts, _TEXT)["key"]

    def parts(self) -> Parts:
        return _unpack(self.packed_parts, _PART)

    def rows_holding(self, keys: ArrayLike) -> NDArray[np.int32]:
        """The blocks, in order, that hold any token of a text with one of these keys."""
        parts = self.parts()
        is_meant = np.isin(self.keys(), np.asarray(keys, np.uint64))
        return np.unique(parts["row"][is_meant[parts["text"]]])

    def texts(self, numbers: Iterable[int] | None = None) -> list[IndexedText]:
        """The texts with these numbers, or all."""
        if not self.packed_notes:
            return []
        table = _unpack(self.packed_texts, _TEXT)
        sections, ids, shifts = json.loads(zlib.decompress(self.packed_notes))
        found = []
        for number in range(len(table)) if numbers is None else numbers:
            _, section, line, record, line_feeds = table[number].tolist()
            file, start, runs_on, skipped = sections[section]
            own_shifts = tuple(map(tuple, shifts.get(str(number), ())))
            location = Location(line, start, ids[number], runs_on, own_shifts, skipped, record)
            found.append(IndexedText(file, location, line_feeds))
        return found

    def moved_right(self, columns: int) -> "TextIndex":
        """The index for the same blocks with so many tokens put before each."""
        parts = self.parts()
        parts["column"] += columns
        return TextIndex(self.packed_texts, _pack(parts), self.packed_notes)

    @classmethod
    def _pack(cls, keys: Keys, texts: Sequence[IndexedText], parts: Parts) -> Self:
        sections: dict[tuple[str, int, bool, int], int] = {}
        locations = [text.location for text in texts]
        table = np.empty(len(texts), _TEXT)
        table["key"] = keys
        table["section"] = [
            sections.setdefault((file, location.start, location.runs_on, location.skipped), len(sections))
            for file, location, _ in texts
        ]
        table["line"] = [each.line for each in locations]
        table["record"] = [each.record for each in locations]
        table["line_feeds"] = [text.line_feeds for text in texts]
        ids = [each.id if each.id is None or len(str(each.id)) <= _LONGEST_ID else None for each in locations]
        shifts = {number: each.shifts for number, each in enumerate(locations) if each.shifts}
        notes = zlib.compress(json.dumps([list(sections), ids, shifts]).encode(), 1)
        return cls(_pack(table), _pack(parts), notes)


def _indexed(text: Text) -> IndexedText:
    return IndexedText(text.file, text.location, text.content.count("\n") if text.location.runs_on else 0)


def _pack(table: NDArray[Any]) -> bytes:
    """Puts the rows' first bytes first, and so on, as numbers that are alike then compress well."""
    return zlib.compress(table.view(np.uint8).reshape(-1, table.itemsize).T.tobytes(), 1)


def _unpack(packed: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    flat = np.frombuffer(zlib.decompress(packed) if packed else b"", np.uint8)
    return flat.reshape(dtype.itemsize, -1).T.copy().view(dtype).ravel()
