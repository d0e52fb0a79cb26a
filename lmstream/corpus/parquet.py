"""Parquet and Arrow files: only the columns that are needed, a part at a time."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from itertools import accumulate
from typing import Any

from lmstream.corpus.conversations import ConversationParser
from lmstream.corpus.fields import no_such_field, text_of
from lmstream.corpus.records import (
    DAMAGED,
    LONGEST_RECORD,
    MOST_EXPANSION,
    NO_TEXT,
    OVER_LIMIT,
    UNDECODABLE,
    BadFileError,
    BadRecordError,
    BadText,
    Origin,
    ReadOptions,
    Record,
    Text,
    too_expansive,
    too_long,
)
from lmstream.corpus.storage import StoredFile, is_remote, retrying

_ROWS_AT_ONCE = 64
_READ_BYTES = 1 << 20
_LARGEST_REMOTE_STREAM = 1 << 30
_MOST_MEASURED = 16 * MOST_EXPANSION  # of what is over the limit; a bomb is not unpacked to its end


class ColumnFile:
    """A span of the file's bytes stands for the same share of its rows."""

    def __init__(self, stored: StoredFile, kind: str, reading: ReadOptions) -> None:
        self._name, self._size, self._reading = stored.file.name, stored.file.size, reading
        with _damage_named(kind):
            self._source = _Parquet(stored) if kind == "parquet" else _Arrow(stored)
            names = self._source.names
        self._kind = kind
        parser = reading.parser
        fields = parser.fields if parser else [reading.text_field]
        wanted = {field if field in names else field.partition(".")[0] for field in fields}
        self._columns = [name for name in names if name in wanted]
        # A shape may read one of several fields, and its complaint about a record should list them all.
        self._unread = dict.fromkeys(names) if parser else {}
        self._is_chat = isinstance(parser, ConversationParser) and parser.version >= 2
        if not self._columns:
            field, setting = next(iter(parser.columns.items())) if parser else (fields[0], "data.text_field")
            raise BadFileError(NO_TEXT, no_such_field(field, names, setting))

    def records(self, start: int, stop: int) -> Iterator[Record]:
        found: list[Record] = []
        try:
            found.extend(self._within_the_limit(start, stop))
        except BadFileError as error:
            if error.reason == OVER_LIMIT and self._reading.version >= 2:
                yield self._lost_rows(start, stop, error)
                return
            yield from found
            raise
        yield from found

    def _lost_rows(self, start: int, stop: int, error: BadFileError) -> BadText:
        """They count as they would in a file that is not compressed."""
        rows = size = 0
        with _damage_named(self._kind):
            for _, batch in self._source.parts(self._columns, start, stop, self._size):
                rows, size = rows + len(batch), size + batch.nbytes
                if size > _MOST_MEASURED:
                    break
        return replace(error.at(self._name, max(size, MOST_EXPANSION)), number=rows)

    def _within_the_limit(self, start: int, stop: int) -> Iterator[Record]:
        expanded = 0
        with _damage_named(self._kind):
            for (words, first), batch in self._source.parts(self._columns, start, stop, self._size):
                for number, values in enumerate(zip(*batch.columns, strict=True), first):
                    for record in self._records(zip(batch.schema.names, values, strict=True), words, number):
                        expanded += len(record.content) if isinstance(record, Text) else 0
                        if expanded > MOST_EXPANSION:
                            raise too_expansive()
                        yield record

    def _records(self, cells: Iterable[tuple[str, Any]], words: str, number: int) -> Iterator[Record]:
        place = f"{self._name}, {words} {number}"
        try:
            row = self._unread | {name: _plain(value, self._is_chat) for name, value in cells}
            if parser := self._reading.parser:
                yield from parser.examples(row, Origin(self._name, place, 0))
            elif len(content := text_of(row, self._reading.text_field)) > LONGEST_RECORD:
                raise too_long()
            else:
                yield Text(self._name, content)
        except BadRecordError as error:
            yield error.at(place, 0)


