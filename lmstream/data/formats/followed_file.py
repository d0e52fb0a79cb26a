"""Reads a file of a followed corpus wherever it lies now, and tells it from other files by its content."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import IO

from lmstream.base.disk import is_missing
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import (
    REWRITTEN,
    VANISHED,
    CorpusFile,
    FileLostError,
    StoredFile,
    is_remote,
    locate,
)
from lmstream.data.formats.decompress import unpacked_chunks
from lmstream.data.texts.records import BadFileError, FilePlace

SAMPLE_BYTES = 4096
_OPENING_BYTES = 64
_PART = 8  # characters of a fingerprint, for each of its two parts that need only the head
_UNPACKED_FILES = 4


class FollowedFile(StoredFile):
    """A file that may be renamed, compressed or replaced while a run reads it, as by logrotate or rsync."""

    def __init__(
        self, root: str, file: CorpusFile, on_progress: ProgressCallback, places: Mapping[str, FilePlace]
    ) -> None:
        super().__init__(root, file, on_progress)
        self._corpus_root = root
        self._places = places
        self._remote: StoredFile | None = None  # kept, because it reads ahead

    def read_at(self, start: int, amount: int) -> bytes:
        """Raises FileLostError rather than return the bytes of another file that has taken its path."""
        root, name = self._corpus_root, self.file.name
        place = self._places.get(name) or FilePlace(name, 0)
        location = locate(root, place.path)
        try:
            if is_remote(location):
                if not self._remote or self._remote.location != location:
                    self._remote = StoredFile(root, replace(self.file, name=place.path), self.on_progress)
                return self._remote.read_at(start, amount)
            if is_missing(location):
                raise FileLostError(root, name, VANISHED)
            copy = _unpacked(location) if is_packed(name, place.path) else None
            data = self._stored_at(location, copy, self.file).read_at(start, amount)
            if place.fingerprint:
                known = self._stored_at(location, copy, CorpusFile(name, place.size, followed=True))
                if fingerprint(known, place.size) != place.fingerprint:
                    raise FileLostError(root, name, REWRITTEN)
            return data
        except FileLostError as error:
            raise FileLostError(root, name, error.how) from None

    def _stored_at(self, location: str, copy: IO[bytes] | None, file: CorpusFile) -> StoredFile:
        stored = StoredFile(self._corpus_root, file, self.on_progress)
        stored.location = f"/dev/fd/{copy.fileno()}" if copy else location
        return stored


def open_file(
    root: str, file: CorpusFile, on_progress: ProgressCallback, places: Mapping[str, FilePlace]
) -> StoredFile:
    if file.followed:
        return FollowedFile(root, file, on_progress, places)
    return StoredFile(root, file, on_progress)


def fingerprint(stored: StoredFile, size: int) -> str:
    """Identifies a file's first `size` bytes, by their beginning, their middle and their end."""
    amount = min(size, SAMPLE_BYTES)
    head = stored.read_at(0, amount)
    digest = hashlib.sha256(b"%d " % size + head)
    if size > amount:
        digest.update(stored.read_at((size - amount) // 2, amount))
        digest.update(stored.read_at(size - amount, amount))
    return head_fingerprint(head) + digest.hexdigest()[: 2 * _PART]


def head_fingerprint(head: bytes) -> str:
    """The start of the fingerprint of every file that has these first SAMPLE_BYTES."""
    return "".join(hashlib.sha256(part).hexdigest()[:_PART] for part in (head[:_OPENING_BYTES], head))


def opening_of(fingerprint: str) -> str:
    """The part of a fingerprint that even a short file keeps as it grows."""
    return fingerprint[:_PART]


def is_packed(name: str, path: str) -> bool:
    """Whether the file that joined as `name` has been compressed since."""
    return path != name and bool(format_of(path).compression) and not format_of(name).compression


def content_size(root: str, name: str, listed: CorpusFile) -> int:
    """The size of the file `name`, if it is the one that is `listed`."""
    if not is_packed(name, listed.name):
        return listed.size
    return os.fstat(_unpacked(locate(root, listed.name)).fileno()).st_size


def _unpacked(location: str) -> IO[bytes]:
    stat = os.stat(location)
    folder, name = os.path.split(location)
    return _unpack(folder, CorpusFile(name, stat.st_size, followed=True), stat.st_mtime_ns)


@lru_cache(_UNPACKED_FILES)
def _unpack(folder: str, file: CorpusFile, modified: int) -> IO[bytes]:
    """A copy that can be read at any offset. It has no name, so a killed run leaves nothing behind."""
    copy = tempfile.TemporaryFile()  # noqa: SIM115
    with suppress(BadFileError):  # a file that is cut short then counts as shrunk
        copy.writelines(unpacked_chunks(StoredFile(folder, file, no_progress)))
    copy.flush()
    return copy
