"""Names the texts of a block by their file and line, row or record, in the form that data.drop takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.base import phrases
from lmstream.base.progress import ProgressCallback
from lmstream.data.builder import ShardBuilder
from lmstream.data.file_names import file_namer
from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import FileLostError, is_remote, locate
from lmstream.data.formats.reader import PieceReader
from lmstream.data.shard import Shard, block_at
from lmstream.data.text_index import IndexedText, Parts
from lmstream.data.texts.drop_file import as_listed
from lmstream.data.texts.records import BadFileError, Location
from lmstream.data.tokenizer.tokenizer import Tokenizer

_MOST_REMOTE_BYTES = 1 << 28  # that are fetched only to count their lines
_LONGEST_ID = 300


@dataclass(frozen=True)
class NamedText:
    """A text, or those of its lines that lie in some tokens of a block."""

    file: str
    line: int | None = None  # or a table's row; None for a whole document
    last_line: int | None = None
    id: str | int | None = None
    from_byte: int | None = None  # where the lines count from, if those before it were not counted
    start: int | None = None  # its tokens in the block; None in a shard without an index
    stop: int | None = None
    peak: bool = False  # it holds the tokens whose loss stands out
    record: int | None = None  # in a file whose records may have the same line, this is what names it
    last_record: int | None = None

    @property
    def numbers(self) -> tuple[int, int] | None:
        """The first and the last of the records or lines that name it."""
        first, last = (self.record, self.last_record) if self.record else (self.line, self.last_line)
        return (first, last or first) if first else None

    @property
    def place(self) -> str:
        file = as_listed(self.file)
        if not self.numbers:
            return file if self.id is None else f"{file}, id {_shown_id(self.id)}"
        is_table = format_of(self.file).kind in ("parquet", "arrow")
        unit = "record" if self.record else "row" if is_table else "line"
        first, last = self.numbers
        lines = f"{unit} {first}" if first == last else f"{unit}s {first}-{last}"
        return f"{file}, {lines}" + (f" counting from byte {self.from_byte}" if self.from_byte else "")

    def __str__(self) -> str:
        remarks = []
        if self.record and (self.line or 1) > 1:
            remarks.append(f"line {self.line}")
        if self.numbers and self.id is not None:
            remarks.append(f"id {_shown_id(self.id)}")
        return f"{self.place}: {', '.join(remarks)}" if remarks else self.place


def _shown_id(own: object) -> str:
    return as_listed(phrases.excerpt(str(own), _LONGEST_ID))


def joined(texts: Sequence[NamedText]) -> list[NamedText]:
    """Makes one range of neighbours whose lines or records follow each other, for a shorter list."""
    found: list[NamedText] = []
    for text in texts:
        last = found[-1] if found else None
        is_alike = last and (last.file, last.from_byte, last.peak) == (text.file, text.from_byte, text.peak)
        if (
            last
            and is_alike
            and text.numbers
            and last.numbers
            and 0 <= text.numbers[0] - last.numbers[1] <= 1
        ):
            found[-1] = replace(
                last, last_line=text.last_line, last_record=text.last_record, id=None, stop=text.stop
            )
        else:
            found.append(text)
    return found


class LineFinder:
    """Turns a `Location`, which counts from the start of its piece, into a line of the whole file."""

    def __init__(
        self, builder: ShardBuilder, on_progress: ProgressCallback, most_bytes: float = math.inf
    ) -> None:
        """It reads no more than `most_bytes` of a file. Past those, lines count from their piece."""
        self._root = builder.root
        self._reader = PieceReader(builder.root, builder.options, builder.plan.piece_bytes, on_progress)
        self._file_named = cache(builder.plan.file_named)
        self._most_bytes = most_bytes

    def name(self, file: str, location: Location, line_feeds: tuple[int, int] = (0, 0)) -> NamedText:
        """Names what lies from after the first number of the text's line feeds to after the second."""
        if number := location.record:
            line, last_line = (_line_after(location, each) or None for each in line_feeds)
            appended_at = location.skipped or None
            return NamedText(
                file, line, last_line, location.id, appended_at, record=number, last_record=number
            )
        if not location.line:
            return NamedText(file, id=location.id)
        before = self._lines_before(file, location)
        first, last = (_line_after(location, each) + (before or 0) for each in line_feeds)
        from_byte = location.start + location.skipped if before is None else None
        return NamedText(file, first, last, location.id, from_byte)

    def _lines_before(self, name: str, location: Location) -> int | None:
        if not (size := location.start + location.skipped):
            return 0
        most = _MOST_REMOTE_BYTES if is_remote(locate(self._root, name)) else math.inf
        # A portable shard names files that the run does not have.
        if size > min(most, self._most_bytes) or not (file := self._file_named(name, location.skipped)):
            return None
        try:
            return self._reader.lines_before(file, location.start)
        except (FileLostError, BadFileError):
            return None


