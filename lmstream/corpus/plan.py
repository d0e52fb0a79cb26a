"""Cuts a corpus into pieces by its file sizes, and detects whether its files have changed since."""

import hashlib
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lmstream import phrases
from lmstream.corpus.file_types import format_of
from lmstream.corpus.storage import CorpusFile, StoredFile, is_remote, locate
from lmstream.progress import no_progress

PIECE_BYTES = 1 << 20
WINDOW_PIECES = 32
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
    """A corpus cut into numbered pieces. A piece is several small files, or one span of a large file."""

    def __init__(
        self, files: Sequence[CorpusFile], piece_bytes: int = PIECE_BYTES, window_pieces: int = WINDOW_PIECES
    ) -> None:
        self.files = files
        self.piece_bytes = piece_bytes
        self.window_pieces = window_pieces
        self.size = sum(file.size for file in files)
        self._groups = _group_files(files, piece_bytes)
        group_sizes = np.array([sum(file.size for file in group) for group in self._groups])
        group_pieces = np.maximum(1, -(-group_sizes // piece_bytes))
        self._first_pieces: list[int] = [0, *np.cumsum(group_pieces).tolist()]
        self._piece_sizes = np.full(len(self), piece_bytes)
        self._piece_sizes[np.cumsum(group_pieces) - 1] = group_sizes - (group_pieces - 1) * piece_bytes

    def __len__(self) -> int:
        return self._first_pieces[-1]

    def piece(self, index: int) -> Piece:
        group = bisect_right(self._first_pieces, index) - 1
        start = (index - self._first_pieces[group]) * self.piece_bytes
        files = self._groups[group]
        return tuple(Span(file, start, min(start + self.piece_bytes, file.size)) for file in files)

    def size_of(self, pieces: Sequence[int]) -> int:
        return int(self._piece_sizes[list(pieces)].sum())

    def sequential_files(self) -> list[range]:
        """Returns the piece numbers of each large file that can only be read from its start."""
        ranges = (range(first, after) for first, after in pairwise(self._first_pieces))
        return [
            pieces
            for group, pieces in zip(self._groups, ranges, strict=True)
            if len(pieces) > 1 and format_of(group[0].name).is_sequential
        ]


def _group_files(files: Sequence[CorpusFile], piece_bytes: int) -> list[list[CorpusFile]]:
    groups: list[list[CorpusFile]] = []
    room = -1
    for file in files:
        if file.size > room or len(groups[-1]) == _MAX_FILES:
            groups.append([])
            room = piece_bytes
        groups[-1].append(file)
        room -= file.size
    return groups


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
