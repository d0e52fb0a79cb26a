"""The files that a run has lost. An inbox may lose one a minute for months, so none is an object."""

import copy
import marshal
import threading
import zlib
from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, Self

from lmstream.data.files.storage import VANISHED
from lmstream.data.files.table import Strings
from lmstream.data.formats.followed_file import opening_of
from lmstream.data.texts.records import FilePlace

_ROWS = 1 << 32  # so that a hash and a row make one number that sorts like the pair
_BUCKETS = 256  # so that an insertion moves little


class LostFile(NamedTuple):
    """What is kept of a file that is gone, so that it is known if it comes back."""

    place: FilePlace
    how: str
    since: tuple[int, int]  # the epoch and window from which it is missing


@dataclass
class _Losses:
    """A row for each loss, which is found by the file's name and its `_clues`. Rows are only ever added."""

    names: Strings = field(default_factory=Strings)
    records: bytearray = field(default_factory=bytearray)
    edges: "array[int]" = field(default_factory=lambda: array("I", [0]))
    index: "dict[int, array[int]]" = field(default_factory=lambda: defaultdict(partial(array, "Q")))
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, name: str, lost: LostFile) -> int:
        (path, size, version, fingerprint), how, since = lost
        # The usual values are left out. So is the version, where a fingerprint tells the file.
        path = "" if path == name else path
        how = "" if how == VANISHED else how
        version = "" if fingerprint else version
        with self.lock:
            row = len(self.edges) - 1
            self.names.append(name)
            self.records += marshal.dumps((path, size, version, fingerprint, how, since))
            self.edges.append(len(self.records))
            for hashed in map(_hash, [name, *_clues(lost.place)]):
                insort(self.index[hashed % _BUCKETS], hashed * _ROWS + row)
        return row

    def read(self, row: int) -> LostFile:
        record = self.records[self.edges[row] : self.edges[row + 1]]
        path, size, version, fingerprint, how, since = marshal.loads(record)
        return LostFile(
            FilePlace(path or self.names[row], size, version, fingerprint), how or VANISHED, since
        )

    def rows_like(self, key: str) -> Iterator[int]:
        """Those with a name or a clue that has the same hash, the latest first."""
        first = (hashed := _hash(key)) * _ROWS
        with self.lock:
            bucket = self.index[hashed % _BUCKETS]
            found = bucket[bisect_left(bucket, first) : bisect_left(bucket, first + _ROWS)]
        return (each - first for each in reversed(found))


class LostFiles(Collection[str]):
    """Their names, the latest last. Copies share the rows, and each marks those that hold for it."""

    def __init__(self) -> None:
        self._losses = _Losses()
        self._holds = bytearray()  # by row
        self._count = 0

    def copy(self) -> Self:
        lost = copy.copy(self)
        lost._holds = self._holds[:]
        return lost

    def pack(self) -> Any:
        """As plain values, for a `StartCache`."""
        losses = self._losses
        return losses.names.pack(), losses.records, losses.edges, dict(losses.index), self._holds

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        names, records, edges, index, holds = packed
        lost = cls()
        lost._losses = _Losses(Strings.unpack(names), bytearray(records), array("I", edges))
        lost._losses.index.update({bucket: array("Q", entries) for bucket, entries in index.items()})
        lost._holds = bytearray(holds)
        lost._count = holds.count(1)
        return lost

    def __len__(self) -> int:
        return self._count

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._row_of(name) is not None

    def __iter__(self) -> Iterator[str]:
        return compress(self._losses.names, self._holds)

    def latest(self) -> Iterator[LostFile]:
        return (self._losses.read(row) for row in reversed(range(len(self._holds))) if self._holds[row])

    def __getitem__(self, name: str) -> LostFile:
        if (row := self._row_of(name)) is None:
            raise KeyError(name)
        return self._losses.read(row)

    def add(self, name: str, lost: LostFile) -> None:
        """Adds a file that is not among them."""
        row = self._losses.add(name, lost)
        self._holds += bytes(row - len(self._holds)) + b"\1"
        self._count += 1

    def pop(self, name: str) -> LostFile:
        if (row := self._row_of(name)) is None:
            raise KeyError(name)
        self._holds[row] = 0
        self._count -= 1
        return self._losses.read(row)

    def with_clue(self, clue: str) -> Iterator[str]:
        """The files that have this among their `_clues`, the latest first."""
        for row in self._rows_like(clue):
            if clue in _clues(self._losses.read(row).place):
                yield self._losses.names[row]

    def _row_of(self, name: str) -> int | None:
        for row in self._rows_like(name) if self._count else ():
            if self._losses.names[row] == name:
                return row
        return None

    def _rows_like(self, key: str) -> Iterator[int]:
        return (row for row in self._losses.rows_like(key) if row < len(self._holds) and self._holds[row])


def _hash(key: str) -> int:
    return zlib.crc32(key.encode(errors="surrogatepass"))  # `hash` differs in each process


def _clues(place: FilePlace) -> list[str]:
    """What a lost file is looked up by, so that no search goes through all that were lost."""
    if place.fingerprint:
        return [place.fingerprint, opening_of(place.fingerprint)]
    return [outward_clue(place.path, place.size)] if place.size else []


def outward_clue(path: str, size: int) -> str:
    """For a file without a fingerprint. It is known again in another folder, but not under another name."""
    return f"{size} {path.rpartition('/')[2]}"
