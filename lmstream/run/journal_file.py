"""Where a journal's lines are kept: in journal.jsonl, or in the memory of a process that writes nothing."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from lmstream.base import atomic
from lmstream.base.disk import mount_errors_explained
from lmstream.base.formats import unreadable


class Lines(Protocol):
    """Lines that can be read in order, and added to."""

    def __iter__(self) -> Iterator[bytes]: ...

    def append(self, line: bytes, /) -> None: ...


class JournalFile:
    """The lines of journal.jsonl. A line that a kill or a power cut has torn is not among them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._was_there = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            with mount_errors_explained(self._path):
                if self._path.exists():
                    self._was_there = True
                    with self._path.open("rb") as stream:
                        yield from whole_lines(stream)
        except OSError as error:
            raise unreadable(self._path, error) from error

    def append(self, line: bytes) -> None:
        """Returns when the line is on the disk. After an error, it may be called again with the same line."""
        # If the file has been deleted this raises, as a new one would lack the run's start.
        tail = self._tail(len(line)) if self._was_there or self._path.exists() else b""
        if tail == line:  # it was written, and only the sync failed
            atomic.sync(self._path)
        elif tail.endswith(b"\n"):
            atomic.append(self._path, line)
        else:
            atomic.write_file(self._path, b"".join([*self, line]))
        self._was_there = True

    def _tail(self, size: int) -> bytes:
        with self._path.open("rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - size))
            return stream.read()


def lines_in(content: bytes) -> list[bytes]:
    return list(whole_lines(io.BytesIO(content)))


def whole_lines(lines: Iterable[bytes]) -> Iterator[bytes]:
    for line in lines:
        if line.endswith(b"\n"):
            yield line
        elif _is_json(line):  # an editor has left out the last line end
            yield line + b"\n"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
