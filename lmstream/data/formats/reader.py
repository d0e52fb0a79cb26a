"""Reads the records of one piece, fetching as little of the rest of the corpus as the format allows."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

from lmstream.base import phrases
from lmstream.base.progress import ProgressCallback
from lmstream.data.documents.kinds import EXTRACTORS, library_versions
from lmstream.data.files.file_types import format_of
from lmstream.data.files.left_out import NOT_SOURCE
from lmstream.data.files.plan import Piece, Span
from lmstream.data.files.storage import CorpusFile, StoredFile, is_remote
from lmstream.data.formats import byte_ranges
from lmstream.data.formats.archives import tar_names, tar_records, tar_trees, zip_records
from lmstream.data.formats.decoding import HEAD_BYTES, Codec, utf8_warnings
from lmstream.data.formats.decompress import CHUNK_BYTES, ReadMeter, decompressed, unpacked_chunks
from lmstream.data.formats.documents import document_records
from lmstream.data.formats.followed_file import open_file
from lmstream.data.formats.json_files import is_json_lines, line_records
from lmstream.data.formats.parquet import ColumnFile
from lmstream.data.formats.plain_text import Section, plain_records
from lmstream.data.formats.source_code import check_source_file, forgiving_encoding
from lmstream.data.formats.streams import stream_records
from lmstream.data.texts.records import BadFileError, BadText, ReadOptions, Reason, Record, SpanPlace, Text

OPEN_SEQUENTIAL_FILES = 16
_LINE_COUNT_STEP = 1 << 20
_MAX_LINE_COUNT_BYTES = 1 << 25  # past this byte, messages count lines from the piece, not the file's start


@dataclass
class _Cursor:
    """The position reached in a file that must be read in order. It only moves forward."""

    meter: ReadMeter
    records: Iterator[Record]
    pending: Record | None = None  # read ahead; it belongs to the piece at the meter's offset
    failure: BadFileError | None = None
    served_until: int = 0


class _Head(NamedTuple):
    content: bytes
    codec: Codec
    is_json_lines: bool


class PieceReader:
    """Reads pieces in any order. It keeps its place in sequential files, so reading in order is cheap."""

    def __init__(
        self, root: str, options: ReadOptions, piece_bytes: int, on_progress: ProgressCallback
    ) -> None:
        self._root = root
        extractor = replace(options.extractor, on_wait=partial(on_progress, "reading a document", 0))
        self._options, self.extractor = replace(options, extractor=extractor), extractor
        self._piece_bytes = piece_bytes
        self._on_progress = on_progress
        self._cursors: dict[CorpusFile, _Cursor] = {}
        self._small_files: dict[CorpusFile, StoredFile] = {}  # the small files that `stamp` has just read
        self._opened = lru_cache(2)(self._open)
        self._head = lru_cache(4 * OPEN_SEQUENTIAL_FILES)(self._read_head)
        self._column_file = lru_cache(2)(self._open_columns)
        self._last_lines = lru_cache(16)(self._count_lines)
        self._line_totals: dict[tuple[CorpusFile, int], list[int]] = {}  # at each step from a byte on
        self.lines_read = 0  # in the spans that were read without the rest of their files

    def records(self, piece: Piece) -> list[Record]:
        return [record for records in self.records_by_span(piece) for record in records]

    def records_by_span(self, piece: Piece) -> list[list[Record]]:
        found, selection = [], self._options.selection
        for span in piece:
            records: list[Record] = []
            try:
                records.extend(self._records(span))
            except BadFileError as error:
                # The run goes on. Each piece that the damage reaches counts one bad text.
                records = [] if error.discard else records
                gave_text = any(isinstance(each, Text) for each in records)
                records.append(self._failed_span(span, error, gave_text))
            if span.file.skipped:
                records = [_in_appended_part(each, span.file) for each in records]
            records = [*_join_parts(records), *utf8_warnings(records, self._options)]
            place = SpanPlace(self._root, span.start, cache(partial(self.lines_before, span.file)))
            found.append(selection.choose(records, place) if selection else records)
        self._small_files.clear()
        return found

    def lines_before(self, file: CorpusFile, start: int) -> int:
        """What to add to the line of a `Location` with this `start`. It reads the file up to there."""
        fmt = format_of(file.name)
        if fmt.kind in ("parquet", "arrow"):
            return self._column_file(file).rows_before(start) if start else 0
        activity = f"counting the lines of {phrases.one_line(file.name)}"
        before = replace(file, size=file.head + file.skipped, head=0, skipped=0)
        if file.skipped and fmt.compression:
            chunks = unpacked_chunks(self._open(before), partial(self._on_progress, activity))
            return sum(chunk.count(b"\n") for chunk in chunks)
        parts = ((before, range(file.head, before.size)), (file, range(start)))
        return sum(
            self._lines_in(each, self._head(file).codec, part, activity) for each, part in parts if part
        )

    def stamp(self, piece: Piece) -> str:
        """Hashes everything that the piece's records depend on, without parsing or decompressing it."""
        digest, self._small_files = hashlib.sha256(ascii((self._options, self._piece_bytes)).encode()), {}
        if self._options.selection:
            digest.update(self._options.selection.key.encode())
        if any(format_of(span.file.name).may_hold_documents for span in piece):
            digest.update(ascii(library_versions()).encode())
        for span in piece:
            file, stored, version = span.file, self._opened(span.file), span.file.version
            part = range(span.start, span.stop)
            if is_remote(stored.location) and version:
                part, version = range(0), f"{stored.location.partition('?')[0]} {version}"
            elif len(part) == file.size:
                self._small_files[file], version = stored, ""
            elif seekable := self._seekable_range(span):
                part, version = seekable[0], ascii(seekable[1])
            if span.start and (selection := self._options.selection):
                version += file.version * selection.depends_on_lines(self._root, file.name)
            # Otherwise the span depends on bytes elsewhere in the file, and the file's version covers those.
            digest.update(ascii((file.name, file.size, span.start, part, version)).encode())
            if self._options.is_screened(file.name):
                is_stamped_in_part = part and len(part) < file.size
                digest.update(b"screened" + (self._head(file).content if is_stamped_in_part else b""))
            if file.head or file.skipped:
                digest.update(ascii((file.head, file.skipped)).encode())
            for chunk in byte_ranges.chunks_of(stored, part):
                digest.update(chunk)
        return digest.hexdigest()

    def _failed_span(self, span: Span, error: BadFileError, gave_text: bool) -> BadText:
        """Describes a span that failed. For a compressed file, the size estimates the text that was lost."""
        fmt, stored = format_of(span.file.name), span.stop - span.start
        bad, size = error.at(span.file.name, stored), round(stored * error.expansion)
        if error.reason in (Reason.BINARY, *NOT_SOURCE):
            return replace(bad, size=size, number=int(not span.start))
        is_compressed = fmt.compression or fmt.kind in ("parquet", "arrow", "zip")
        if not is_compressed or (gave_text and error.reason == Reason.DAMAGED):  # cut short, after good text
            return bad
        return replace(bad, size=size, stored=0 if gave_text else stored)

    def _records(self, span: Span) -> Iterator[Record]:
        file, kind = span.file, format_of(span.file.name).kind
        if kind == "portable":
            yield from byte_ranges.portable_samples(self._opened(file), span.start, span.stop)
        elif kind in EXTRACTORS and not file.size:
            yield from document_records(file.name, kind, [], self._options, ReadMeter(self._piece_bytes))
        elif kind in ("parquet", "arrow"):
            yield from self._column_file(file).records(span.start, span.stop) if file.size else ()
        elif span.stop - span.start < file.size and (seekable := self._seekable_range(span)):
            part, codec = seekable
            codec.check_is_text(kind)
            if is_screened := self._options.is_screened(file.name):
                check_source_file(file.name, self._head(file).content, codec, self._options)
            begins, ends = not span.start, part.stop == file.size
            chunks = self._counted(codec.decode(byte_ranges.chunks_of(self._opened(file), part), begins))
            place = partial(self._place, file, codec, part.start)
            section = Section(file.name, chunks, codec, self._options, place, begins, ends, part.start)
            records = plain_records(section) if kind == "plain" else line_records(section)
            yield from map(forgiving_encoding, records) if is_screened else records
        else:
            yield from self._read_in_order(span)

    def _seekable_range(self, span: Span) -> tuple[range, Codec] | None:
        """Returns the bytes of the span's records, and the codec. None if the file must be read in order."""
        fmt = format_of(span.file.name)
        if fmt.compression or fmt.kind not in ("plain", "jsonl"):
            return None
        if fmt.kind == "plain" and self._options.parser:
            return None  # it may be a table
        _, codec, is_lines = self._head(span.file)
        if fmt.kind == "jsonl" and not is_lines:
            return None
        split = self._options.split if fmt.kind == "plain" else "line"
        return byte_ranges.record_range(self._opened(span.file), span.start, span.stop, codec, split), codec

    def _read_in_order(self, span: Span) -> Iterator[Record]:
        cursor = self._cursors.pop(span.file, None)
        if cursor is None or cursor.served_until > span.start:
            meter = ReadMeter(self._piece_bytes)
            cursor = _Cursor(meter, self._read_from_start(span, meter))
        found, activity = [], f"finding the place in {phrases.one_line(span.file.name)}"
        cursor.meter.wanted_from = span.start
        while not cursor.failure:
            if cursor.meter.offset < span.start:
                self._on_progress(activity, cursor.meter.offset / span.start)
            try:
                cursor.pending = cursor.pending or next(cursor.records, None)
            except BadFileError as error:
                cursor.failure, error.expansion = error, cursor.meter.expansion
            if cursor.pending is None or cursor.meter.offset >= span.stop:
                break
            found += [cursor.pending] if cursor.meter.offset >= span.start else []
            cursor.pending = None
        if span.stop < span.file.size:
            cursor.served_until, self._cursors[span.file] = span.stop, cursor
        if len(self._cursors) > OPEN_SEQUENTIAL_FILES + 1:
            del self._cursors[next(iter(self._cursors))]
        yield from found
        if cursor.failure and cursor.meter.offset < span.stop:
            raise cursor.failure.with_traceback(None)

    def _read_from_start(self, span: Span, meter: ReadMeter) -> Iterator[Record]:
        file, fmt = span.file, format_of(span.file.name)
        stored, step = self._small_files.get(file) or self._open(file), min(CHUNK_BYTES, self._piece_bytes)

        def chunks() -> Iterator[bytes]:
            for offset in range(0, file.size, step):
                meter.move_to(offset)
                yield stored.read_at(offset, step)

        if not file.size:
            yield from [Text(file.name, "")] if fmt.kind == "plain" and not self._options.parser else []
        elif fmt.kind == "zip":
            yield from zip_records(stored, span.start, self._options, meter)
        elif fmt.kind == "tar":
            tar = decompressed(chunks(), fmt.compression, meter)
            names = tar_names(stored, self._on_progress)
            trees = partial(tar_trees, stored, self._on_progress)
            yield from tar_records(file.name, tar, names, trees, self._options, meter)
        else:
            # An appended part begins with the file's head, for its header. Those rows were read before.
            repeated = 0
            if file.head and fmt.kind not in ("plain", "jsonl"):
                head = [stored.read_at(0, file.head)]
                with suppress(BadFileError):  # the head may be no more than a title above the header
                    repeated = len(list(stream_records(file.name, fmt, head, self._options, ReadMeter(step))))
            yield from islice(stream_records(file.name, fmt, chunks(), self._options, meter), repeated, None)

    def _open(self, file: CorpusFile) -> StoredFile:
        return open_file(self._root, file, self._on_progress, self._options.places)

    def _open_columns(self, file: CorpusFile) -> ColumnFile:
        stored = self._small_files.get(file) or self._open(file)
        return ColumnFile(stored, format_of(file.name).kind, self._options)

    def _read_head(self, file: CorpusFile) -> _Head:
        head = self._open(file).read_at(0, HEAD_BYTES)
        codec = Codec.detect(head, self._options)
        return _Head(head, codec, is_json_lines(next(codec.decode([head]))))

    def _place(self, file: CorpusFile, codec: Codec, offset: int, line: int) -> str:
        name = phrases.one_line(file.name)
        if offset > _MAX_LINE_COUNT_BYTES or (offset and is_remote(self._opened(file).location)):
            return f"{name}, line {line} counting from byte {offset}"
        return f"{name}, line {line + self._lines_in(file, codec, range(offset))}"

    def _counted(self, chunks: Iterator[str]) -> Iterator[str]:
        for chunk in chunks:
            self.lines_read += chunk.count("\n")
            yield chunk

    def _lines_in(self, file: CorpusFile, codec: Codec, part: range, activity: str = "") -> int:
        totals = self._line_totals.setdefault((file, part.start), [0])
        steps, rest = divmod(len(part), _LINE_COUNT_STEP)
        for step in range(len(totals) - 1, steps):
            if activity:
                self._on_progress(activity, step / steps)
            own = part[step * _LINE_COUNT_STEP :][:_LINE_COUNT_STEP]
            totals.append(totals[-1] + self._count_lines(file, codec, own))
        return totals[steps] + (self._last_lines(file, codec, part[-rest:]) if rest else 0)

    def _count_lines(self, file: CorpusFile, codec: Codec, part: range) -> int:
        return codec.view(self._open(file).read_at(part.start, len(part))).count("\n")


def _in_appended_part(record: Record, file: CorpusFile) -> Record:
    if isinstance(record, Text):
        return replace(record, location=record.location._replace(skipped=file.skipped))
    if not isinstance(record, BadText):
        return record
    return replace(
        record, problem=f"{record.problem} (in what was appended at byte {file.head + file.skipped})"
    )


def _join_parts(records: list[Record]) -> list[Record]:
    """Joins the parts of a text that fall in the same piece into one record."""
    if len(records) < 2:
        return records
    runs: list[list[Any]] = []
    for record in records:
        last = runs[-1][-1] if runs else None
        if isinstance(record, Text) and not record.begins and isinstance(last, Text) and not last.ends:
            runs[-1].append(record)
        else:
            runs.append([record])
    return [
        replace(run[0], content="".join(x.content for x in run), ends=run[-1].ends) if run[1:] else run[0]
        for run in runs
    ]
