"""Finds the bytes of a seekable file that belong to one piece. Adjacent pieces find the same boundary."""

import re
import tarfile
from collections.abc import Iterator

from lmstream.data.files.storage import StoredFile
from lmstream.data.formats.decoding import Codec
from lmstream.data.formats.plain_text import LOOKAHEAD, cut_between_words
from lmstream.data.texts.records import (
    MAX_RECORD_CHARS,
    WORD_GAP,
    BadFileError,
    BadText,
    PortableSample,
    Reason,
)

_SEPARATORS = {"line": re.compile("\n"), "paragraph": re.compile("\n[ \t\r]*\n")}
_OVERLAP = 1 << 10  # between two reads, because a separator may straddle them
_MAX_RECORD_BYTES = 4 * MAX_RECORD_CHARS + 8  # a record that is longer than this must be over the limit
_READ_BYTES = 1 << 22


def record_range(stored: StoredFile, start: int, stop: int, codec: Codec, split: str) -> range:
    """Returns the bytes from the first cut at or after `start` to the first cut at or after `stop`."""
    first = _next_cut(stored, start, codec, split, limit=stop + LOOKAHEAD) if start else 0
    if first >= stop + LOOKAHEAD:
        return range(stop, stop)  # one long record covers the whole span
    return range(first, max(first, _next_cut(stored, stop, codec, split, limit=stop + _MAX_RECORD_BYTES)))


def chunks_of(stored: StoredFile, part: range) -> Iterator[bytes]:
    for start in range(part.start, part.stop, _READ_BYTES):
        yield stored.read_at(start, min(_READ_BYTES, part.stop - start))


def portable_samples(stored: StoredFile, start: int, stop: int) -> Iterator[PortableSample | BadText]:
    """Yields the samples that begin in a span of a tar, finding headers by their alignment and checksum."""
    size, first = tarfile.BLOCKSIZE, start + -start % tarfile.BLOCKSIZE
    body = stored.read_at(first, stop - first + size)
    if stop == stored.file.size and (stop % size or any(stored.read_at(max(0, stop - 2 * size), 2 * size))):
        raise BadFileError(Reason.DAMAGED, "this portable shard is cut short; copy it again")
    for offset in range(first, stop, size):
        header = _parse_header(block := body[offset - first : offset - first + size])
        if not header and (b"ustar\x0000" in block or re.match(rb"part-[-\w]+\.json\0", block)):
            place = f"{stored.file.name}, byte {offset}"
            yield BadText(Reason.DAMAGED, size, f"{place}: a header is damaged; copy it again")
        if header and header.name.endswith(".json"):  # the first member of each sample
            key, after = header.name.removesuffix("json"), offset
            while header and header.name.startswith(key):
                after += size + header.size + -header.size % size
                header = _parse_header(stored.read_at(after, size))
            yield PortableSample(stored.file.name, stored.read_at(offset, after - offset))


def _parse_header(block: bytes) -> tarfile.TarInfo | None:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace") if block[257:262] == b"ustar" else None
    except tarfile.HeaderError:
        return None
    return header if header and header.size >= 0 else None


def _next_cut(stored: StoredFile, offset: int, codec: Codec, split: str, limit: int) -> int:
    """Returns the first offset at or after `offset` where a record, or a part of a text, may begin."""
    offset += -offset % codec.unit_bytes
    while offset < min(stored.file.size, limit):
        ahead, at_end = codec.view(stored.read_at(offset, LOOKAHEAD)), offset + LOOKAHEAD >= stored.file.size
        if split == "file" and not codec.is_multibyte:
            place = cut_between_words(ahead, at_end)
            return stored.file.size if place == len(ahead) else offset + codec.byte_length(ahead[:place])
        if split == "file" and (gap := WORD_GAP.search(ahead)):
            return offset + codec.byte_length(ahead[: gap.start()])
        if separator := _SEPARATORS.get(split, _SEPARATORS["line"]).search(ahead):
            return min(stored.file.size, offset + codec.byte_length(ahead[: separator.end()]))
        offset = stored.file.size if at_end else offset + LOOKAHEAD - _OVERLAP
    return min(offset, stored.file.size)
