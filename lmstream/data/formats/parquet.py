"""Reads Parquet and Arrow files a batch at a time, and only the columns that are needed."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, time
from decimal import Decimal
from itertools import accumulate
from typing import Any

from lmstream.data.files.storage import StoredFile, is_remote, retrying
from lmstream.data.texts.conversations import ConversationParser
from lmstream.data.texts.fields import no_such_field, parse_record
from lmstream.data.texts.records import (
    MAX_EXPANSION,
    MAX_RECORD_CHARS,
    BadFileError,
    BadRecordError,
    BadText,
    Location,
    Origin,
    ReadOptions,
    Reason,
    Record,
    Text,
    expands_too_much,
    too_long,
)

_BATCH_ROWS = 64
_READ_BYTES = 1 << 20
_MAX_REMOTE_STREAM = 1 << 30
_MAX_MEASURED = 16 * MAX_EXPANSION  # of rejected rows, so that a decompression bomb is not unpacked in full


class ColumnFile:
    """A Parquet or Arrow file. A span of its bytes is mapped to the same fraction of its rows."""

    def __init__(self, stored: StoredFile, kind: str, options: ReadOptions) -> None:
        self._name, self._size, self._options = stored.file.name, stored.file.size, options
        with _as_bad_file(kind):
            self._source = _Parquet(stored) if kind == "parquet" else _Arrow(stored)
            names = self._source.names
        self._kind = kind
        parser = options.parser
        fields = [*(parser.fields if parser else options.text_columns), *options.tested_columns]
        fields += options.optional_columns
        wanted = {field if field in names else field.partition(".")[0] for field in fields}
        self._columns = [name for name in names if name in wanted]
        # A parser's error about a record lists its fields, so the unread columns are included as None.
        self._unread = dict.fromkeys(names) if parser else {}
        self._is_chat = isinstance(parser, ConversationParser)
        needed = options.tested_columns | ({} if parser else options.text_columns)
        missing = {
            field: why for field, why in needed.items() if not {field, field.partition(".")[0]} & set(names)
        }
        if missing or not self._columns:
            field, setting = next(iter((missing or (parser.columns if parser else {})).items()))
            raise BadFileError(Reason.NO_TEXT, no_such_field(field, names, setting))

    def records(self, start: int, stop: int) -> Iterator[Record]:
        found: list[Record] = []
        try:
            found.extend(self._within_the_limit(start, stop))
        except BadFileError as error:
            if error.reason != Reason.OVER_LIMIT:
                yield from found
                raise
            found = [self._lost_rows(start, stop, error)]
        yield from found

    def rows_before(self, batch: int) -> int:
        """What a row's `Location` leaves uncounted, given its `start`."""
        with _as_bad_file(self._kind):
            return self._source.rows_before(batch) if isinstance(self._source, _Arrow) else 0

    def _lost_rows(self, start: int, stop: int, error: BadFileError) -> BadText:
        """Counts the rows of a span that is over the limit, as an uncompressed file would count them."""
        rows = size = 0
        with _as_bad_file(self._kind):
            for *_, batch in self._source.batches_in(self._columns, start, stop, self._size):
                rows, size = rows + len(batch), size + batch.nbytes
                if size > _MAX_MEASURED:
                    break
        return replace(error.at(self._name, max(size, MAX_EXPANSION)), number=rows)

    def _within_the_limit(self, start: int, stop: int) -> Iterator[Record]:
        expanded = 0
        with _as_bad_file(self._kind):
            for label, first, batch in self._source.batches_in(self._columns, start, stop, self._size):
                for number, values in enumerate(zip(*batch.columns, strict=True), first.line):
                    cells = zip(batch.schema.names, values, strict=True)
                    for record in self._records(cells, label, Location(number, first.start)):
                        expanded += len(record.content) if isinstance(record, Text) else 0
                        if expanded > MAX_EXPANSION:
                            raise expands_too_much()
                        yield record

    def _records(self, cells: Iterable[tuple[str, Any]], label: str, location: Location) -> Iterator[Record]:
        place = f"{self._name}, {label} {location.line}"
        try:
            row = self._unread | {name: _to_python(value, self._is_chat) for name, value in cells}
            row = self._options.with_path(row, self._name)
            for record in parse_record(row, self._options, Origin(self._name, place, 0, location)):
                if type(record) is Text and len(record.content) > MAX_RECORD_CHARS:
                    raise too_long()
                yield record
        except BadRecordError as error:
            is_chosen = error.reason == Reason.OUTSIDE_WHERE
            yield error.at(
                place,
                sum(len(str(value).encode(errors="replace")) for value in row.values()) if is_chosen else 0,
            )


