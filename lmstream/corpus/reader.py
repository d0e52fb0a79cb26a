"""Reads the records of a piece, and little else."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from lmstream import phrases
from lmstream.corpus import byte_ranges
from lmstream.corpus.archives import tar_records, zip_records
from lmstream.corpus.decoding import HEAD_BYTES, Codec, later_doubts
from lmstream.corpus.decompress import CHUNK_BYTES, ReadMeter, decompressed
from lmstream.corpus.file_types import Format, format_of
from lmstream.corpus.json_files import is_json_lines, line_records
from lmstream.corpus.parquet import ColumnFile
from lmstream.corpus.plain_text import Stretch, plain_records
from lmstream.corpus.plan import Piece, Span
from lmstream.corpus.records import BINARY, DAMAGED, BadFileError, BadText, ReadOptions, Record, Text
from lmstream.corpus.storage import CorpusFile, StoredFile, is_remote
from lmstream.corpus.streams import binary, stream_records
from lmstream.progress import ProgressCallback

OPEN_SEQUENTIAL_FILES = 16
_COUNTED_AT_ONCE = 1 << 20
_FARTHEST_LINE_COUNT = 1 << 25  # bytes; further in, a message gives the byte, not the line


@dataclass
class _Cursor:
    """A place in a sequential file. It only moves forward."""

    meter: ReadMeter
    records: Iterator[Record] = field(default_factory=lambda: iter(()))
    waiting: Record | None = None  # read already, and belongs to the piece that the meter stands in
    failure: BadFileError | None = None
    given_up_to: int = 0


class PieceReader:
    def __init__(
        self, root: str, reading: ReadOptions, piece_bytes: int, on_progress: ProgressCallback
    ) -> None:
        self._root = root
        self._reading = reading
        self._piece_bytes = piece_bytes
        self._on_progress = on_progress
        self._cursors: dict[CorpusFile, _Cursor] = {}
        self._small: dict[CorpusFile, StoredFile] = {}  # of the last stamp, with their bytes still in hand
        self._opened = lru_cache(2)(self._open)
        self._head = lru_cache(4 * OPEN_SEQUENTIAL_FILES)(self._read_head)
        self._column_file = lru_cache(2)(self._open_columns)
        self._lines_in = lru_cache(1 << 12)(self._count_lines)

    def records(self, piece: Piece) -> list[Record]:
        found: list[Record] = []
        for span in piece:
            own: list[Record] = []
            try:
                own.extend(self._records(span))
            except BadFileError as error:
                # Not the end of the run: every piece that the damage reaches counts one bad text.
                own = [] if error.taints else own
                own.append(self._loss(span, error, any(isinstance(each, Text) for each in own)))
            found += [*_joined(own), *later_doubts(own, self._reading)]
        self._small.clear()
        return found

    def stamp(self, piece: Piece) -> str:
        """A digest of all that the piece's records depend on, found without parsing or decompressing."""
        digest, self._small = hashlib.sha256(ascii((self._reading, self._piece_bytes)).encode()), {}
        for span in piece:
            file, stored, version = span.file, self._opened(span.file), span.file.version
            part = range(span.start, span.stop)
            if is_remote(stored.location) and version:
                part, version = range(0), f"{stored.location.partition('?')[0]} {version}"
            elif len(part) == file.size:
                self._small[file], version = stored, ""
            elif excerpt := self._excerpt(span):
                part, version = excerpt[0], ascii(excerpt[1])
            # Otherwise bytes elsewhere in the file bear on this span, and the version stands for them.
            digest.update(ascii((file.name, file.size, span.start, part, version)).encode())
            for chunk in byte_ranges.chunks_of(stored, part):
                digest.update(chunk)
        return digest.hexdigest()

    def _loss(self, span: Span, error: BadFileError, gave_text: bool) -> BadText:
        """What a compressed file loses is measured as the text that it would have given."""
        form, stored = self._format(span.file), span.stop - span.start
        bad, size = error.at(span.file.name, stored), round(stored * error.expansion)
        if error.reason == BINARY:
            return replace(bad, size=size, number=int(not span.start))
        is_packed = form.compression or form.kind in ("parquet", "arrow", "zip")
        if not is_packed or (gave_text and error.reason == DAMAGED):  # cut short, after good text
            return bad
        if self._reading.version < 2:
            note = "data.version=1 understates this loss, and a new run counts it in full"
            return replace(bad, problem=f"{bad.problem} ({note})")
        return replace(bad, size=size, stored=0 if gave_text else stored)

    def _format(self, file: CorpusFile) -> Format:
        return format_of(file.name, self._reading.version)

    def _records(self, span: Span) -> Iterator[Record]:
        file, kind = span.file, self._format(span.file).kind
        if kind == "portable":
            yield from byte_ranges.portable_samples(self._opened(file), span.start, span.stop)
        elif kind in ("parquet", "arrow"):
            yield from self._column_file(file).records(span.start, span.stop) if file.size else ()
        elif span.stop - span.start < file.size and (excerpt := self._excerpt(span)):
            part, codec = excerpt
            if kind == "plain" and codec.binary:
                raise binary()
            yield from [] if span.start else codec.doubts(file.name)
            chunks = codec.decode(byte_ranges.chunks_of(self._opened(file), part), begins=not span.start)
            place = partial(self._place, file, codec, part.start)
            stretch = Stretch(
                file.name, chunks, codec, self._reading, place, not span.start, part.stop == file.size
            )
            yield from plain_records(stretch) if kind == "plain" else line_records(stretch)
        else:
            yield from self._in_sequence(span)

    def _excerpt(self, span: Span) -> tuple[range, Codec] | None:
        """None unless the file can be read from anywhere."""
        form = self._format(span.file)
        if form.compression or form.kind not in ("plain", "jsonl"):
            return None
        if form.kind == "plain" and self._reading.parser:
            return None  # it may be a table
        codec, in_lines = self._head(span.file)
        if form.kind == "jsonl" and not in_lines:
            return None
        split = self._reading.split if form.kind == "plain" else "line"
        return byte_ranges.extent(self._opened(span.file), span.start, span.stop, codec, split), codec

    def _in_sequence(self, span: Span) -> Iterator[Record]:
        cursor = self._cursors.pop(span.file, None)
        if cursor is None or cursor.given_up_to > span.start:
            cursor = _Cursor(ReadMeter(self._piece_bytes))
            cursor.records = self._from_the_start(span, cursor.meter)
        found, activity = [], f"finding the place in {phrases.one_line(span.file.name)}"
        while not cursor.failure:
            if cursor.meter.offset < span.start:
                self._on_progress(activity, cursor.meter.offset / span.start)
            try:
                cursor.waiting = cursor.waiting or next(cursor.records, None)
            except BadFileError as error:
                cursor.failure, error.expansion = error, cursor.meter.expansion
            if cursor.waiting is None or cursor.meter.offset >= span.stop:
                break
            found += [cursor.waiting] if cursor.meter.offset >= span.start else []
            cursor.waiting = None
        if span.stop < span.file.size:
            cursor.given_up_to, self._cursors[span.file] = span.stop, cursor
        if len(self._cursors) > OPEN_SEQUENTIAL_FILES + 1:
            del self._cursors[next(iter(self._cursors))]
        yield from found
        if cursor.failure and cursor.meter.offset < span.stop:
            raise cursor.failure.with_traceback(None)

    def _from_the_start(self, span: Span, meter: ReadMeter) -> Iterator[Record]:
        file, form = span.file, self._format(span.file)
        stored, step = self._small.get(file) or self._open(file), min(CHUNK_BYTES, self._piece_bytes)

        def chunks() -> Iterator[bytes]:
            for offset in range(0, file.size, step):
                meter.move_to(offset)
                yield stored.at(offset, step)

        if not file.size:
            yield from [Text(file.name, "")] if form.kind == "plain" and not self._reading.parser else []
        elif form.kind == "zip":
            yield from zip_records(stored, span.start, self._reading, meter)
        elif form.kind == "tar":
            yield from tar_records(
                file.name, decompressed(chunks(), form.compression, meter), self._reading, meter
            )
        else:
            yield from stream_records(file.name, form, chunks(), self._reading, meter)

    def _open(self, file: CorpusFile) -> StoredFile:
        return StoredFile(self._root, file, self._on_progress)

    def _open_columns(self, file: CorpusFile) -> ColumnFile:
        stored = self._small.get(file) or self._open(file)
        return ColumnFile(stored, self._format(file).kind, self._reading)

    def _read_head(self, file: CorpusFile) -> tuple[Codec, bool]:
        head = self._open(file).at(0, HEAD_BYTES)
        codec = Codec.detect(head, self._reading)
        return codec, is_json_lines(next(codec.decode([head])))

    def _place(self, file: CorpusFile, codec: Codec, offset: int, line: int) -> str:
        name = phrases.one_line(file.name)
        if offset > _FARTHEST_LINE_COUNT or (offset and is_remote(self._opened(file).location)):
            return f"{name}, line {line} counting from byte {offset}"
        strides = (
            range(start, min(start + _COUNTED_AT_ONCE, offset))
            for start in range(0, offset, _COUNTED_AT_ONCE)
        )
        return f"{name}, line {line + sum(self._lines_in(file, codec, part) for part in strides)}"

    def _count_lines(self, file: CorpusFile, codec: Codec, part: range) -> int:
        return codec.view(self._open(file).at(part.start, len(part))).count("\n")


def _joined(records: list[Record]) -> list[Record]:
    """Makes one of the parts of a text that fall in the same piece."""
    runs: list[list[Any]] = []
    for record in records:
        last = runs[-1][-1] if runs else None
        if isinstance(record, Text) and not record.begins and isinstance(last, Text) and not last.ends:
            runs[-1].append(record)
        else:
            runs.append([record])
    return [
        replace(run[0], content="".join(part.content for part in run), ends=run[-1].ends)
        if run[1:]
        else run[0]
        for run in runs
    ]
