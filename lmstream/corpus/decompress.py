"""A file's bytes in chunks, decompressed in bounded steps, with a meter of how far they have come."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import zstandard

from lmstream.corpus.records import DAMAGED, MOST_EXPANSION, OVER_LIMIT, BadFileError, too_expansive

CHUNK_BYTES = 1 << 16
_MOST_AT_ONCE = 1 << 22
_MOST_MEMORY = 1 << 31
_TOO_MUCH_MEMORY = ("requires too much memory", "Memory usage limit")  # as zstd and xz say it
# Each format, and the most that it is fed at once: zlib and zstd cannot be told to hold their output back.
_DECOMPRESSORS: dict[str, tuple[Callable[[], Any], int]] = {
    "gzip": (lambda: zlib.decompressobj(16 + zlib.MAX_WBITS), 1 << 14),
    "zstd": (lambda: zstandard.ZstdDecompressor(max_window_size=_MOST_MEMORY).decompressobj(), 1 << 10),
    "xz": (lambda: lzma.LZMADecompressor(memlimit=_MOST_MEMORY), CHUNK_BYTES),
    "bzip2": (bz2.BZ2Decompressor, CHUNK_BYTES),
}


@dataclass
class ReadMeter:
    """A record of a sequential file belongs to the piece that this stands in when the record is complete."""

    piece_bytes: int
    offset: int = 0
    expansion: float = 1.0  # bytes of text for each compressed byte so far
    _expanded: int = 0

    def move_to(self, offset: int) -> None:
        if offset // self.piece_bytes > self.offset // self.piece_bytes:
            self._expanded = 0
        self.offset = max(offset, self.offset)

    def expand(self, amount: int) -> None:
        self._expanded += amount
        if self._expanded > MOST_EXPANSION:
            raise too_expansive()


def decompressed(chunks: Iterable[bytes], compression: str | None, meter: ReadMeter) -> Iterator[bytes]:
    if not compression:
        yield from chunks
        return
    make, mouthful = _DECOMPRESSORS[compression]
    state, consumed, produced = None, 0, 0
    for chunk in chunks:
        if state and not state.eof and chunk.count(0) == CHUNK_BYTES:
            # A download that reserved its space and broke off. gzip would make up text from the zeros.
            raise BadFileError(
                DAMAGED, f"this {compression} file runs into zeros; fetch it again", taints=True
            )
        parts: list[bytes] = []
        for start in range(0, len(chunk), mouthful):
            data = chunk[start : start + mouthful]
            # A file may hold several streams, and be padded with zeros.
            while data := data.lstrip(b"\0") if state and state.eof else data:
                state = make() if state is None or state.eof else state
                for part in _drain(state, data, compression):
                    meter.expand(len(part))
                    produced += len(part)
                    parts.append(part)
                    if sum(map(len, parts)) >= _MOST_AT_ONCE:
                        yield b"".join(parts)
                        parts = []
                data = state.unused_data if state.eof else b""
            consumed += min(mouthful, len(chunk) - start)
            meter.expansion = max(1, produced / consumed)
        yield b"".join(parts)
    if state and not state.eof:
        raise BadFileError(DAMAGED, f"this {compression} file is cut short; fetch it again")


def _drain(state: Any, data: bytes, compression: str) -> Iterator[bytes]:
    try:
        if not hasattr(state, "needs_input"):
            yield state.decompress(data)
            return
        yield state.decompress(data, _MOST_AT_ONCE)
        while not (state.eof or state.needs_input):
            yield state.decompress(b"", _MOST_AT_ONCE)
    except (zlib.error, zstandard.ZstdError, lzma.LZMAError, OSError) as error:
        if any(words in str(error) for words in _TOO_MUCH_MEMORY):
            advice = (
                f"this {compression} file needs a window of over {_MOST_MEMORY >> 30} GiB;"
                " compress it again with a smaller one"
            )
            raise BadFileError(OVER_LIMIT, advice, taints=True) from None
        raise BadFileError(
            DAMAGED, f"not a whole {compression} file ({error}); fetch it again", taints=True
        ) from None
