"""Reads the texts of a piece, and little else."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lmstream.corpus.files import CorpusFile
from lmstream.corpus.gunzip import GzipCursor
from lmstream.corpus.plan import Piece, Span
from lmstream.corpus.texts import DAMAGED, BadText, Excerpt, Format, Text, format_of, is_gzipped
from lmstream.errors import InputError, LmstreamError
from lmstream.watch import Watch

OPEN_SEQUENTIAL_FILES = 16
_REACH = 1 << 16  # how far past a span's edge a cut is sought, at first
_SKIP_BYTES = 1 << 20


class PieceReader:
    def __init__(self, root: Path, text_field: str, watch: Watch) -> None:
        self._root = root
        self._text_field = text_field
        self._watch = watch
        self._cursors: dict[str, GzipCursor] = {}

    def texts(self, piece: Piece) -> Iterator[Text | BadText]:
        for span in piece:
            try:
                yield from _format(span).texts(self._excerpt(span), self._text_field)
            except zlib.error as error:
                # Not the end of the run: a whole copy of the file would make it another corpus.
                problem = f"{span.file.name} is not a whole gzip file ({error}); check it with `gzip -t`"
                yield BadText(DAMAGED, span.stop - span.start, problem)

    def stamp(self, piece: Piece) -> str:
        """A digest of all that the piece's texts depend on, found without parsing or decompressing."""
        digest = hashlib.sha256(ascii(self._text_field).encode())
        for span in piece:
            if is_gzipped(span.file.name):
                with self._open(span.file) as stream:
                    data = os.pread(stream.fileno(), span.stop - span.start, span.start)
                    # Bytes elsewhere in the file bear on a part of it, so its version stands for them.
                    version = os.fstat(stream.fileno()).st_mtime_ns if len(data) < span.file.size else 0
            else:
                excerpt = self._excerpt(span)
                data, version = excerpt.data, excerpt.offset
            digest.update(ascii((span.file.name, span.file.size, span.start, version, len(data))).encode())
            digest.update(data)
        return digest.hexdigest()

    def _excerpt(self, span: Span) -> Excerpt:
        with self._open(span.file) as stream:
            if is_gzipped(span.file.name):
                cursor = self._cursor_at(span, stream)
                offset, body = cursor.decompressed, cursor.advance(stream, span.stop)
                ahead = _Ahead(body, _decompressed_rest(cursor.fork(), stream, span.file.size))
            else:
                stream.seek(span.start)
                offset, body = span.start, stream.read(span.stop - span.start)
                ahead = _Ahead(body, iter(lambda: stream.read(_REACH), b""))
            # Neighbours look at the same bytes for the edge that they share, so they agree on it.
            first = ahead.cut(_format(span), 0, give_up=len(body)) if span.start else 0
            last = None if first is None else ahead.cut(_format(span), len(body))
            if first is None or last is None:
                return Excerpt(span.file.name, b"", offset, begins=False, ends=False)
            ends = not ahead.read(last, 1)
            return Excerpt(
                span.file.name, ahead.read(first, last - first), offset + first, not span.start, ends
            )

    def _cursor_at(self, span: Span, stream: BinaryIO) -> GzipCursor:
        cursor = self._cursors.pop(span.file.name, None)
        if cursor is None or cursor.stored > span.start:
            cursor = GzipCursor(span.file.size)
        self._remember(span, cursor)
        while cursor.stored < span.start:
            self._watch(f"finding the place in {span.file.name}", cursor.stored / span.start)
            cursor.advance(stream, min(cursor.stored + _SKIP_BYTES, span.start))
        return cursor

    def _remember(self, span: Span, cursor: GzipCursor) -> None:
        if span.stop < span.file.size:
            self._cursors[span.file.name] = cursor
        if len(self._cursors) > 2 * OPEN_SEQUENTIAL_FILES:
            del self._cursors[next(iter(self._cursors))]

    @contextmanager
    def _open(self, file: CorpusFile) -> Iterator[BinaryIO]:
        path = self._root / file.name
        try:
            with path.open("rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                if size != file.size:
                    raise InputError(
                        f"{path} changed during the run: it had {file.size:,} bytes and now has {size:,}",
                        "put it back as it was and resume, or start a new `run`",
                    )
                yield stream
        except OSError as error:
            kind = InputError if isinstance(error, PermissionError) else LmstreamError
            raise kind(f"cannot read {path}: {error.strerror}", "make it readable, and run again") from None


class _Ahead:
    """A span's bytes, and as many of those after it as are asked for."""

    def __init__(self, body: bytes, rest: Iterator[bytes]) -> None:
        self._data = bytearray(body)
        self._rest = rest

    def read(self, start: int, amount: int) -> bytes:
        while len(self._data) < start + amount and (more := next(self._rest, None)) is not None:
            self._data += more
        return bytes(self._data[start : start + amount])

    def cut(self, file_format: Format, start: int, give_up: int | None = None) -> int | None:
        reach = _REACH
        while True:
            seen = self.read(start, reach)
            if (place := file_format.cut(seen, at_end=len(seen) < reach)) is not None:
                return start + place
            if give_up is not None and reach >= give_up:
                return None
            reach *= 2


def _decompressed_rest(cursor: GzipCursor, stream: BinaryIO, size: int) -> Iterator[bytes]:
    while cursor.stored < size:
        yield cursor.advance(stream, min(cursor.stored + _REACH, size))


def _format(span: Span) -> Format:
    file_format = format_of(span.file.name)
    assert file_format, "only files of a known format are planned"
    return file_format