def _line_after(location: Location, line_feeds: int) -> int:
    if not location.runs_on:
        return location.line
    shift = sum(lines for after, lines in location.shifts if after <= line_feeds)
    return location.line + max(0, line_feeds + shift)


class TextNamer:
    """Names the texts of blocks that come from the sources of these builders."""

    def __init__(
        self,
        builders: Sequence[ShardBuilder],
        tokenizer: Tokenizer,
        on_progress: ProgressCallback,
        most_bytes: float = math.inf,
        in_order: bool = True,
    ) -> None:
        """`in_order` is false if the tokens within a part may be rearranged, as by data.fim."""
        self._builders = builders
        self._finders = [LineFinder(each, on_progress, most_bytes) for each in builders]
        self._file_name = file_namer([(each.root, each.plan.has_file) for each in builders])
        self._tokenizer = tokenizer
        self._in_order = in_order
        self._line_feeds = np.full(tokenizer.size, -1)  # of each token, once it has been decoded

    def texts_in(self, shard: Shard, row: int, source: int, peak: range = range(0)) -> list[NamedText]:
        """In the block's order. Running text is split where `peak`, a range of tokens, begins and ends."""
        parts = shard.index.parts()
        if not len(own := parts[parts["row"] == row]):
            return [NamedText(file) for file in shard.sources_of(row)]
        found = []
        for part, text in zip(own, shard.index.texts(own["text"].tolist()), strict=True):
            file = self._file_name(self._builders[source].root, text.file)
            for tokens, line_feeds in self._stretches(shard, parts, part, text, peak):
                named = self._finders[source].name(text.file, text.location, line_feeds)
                shared = len(range(max(tokens.start, peak.start), min(tokens.stop, peak.stop)))
                is_peak = 2 * shared >= max(1, min(len(tokens), len(peak)))
                found.append(replace(named, file=file, start=tokens.start, stop=tokens.stop, peak=is_peak))
        return found

    def _stretches(
        self, shard: Shard, parts: Parts, part: Any, text: IndexedText, peak: range
    ) -> Iterator[tuple[range, tuple[int, int]]]:
        """Yields the columns of a part's stretches, with the text's line feeds before each one's two ends."""
        columns = range(int(part["column"]), int(part["column"] + part["length"]))
        if not (text.line_feeds and self._keeps_line_feeds):
            yield columns, (0, text.line_feeds)
            return
        earlier = parts[(parts["text"] == part["text"]) & (parts["offset"] < part["offset"])]
        before = int(self._count_line_feeds(_tokens_of(shard, earlier)).sum()) if len(earlier) else 0
        tokens = block_at(shard.arrays, part["row"])["tokens"][columns.start : columns.stop]
        counts = self._count_line_feeds(tokens)
        lines = (before + np.cumsum(counts) - counts).tolist()  # the line feeds before each token
        in_peak = [line for column, line in zip(columns, lines, strict=True) if column in peak]
        chosen = self._lines_of_peak(lines, in_peak) if self._in_order else set()
        start = 0
        for _, stretch in groupby(lines, chosen.__contains__):
            stop = start + len(list(stretch))
            content = self._tokenizer.decode(tokens[start:stop].tolist(), special=False)
            first = lines[start] + content[: len(content) - len(content.lstrip())].count("\n")
            last = lines[start] + content.rstrip().count("\n")
            if content.strip():
                yield columns[start:stop], (min(first, last), last)
            start = stop

    @staticmethod
    def _lines_of_peak(lines: Sequence[int], in_peak: Sequence[int]) -> set[int]:
        """The lines that lie mostly in the peak, or hold most of it."""
        return {
            each for each in set(in_peak) if 2 * in_peak.count(each) >= min(lines.count(each), len(in_peak))
        }

    def _count_line_feeds(self, tokens: NDArray[Any]) -> NDArray[Any]:
        if new := np.unique(tokens[self._line_feeds[tokens] < 0]).tolist():
            self._line_feeds[new] = [each.count("\n") for each in self._tokenizer.decode_each(new)]
        return np.asarray(self._line_feeds[tokens])

    @cached_property
    def _keeps_line_feeds(self) -> bool:
        """BERT's tokenizer does not. A block is then named by all the lines of its text in the piece."""
        return int(self._count_line_feeds(np.array(self._tokenizer.plain_ids("a\n\nb\nc"))).sum()) == 3


def _tokens_of(shard: Shard, parts: Parts) -> NDArray[Any]:
    blocks = shard.arrays["tokens"][parts["row"]]
    offsets = np.arange(blocks.shape[1]) - parts["column"][:, None]
    return np.asarray(blocks[(offsets >= 0) & (offsets < parts["length"][:, None])])
