"""Decompresses a gzip file by ranges of its stored bytes."""

import copy
import zlib
from typing import BinaryIO, Self

_GZIP_FRAMING = 16 + zlib.MAX_WBITS


class GzipCursor:
    """A place in a gzip file. It only moves forward, and holds no open file."""

    def __init__(self, size: int) -> None:
        self.stored = 0
        self.decompressed = 0
        self._size = size
        self._damage: str | None = None
        self._zlib = zlib.decompressobj(_GZIP_FRAMING)

    def advance(self, stream: BinaryIO, stop: int) -> bytes:
        """All that the stored bytes up to `stop` add. Raises zlib.error if they are damaged."""
        if self._damage:
            raise zlib.error(self._damage)
        try:
            return self._inflate(stream, stop)
        except zlib.error as error:
            self._damage = str(error)  # spares each later piece a pass up to the same place
            self.stored = stop
            raise

    def _inflate(self, stream: BinaryIO, stop: int) -> bytes:
        stream.seek(self.stored)
        data = stream.read(stop - self.stored)
        parts = []
        # A file may hold several members, and be padded with zeros.
        while data := data.lstrip(b"\0") if self._zlib.eof else data:
            if self._zlib.eof:
                self._zlib = zlib.decompressobj(_GZIP_FRAMING)
            parts.append(self._zlib.decompress(data))
            data = self._zlib.unused_data
        if stop >= self._size > 0 and not self._zlib.eof:
            raise zlib.error("it ends too early")
        self.stored = stop
        self.decompressed += sum(map(len, parts))
        return b"".join(parts)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._zlib = self._zlib.copy()
        return twin
