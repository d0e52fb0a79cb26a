"""Decompresses a file in chunks of bounded size, and tracks how far into the file reading has come."""

import bz2
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import zstandard

from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import StoredFile
from lmstream.data.texts.records import MAX_EXPANSION, BadFileError, Reason, expands_too_much

CHUNK_BYTES = 1 << 16
_MAX_OUTPUT_BYTES = 1 << 22
_MAX_MEMORY = 1 << 31
_TOO_MUCH_MEMORY = ("requires too much memory", "Memory usage limit")  # in the errors of zstd and xz
# Each format's decompressor, and the most input to give it at once: zlib and zstd cannot limit their output.
_DECOMPRESSORS: dict[str, tuple[Callable[[], Any], int]] = {
    "gzip": (lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), 1 << 14),
    "zstd": (lambda: zstandard.ZstdDecompressor(max_window_size=_MAX_MEMORY).decompressobj(), 1 << 10),
    "xz": (lambda: lzma.LZMADecompressor(memlimit=_MAX_MEMORY), CHUNK_BYTES),
    "bzip2": (bz2.BZ2Decompressor, CHUNK_BYTES),
}


@dataclass
class ReadMeter:
    """Tracks the offset in a file that is read in order, and limits the text that one piece may expand to.

    A record belongs to the piece that holds `offset` at the moment when the record is complete.
    """

    piece_bytes: int
    offset: int = 0
    expansion: float = 1.0  # bytes of text for each compressed byte so far
    wanted_from: int = 0  # records that end before this offset are only passed over
    _expanded: int = 0

    @property
    def is_skipping(self) -> bool:
        return self.offset < self.wanted_from

    def move_to(self, offset: int) -> None:
        if offset // self.piece_bytes > self.offset // self.piece_bytes:
            self._expanded = 0
        self.offset = max(offset, self.offset)

    def expand(self, amount: int) -> None:
        self._expanded += amount
        if self._expanded > MAX_EXPANSION:
            raise expands_too_much()


def unpacked_chunks(
    stored: StoredFile, show: Callable[[float], None] = lambda share: None
) -> Iterator[bytes]:
    """Reads a whole file from its start, decompressed. `show` is told the share that has been read."""
    meter = ReadMeter(CHUNK_BYTES)

    def chunks() -> Iterator[bytes]:
        for offset in range(0, stored.file.size, CHUNK_BYTES):
            show(offset / stored.file.size)
            meter.move_to(offset)
            yield stored.read_at(offset, CHUNK_BYTES)

    return decompressed(chunks(), format_of(stored.file.name).compression, meter)


def decompressed(chunks: Iterable[bytes], compression: str | None, meter: ReadMeter) -> Iterator[bytes]:
    if not compression:
        yield from chunks
        return
    new_decompressor, step = _DECOMPRESSORS[compression]
    state, consumed, produced = None, 0, 0
    for chunk in chunks:
        if state and not state.eof and chunk.count(0) == CHUNK_BYTES:
            # An interrupted download may have reserved its space. gzip would invent text from the zeros.
            advice = f"this {compression} file runs into zeros; fetch it again"
            raise BadFileError(Reason.DAMAGED, advice, discard=True)
        parts: list[bytes] = []
        for start in range(0, len(chunk), step):
            data = chunk[start : start + step]
            # A file may hold several streams, and be padded with zeros.
            while data := data.lstrip(b"\0") if state and state.eof else data:
                state = new_decompressor() if state is None or state.eof else state
                for part in _feed(state, data, compression):
                    meter.expand(len(part))
                    produced += len(part)
                    parts.append(part)
                    if sum(map(len, parts)) >= _MAX_OUTPUT_BYTES:
                        yield b"".join(parts)
                        parts = []
                data = state.unused_data if state.eof else b""
            consumed += min(step, len(chunk) - start)
            meter.expansion = max(1, produced / consumed)
        yield b"".join(parts)
    if state and not state.eof:
        raise BadFileError(Reason.DAMAGED, f"this {compression} file is cut short; fetch it again")


def _feed(state: Any, data: bytes, compression: str) -> Iterator[bytes]:
    try:
        if not hasattr(state, "needs_input"):
            yield state.decompress(data)
            return
        yield state.decompress(data, _MAX_OUTPUT_BYTES)
        while not (state.eof or state.needs_input):
            yield state.decompress(b"", _MAX_OUTPUT_BYTES)
    except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
        if any(words in str(error) for words in _TOO_MUCH_MEMORY):
            cause = f"this {compression} file needs a window of over {_MAX_MEMORY >> 30} GiB"
            advice = f"{cause}; compress it again with a smaller one"
            raise BadFileError(Reason.OVER_LIMIT, advice, discard=True) from None
        advice = f"not a whole {compression} file ({error}); fetch it again"
        raise BadFileError(Reason.DAMAGED, advice, discard=True) from None


class ChunkStream(io.RawIOBase):
    """Chunks of bytes as a file that can be read once."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = memoryview(b"")
        self._position = 0

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return self.readall()
        while not self._buffer and (chunk := next(self._chunks, None)) is not None:
            self._buffer = memoryview(chunk)
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        self._position += len(data)
        return bytes(data)
