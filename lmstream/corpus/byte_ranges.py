"""The bytes of a seekable file that belong to one piece. Neighbours agree on the edge that they share."""

import re
import tarfile
from collections.abc import Iterator

from lmstream.corpus.decoding import Codec
from lmstream.corpus.plain_text import REACH, cut_between_words
from lmstream.corpus.records import DAMAGED, LONGEST_RECORD, WORD_GAP, BadFileError, BadText, PortableSample
from lmstream.corpus.storage import StoredFile

_SEPARATORS = {"line": re.compile("\n"), "paragraph": re.compile("\n[ \t\r]*\n")}
_OVERLAP = 1 << 10  # a separator may straddle two looks
_FARTHEST = 4 * LONGEST_RECORD + 8  # bytes; a record that goes on past this is over the limit
_READ_BYTES = 1 << 22


def extent(stored: StoredFile, start: int, stop: int, codec: Codec, split: str) -> range:
    """From the first cut at or after `start`, to the first at or after `stop`."""
    first = _cut(stored, start, codec, split, give_up=stop + REACH) if start else 0
    if first >= stop + REACH:
        return range(stop, stop)  # one long record runs through all of this
    return range(first, max(first, _cut(stored, stop, codec, split, give_up=stop + _FARTHEST)))


def chunks_of(stored: StoredFile, part: range) -> Iterator[bytes]:
    for start in range(part.start, part.stop, _READ_BYTES):
        yield stored.at(start, min(_READ_BYTES, part.stop - start))


def portable_samples(stored: StoredFile, start: int, stop: int) -> Iterator[PortableSample | BadText]:
    """The samples that begin in a span of a tar. Headers lie on block edges and carry a checksum."""
    size, first = tarfile.BLOCKSIZE, start + -start % tarfile.BLOCKSIZE
    body = stored.at(first, stop - first + size)
    if stop == stored.file.size and (stop % size or any(stored.at(max(0, stop - 2 * size), 2 * size))):
        raise BadFileError(DAMAGED, "this portable shard is cut short; copy it again")
    for offset in range(first, stop, size):
        header = _header(block := body[offset - first : offset - first + size])
        if not header and (b"ustar\x0000" in block or re.match(rb"part-[-\w]+\.json\0", block)):
            yield BadText(
                DAMAGED, size, f"{stored.file.name}, byte {offset}: a header is damaged; copy it again"
            )
        if header and header.name.endswith(".json"):  # the first member of each sample
            key, after = header.name.removesuffix("json"), offset
            while header and header.name.startswith(key):
                after += size + header.size + -header.size % size
                header = _header(stored.at(after, size))
            yield PortableSample(stored.file.name, stored.at(offset, after - offset))


def _header(block: bytes) -> tarfile.TarInfo | None:
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "replace") if block[257:262] == b"ustar" else None
    except tarfile.HeaderError:
        return None
    return header if header and header.size >= 0 else None


def _cut(stored: StoredFile, offset: int, codec: Codec, split: str, give_up: int) -> int:
    offset += -offset % codec.unit
    while offset < min(stored.file.size, give_up):
        ahead, at_end = codec.view(stored.at(offset, REACH)), offset + REACH >= stored.file.size
        if split == "file" and not codec.is_multibyte:
            place = cut_between_words(ahead, at_end)
            return stored.file.size if place == len(ahead) else offset + codec.size(ahead[:place])
        if split == "file" and (gap := WORD_GAP.search(ahead)):
            return offset + codec.size(ahead[: gap.start()])
        if separator := _SEPARATORS.get(split, _SEPARATORS["line"]).search(ahead):
            return min(stored.file.size, offset + codec.size(ahead[: separator.end()]))
        offset = stored.file.size if at_end else offset + REACH - _OVERLAP
    return min(offset, stored.file.size)
