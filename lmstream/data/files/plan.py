"""Cuts a corpus into pieces by its file sizes, and detects whether its files have changed since."""

import copy
import hashlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from lmstream.base import phrases
from lmstream.base.progress import no_progress
from lmstream.data.files.file_types import Format, format_of
from lmstream.data.files.storage import CorpusFile, StoredFile, is_remote, locate
from lmstream.data.files.table import FileTable

PIECE_BYTES = 1 << 20
WINDOW_PIECES, _DOCUMENT_WINDOW_PIECES = 32, 8
_FILES_JUDGED = 4096
_MAX_FILES = 1024  # per piece, because opening a tiny file costs more than reading it
_BYTES_SAMPLED = 4096
_FILES_IN_THE_SAMPLE = 8
_FILES_WITH_A_DIGEST = 64


@dataclass(frozen=True)
class Span:
    """A range of one file's stored bytes."""

    file: CorpusFile
    start: int
    stop: int


Piece = tuple[Span, ...]


class Plan:
    """A corpus cut into numbered pieces. A piece is several small files, a document, or a span of a file."""

    def __init__(
        self,
        files: Sequence[CorpusFile],
        piece_bytes: int = PIECE_BYTES,
        window_pieces: int = WINDOW_PIECES,
    ) -> None:
        self.piece_bytes = piece_bytes
        self.window_pieces = window_pieces
        self.files = FileTable.of(files)  # without those that `extend` adds
        self.size = 0
        self._added = FileTable.of([])
        # A group is the files of one piece, or the one file of several.
        self._first_files = array("I", [0])  # of each group
        self._first_pieces = array("I", [0])  # of each group
        self._sizes = array("q")  # of each piece
        self._cut(self.files.sizes)

    def extend(self, files: Sequence[CorpusFile]) -> None:
        """Adds files. Every earlier piece keeps its number and its content."""
        for file in files:
            self._added.append(file)
        self._cut([file.size for file in files])

    def copy(self) -> "Plan":
        return self.unpack(self.pack())

    def over(self, files: FileTable) -> "Plan":
        """The same pieces, of files that have the same names and sizes. Only one of the two may grow."""
        plan = copy.copy(self)
        plan.files = files
        return plan

    def pack(self) -> Any:
        """All but `files`, as plain values for a `StartCache`."""
        return self.size, self._added.pack(), self._first_files, self._first_pieces, self._sizes

    def unpack(self, packed: Any) -> "Plan":
        """Returns the plan that has grown from one like this, and was then packed."""
        plan = copy.copy(self)
        plan.size, added, first_files, first_pieces, sizes = packed
        plan._added = FileTable.unpack(added)
        plan._first_files = array("I", first_files)
        plan._first_pieces = array("I", first_pieces)
        plan._sizes = array("q", sizes)
        return plan

    def __len__(self) -> int:
        return self._first_pieces[-1]

    def has_file(self, name: str) -> bool:
        return name in self.files.names or name in self._added.names

    def file_named(self, name: str, skipped: int = 0) -> CorpusFile | None:
        """Finds a file, or the part that was appended to it after so many `skipped` bytes."""
        for table in (self.files, self._added):
            for row, own in enumerate(table.names):
                if own == name and table.skipped[row] == skipped:
                    return table[row]
        return None

    def piece(self, index: int) -> Piece:
        group = bisect_right(self._first_pieces, index) - 1
        start = (index - self._first_pieces[group]) * self.piece_bytes
        stop = start + self._sizes[index]
        files = map(self._file, range(self._first_files[group], self._first_files[group + 1]))
        return tuple(Span(file, start, min(stop, file.size)) for file in files)

    def spans_of(self, is_wanted: Callable[[str], bool]) -> Iterator[Span]:
        """Yields the spans of the files whose names are wanted, in order."""
        for number, name in enumerate(chain(self.files.names, self._added.names)):
            if is_wanted(name):
                file = self._file(number)
                group = bisect_right(self._first_files, number) - 1
                for part, index in enumerate(range(self._first_pieces[group], self._first_pieces[group + 1])):
                    start = part * self.piece_bytes
                    yield Span(file, start, min(start + self._sizes[index], file.size))

    def size_of(self, pieces: Sequence[int]) -> int:
        if isinstance(pieces, range) and pieces.step == 1:
            return sum(self._sizes[pieces.start : pieces.stop])
        return sum(map(self._sizes.__getitem__, pieces))

    def sequential_files(self, among: range | None = None) -> list[range]:
        """Returns the piece numbers of each large file that can only be read from its start."""
        among, edges = range(len(self)) if among is None else among, self._first_pieces
        groups = range(bisect_left(edges, among.start), bisect_left(edges, among.stop))
        return [
            range(edges[group], edges[group + 1])
            for group in groups
            if edges[group + 1] - edges[group] > 1 and self._format(group).is_sequential
        ]

    def _file(self, number: int) -> CorpusFile:
        planned = len(self.files)
        return self.files[number] if number < planned else self._added[number - planned]

    def _format(self, group: int) -> Format:
        return format_of(self._file(self._first_files[group]).name)

    def _cut(self, sizes: Sequence[int]) -> None:
        """Makes groups of the newest files, which have these sizes."""
        edges = array("q", accumulate(sizes, initial=0))
        first = 0
        while first < len(sizes):
            limit = min(first + _MAX_FILES, len(sizes))
            fitting = bisect_right(edges, edges[first] + self.piece_bytes, first, limit + 1) - 1
            after = max(fitting, first + 1)
            self._add_group(after - first, edges[after] - edges[first])
            first = after

    def _add_group(self, files: int, left: int) -> None:
        self.size += left
        if left > self.piece_bytes and not self._format(-1).is_document:
            whole_pieces = (left - 1) // self.piece_bytes
            self._sizes += array("q", [self.piece_bytes]) * whole_pieces
            left -= whole_pieces * self.piece_bytes
        self._sizes.append(left)
        self._first_pieces.append(len(self._sizes))
        self._first_files.append(self._first_files[-1] + files)