def _plain(value: Any, as_json: bool) -> Any:
    try:
        found = _as_json(value.as_py(maps_as_pydicts="lossy")) if as_json else value.as_py()
        return found.decode() if isinstance(found, bytes) else found
    except UnicodeDecodeError:
        raise BadRecordError(UNDECODABLE, "its text is not UTF-8") from None


def _as_json(value: Any) -> Any:
    """A column gives each object the keys of all the others, as nulls, and may have taken text for a date."""
    match value:
        case str():
            return value
        case dict():
            return {key: _as_json(each) for key, each in value.items() if each is not None}
        case list():
            return list(map(_as_json, value))
        case bytes():
            return value.decode()
        case Decimal():
            return float(value)
        case date() | time():
            return value.isoformat().removesuffix("T00:00:00")
    return value


# Where some rows begin, in words and as a number; and those rows.
Parts = Iterator[tuple[tuple[str, int], Any]]


class _Parquet:
    def __init__(self, stored: StoredFile) -> None:
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(stored, buffer_size=_READ_BYTES, pre_buffer=False)
        self.names = self._file.schema_arrow.names
        groups = (self._file.metadata.row_group(index).num_rows for index in range(self._file.num_row_groups))
        self._edges = [0, *accumulate(groups)]
        self._cursor: tuple[int, int, Any, Iterator[Any]] | None = (
            None  # a group, a row, its batch, the later ones
        )

    def parts(self, columns: list[str], start: int, stop: int, size: int) -> Parts:
        row, after = (self._edges[-1] * edge // size for edge in (start, stop))
        while row < after:
            first, values = self._batch_with(columns, row)
            taken = values.slice(row - first, after - row)
            yield ("row", row + 1), taken
            row += len(taken)

    def _batch_with(self, columns: list[str], row: int) -> tuple[int, Any]:
        """A row group can only be read from its start, so the place in it is kept."""
        group, cursor, self._cursor = bisect_right(self._edges, row) - 1, self._cursor, None
        if cursor is None or cursor[0] != group or cursor[1] > row:
            batches = self._file.iter_batches(_ROWS_AT_ONCE, [group], columns, use_threads=False)
            cursor = (group, self._edges[group], (), batches)
        _, first, values, batches = cursor
        while first + len(values) <= row:
            if (batch := next(batches, None)) is None:
                raise ValueError("a row group has fewer rows than it says")
            first, values = first + len(values), batch
        self._cursor = (group, first, values, batches)
        return first, values


class _Arrow:
    def __init__(self, stored: StoredFile) -> None:
        import pyarrow.ipc

        is_stream, remote = stored.at(0, 6) != b"ARROW1", is_remote(stored.location)
        if is_stream and remote and stored.file.size > _LARGEST_REMOTE_STREAM:
            raise BadFileError(
                OVER_LIMIT, "a remote Arrow stream has no index, and this one is over 1 GiB; use Parquet"
            )
        source = (
            stored
            if remote
            else retrying(stored.location, lambda: pyarrow.memory_map(stored.location), stored.on_progress)
        )
        reader = pyarrow.ipc.open_stream(source) if is_stream else pyarrow.ipc.open_file(source)
        self.names = reader.schema.names
        batches = list(reader) if is_stream else []  # views of the mapped file
        self._count = len(batches) if is_stream else reader.num_record_batches
        self._batch = batches.__getitem__ if is_stream else reader.get_batch

    def parts(self, columns: list[str], start: int, stop: int, size: int) -> Parts:
        for index in range(self._count * start // size, math.ceil(self._count * stop / size)):
            values = self._batch(index).select(columns)
            first, after = (
                len(values) * min(size, max(0, self._count * edge - index * size)) // size
                for edge in (start, stop)
            )
            taken = values.slice(first, after - first)
            values.validate()
            taken.validate(full=True)  # damaged offsets would be read as they are
            yield (f"batch {index + 1}, row", first + 1), taken


@contextmanager
def _damage_named(kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, IndexError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0][:120]
        raise BadFileError(DAMAGED, f"not a whole {kind.title()} file ({cause}); fetch it again") from None