def _to_python(value: Any, as_json: bool) -> Any:
    try:
        found = _as_json(value.as_py(maps_as_pydicts="lossy")) if as_json else value.as_py()
        return found.decode() if isinstance(found, bytes) else found
    except UnicodeDecodeError:
        raise BadRecordError(Reason.UNDECODABLE, "its text is not UTF-8") from None


def _as_json(value: Any) -> Any:
    """Restores a value's JSON form. Arrow adds other rows' keys as nulls, and may have made text a date."""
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


# Batches of rows, each with a label for messages, such as "row", and the location of its first row.
_Batches = Iterator[tuple[str, Location, Any]]


class _Parquet:
    def __init__(self, stored: StoredFile) -> None:
        import pyarrow.parquet

        self._file = pyarrow.parquet.ParquetFile(stored, buffer_size=_READ_BYTES, pre_buffer=False)
        self.names = self._file.schema_arrow.names
        groups = (self._file.metadata.row_group(index).num_rows for index in range(self._file.num_row_groups))
        self._group_starts = [0, *accumulate(groups)]
        # A row group can only be read from its start, so keep the place: group, row, batch, later batches.
        self._cursor: tuple[int, int, Any, Iterator[Any]] | None = None

    def batches_in(self, columns: list[str], start: int, stop: int, size: int) -> _Batches:
        row, after = (self._group_starts[-1] * edge // size for edge in (start, stop))
        while row < after:
            first, values = self._batch_with(columns, row)
            taken = values.slice(row - first, after - row)
            yield "row", Location(row + 1), taken
            row += len(taken)

    def _batch_with(self, columns: list[str], row: int) -> tuple[int, Any]:
        """Returns the index of the first row of the batch that holds `row`, and that batch."""
        group, cursor, self._cursor = bisect_right(self._group_starts, row) - 1, self._cursor, None
        if cursor is None or cursor[0] != group or cursor[1] > row:
            batches = self._file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
            cursor = (group, self._group_starts[group], (), batches)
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

        is_stream, remote = stored.read_at(0, 6) != b"ARROW1", is_remote(stored.location)
        if is_stream and remote and stored.file.size > _MAX_REMOTE_STREAM:
            advice = "a remote Arrow stream has no index, and this one is over 1 GiB; use Parquet"
            raise BadFileError(Reason.OVER_LIMIT, advice)
        source, path = stored, stored.location
        if not remote:
            source = retrying(path, lambda: pyarrow.memory_map(path), stored.on_progress)
        reader = pyarrow.ipc.open_stream(source) if is_stream else pyarrow.ipc.open_file(source)
        self.names = reader.schema.names
        batches = list(reader) if is_stream else []  # views of the mapped file
        self._count = len(batches) if is_stream else reader.num_record_batches
        self._batch = batches.__getitem__ if is_stream else reader.get_batch

    def rows_before(self, batch: int) -> int:
        return sum(len(self._batch(index)) for index in range(batch))

    def batches_in(self, columns: list[str], start: int, stop: int, size: int) -> _Batches:
        for index in range(self._count * start // size, math.ceil(self._count * stop / size)):
            values = self._batch(index).select(columns)
            first, after = (
                len(values) * min(size, max(0, self._count * edge - index * size)) // size
                for edge in (start, stop)
            )
            taken = values.slice(first, after - first)
            values.validate()
            taken.validate(full=True)  # pyarrow would otherwise follow damaged offsets
            yield f"batch {index + 1}, row", Location(first + 1, index), taken


@contextmanager
def _as_bad_file(kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, IndexError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0][:120]
        raise BadFileError(
            Reason.DAMAGED, f"not a whole {kind.title()} file ({cause}); fetch it again"
        ) from None
