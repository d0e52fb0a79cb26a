"""Finds the part of a new or growing file that is whole, so that a following run can train on it."""

import json
import re
import tarfile
import zipfile
from collections import deque
from dataclasses import replace
from enum import IntEnum

from lmstream.base.progress import ProgressCallback
from lmstream.data.files.file_types import Format, format_of
from lmstream.data.files.storage import CorpusFile, StoredFile, is_remote
from lmstream.data.formats.byte_ranges import chunks_of
from lmstream.data.formats.decoding import HEAD_BYTES, Codec
from lmstream.data.formats.decompress import unpacked_chunks
from lmstream.data.formats.followed_file import open_file
from lmstream.data.formats.json_files import is_json_lines
from lmstream.data.texts.records import BadFileError, ReadOptions

_TAIL_BYTES = 1 << 16  # the end of a file is searched backwards, this much at a time
_LINE_END, _PARAGRAPH_END = re.compile("(?s).*\n"), re.compile("(?s).*\n[ \t\r]*\n")
# A quote opens a cell only at the cell's start. Elsewhere, as in 5" nail, it is a letter.
# Before Python 3.11.5, possessive groups match this wrongly, and atomic ones do not.
_ROWS = re.compile(r"""(?>(?:(?>(?:[^"\n]++|(?<=[^,;|\t\n])"|"(?>(?:[^"]++|"")*)")*)\n)+)""")
_LONGEST_ROW = 1 << 27
_ENDINGS = {
    "parquet": (b"PAR1",),
    "arrow": (b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"),
    "tar": (bytes(1024),),
    "portable": (bytes(1024),),
}


class Writing(IntEnum):
    """How sure it is that nobody is writing to a file."""

    ONGOING = 0
    PAUSED = 1
    ENDED = 2  # then a last line that lacks its line end is a record too


def whole_part(
    root: str,
    file: CorpusFile,
    start: int,
    writing: Writing,
    options: ReadOptions,
    on_progress: ProgressCallback,
) -> CorpusFile | None:
    """Returns the whole records of `file` from byte `start` on, or None if it has none yet."""
    file, fmt = replace(file, followed=True), format_of(file.name)
    stored = open_file(root, file, on_progress, options.places)
    if is_remote(stored.location) and not start:
        return file  # a bucket shows an object only when its upload is complete
    if fmt.compression or not fmt.is_appendable:
        part = replace(file, size=file.size - start, skipped=start)
        stored = open_file(root, part, on_progress, options.places)
        return part if writing and _is_complete(stored, fmt, writing) else None
    head = stored.read_at(0, HEAD_BYTES)
    codec = Codec.detect(head, options)
    if writing and _ends_in_character(stored, start, codec):
        writing = Writing.ONGOING  # however long the pause is, more must follow
    if fmt.kind in ("csv", "tsv"):
        end = file.size if writing == Writing.ENDED else _last_row_end(stored, start, file.size, codec)
        # The reader needs the first rows to find the header.
        repeated = _last_row_end(stored, 0, min(start, HEAD_BYTES), codec)
    else:
        end = _last_record_end(stored, start, writing, codec, fmt, options, head)
        bom = "\ufeff".encode(codec.name, "ignore")  # a code page has none
        repeated = len(bom) if start and head.startswith(bom) else 0
    return (
        replace(file, size=repeated + end - start, head=repeated, skipped=start - repeated)
        if end > start
        else None
    )


def _ends_in_character(stored: StoredFile, start: int, codec: Codec) -> bool:
    # In a code page such as GBK, only a line end shows where characters begin.
    first = _last_match(stored, start, codec, _LINE_END)
    return codec.ends_in_character(chunks_of(stored, range(first, stored.file.size)))


def _last_record_end(
    stored: StoredFile,
    start: int,
    writing: Writing,
    codec: Codec,
    fmt: Format,
    options: ReadOptions,
    head: bytes,
) -> int:
    size, split = stored.file.size, "line" if fmt.kind == "jsonl" or options.parser else options.split
    if split == "file":
        return size if writing else start
    if fmt.kind == "jsonl":
        if not is_json_lines(next(codec.decode([head]))):  # one document over many lines
            return size if writing == Writing.ENDED else start
        end = _last_match(stored, start, codec, _LINE_END)
        return size if writing and _is_json(codec.view(stored.read_at(end, size - end))) else end
    if writing == Writing.ENDED:
        return size
    return _last_match(
        stored, start, codec, _PARAGRAPH_END if split == "paragraph" and not writing else _LINE_END
    )


def _last_match(stored: StoredFile, start: int, codec: Codec, ending: re.Pattern[str]) -> int:
    size = stored.file.size
    for first in reversed(range(start, size, _TAIL_BYTES)):
        if match := ending.match(codec.view(stored.read_at(first, 2 * _TAIL_BYTES))):
            return first + codec.byte_length(match[0])
    return start


def _last_row_end(stored: StoredFile, start: int, stop: int, codec: Codec) -> int:
    """The last line end outside quotes. A cell may hold line ends, so this reads from `start` on."""
    end, amount = start, _TAIL_BYTES
    while amount <= _LONGEST_ROW:
        rows = _ROWS.match(codec.view(stored.read_at(end, min(amount, stop - end))))
        is_last, end = end + amount >= stop, end + codec.byte_length(rows[0] if rows else "")
        if is_last:
            break
        amount = _TAIL_BYTES if rows else 2 * amount
    return end


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text.removeprefix("\ufeff")), dict | list)
    except (ValueError, RecursionError):
        return False


def _is_complete(stored: StoredFile, fmt: Format, writing: Writing) -> bool:
    """Whether a file that cannot be read in parts has its proper end."""
    size = stored.file.size
    if fmt.compression:
        try:
            deque(unpacked_chunks(stored), maxlen=0)
        except BadFileError:
            return False
        return True
    if fmt.kind in ("zip", "docx", "xlsx", "epub"):
        return zipfile.is_zipfile(stored)
    tail = stored.read_at(max(0, size - 1024), 1024)
    if fmt.kind == "json":
        opening = re.search(rb"[\[{]", stored.read_at(0, 1024))
        return tail.rstrip(b"\0 \t\r\n").endswith(b"]" if opening and opening[0] == b"[" else b"}")
    if fmt.kind == "html" and writing != Writing.ENDED:  # a page need not close what it has opened
        is_open = b"<html" in stored.read_at(0, 1024).lower() and b"</html" not in tail.lower()
        return not is_open and tail.rstrip(b"\0 \t\r\n").endswith(b">")
    if fmt.kind == "warc" and writing != Writing.ENDED:
        return tail.endswith(b"\r\n\r\n")
    if fmt.kind == "pdf":
        return b"%%EOF" in tail
    return tail.endswith(_ENDINGS.get(fmt.kind, b"")) and (fmt.kind != "tar" or size % tarfile.BLOCKSIZE == 0)