def new_plan(files: Sequence[CorpusFile]) -> Plan:
    """Documents are slow to read, so a corpus of them has smaller windows, for an earlier first step."""
    sample = _evenly_spaced(files, _FILES_JUDGED) if files else []
    documents = sum(file.size for file in sample if format_of(file.name).is_document)
    is_slow = 4 * documents > sum(file.size for file in sample)
    return Plan(files, window_pieces=_DOCUMENT_WINDOW_PIECES if is_slow else WINDOW_PIECES)


def describe_differences(planned: Sequence[CorpusFile], found: Sequence[CorpusFile]) -> list[str]:
    before = {file.name: file.size for file in planned}
    now = {file.name: file.size for file in found}
    differences = [f"{name} is missing" for name in before if name not in now]
    differences += [f"{name} is new" for name in now if name not in before]
    for name, size in before.items():
        if now.get(name, size) != size:
            differences.append(f"{name} had {size:,} bytes and now has {now[name]:,}")
    return list(map(phrases.one_line, differences))


def sampled_files(files: Sequence[CorpusFile]) -> Sequence[CorpusFile]:
    return _evenly_spaced(files, _FILES_IN_THE_SAMPLE)


def digest_of(root: str, files: Sequence[CorpusFile]) -> str:
    """Hashes a few bytes of each file, to tell apart corpora that have the same names and sizes."""
    digest = hashlib.sha256()
    for file in files:
        stored = StoredFile(root, file, no_progress)
        for offset in (0, file.size // 2):
            digest.update(stored.read_at(offset, _BYTES_SAMPLED))
    return digest.hexdigest()


def file_digests(root: str, files: Sequence[CorpusFile]) -> dict[str, str]:
    """Hashes up to 64 files, each on its own. Remote ones are skipped, as requests delay the first step."""
    chosen = _evenly_spaced(files, _FILES_WITH_A_DIGEST)
    return {file.name: digest_of(root, [file]) for file in chosen if not is_remote(locate(root, file.name))}


def _evenly_spaced(files: Sequence[CorpusFile], limit: int) -> Sequence[CorpusFile]:
    return files[:: -(-len(files) // limit)]
