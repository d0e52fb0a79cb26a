"""Holds many files in a few packed columns, which are quick to store, load and compare."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self, overload

from lmstream.data.files.storage import CorpusFile

_END = b"\xff"  # of each string. UTF-8 has no such byte.
_ERRORS = "surrogatepass"  # a file's name need not be valid UTF-8


@dataclass
class Strings:
    """A list of strings without an object for each."""

    _bytes: bytearray = field(default_factory=lambda: bytearray(_END))
    _starts: "array[int]" = field(default_factory=lambda: array("I", [1]))

    @classmethod
    def of(cls, strings: Iterable[str]) -> Self:
        encoded = [each.encode("utf-8", _ERRORS) + _END for each in strings]
        return cls(bytearray().join([_END, *encoded]), array("I", accumulate(map(len, encoded), initial=1)))

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls(bytearray(_END) * (count + 1), array("I", range(1, count + 2)))

    def append(self, string: str) -> None:
        self._bytes += string.encode("utf-8", _ERRORS) + _END
        self._starts.append(len(self._bytes))

    def __getitem__(self, index: int) -> str:
        return self._bytes[self._starts[index] : self._starts[index + 1] - 1].decode("utf-8", _ERRORS)

    def __iter__(self) -> Iterator[str]:
        for each in bytes(self._bytes).split(_END)[1:-1]:
            yield each.decode("utf-8", _ERRORS)

    def __contains__(self, string: str) -> bool:
        return _END + string.encode("utf-8", _ERRORS) + _END in self._bytes

    def has_ending(self, ending: str) -> bool:
        return ending.encode() + _END in self._bytes

    def pack(self) -> Any:
        return self._bytes, self._starts

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        content, starts = packed
        return cls(bytearray(content), array("I", starts))


@dataclass(repr=False)
class FileTable(Sequence[CorpusFile]):
    """A list of files, with a column for each field of `CorpusFile`. It makes one only when asked for it."""

    names: Strings
    sizes: "array[int]"
    versions: Strings
    pinned: Strings
    followed: bytearray
    heads: "array[int]"
    skipped: "array[int]"

    @classmethod
    def of(cls, files: Sequence[CorpusFile]) -> "FileTable":
        if isinstance(files, FileTable):
            return files
        table = cls.from_columns([], [], [])
        for file in files:
            table.append(file)
        return table

    @classmethod
    def from_columns(
        cls, names: Sequence[str], sizes: Iterable[int], versions: Iterable[str], pinned: Sequence[str] = ()
    ) -> Self:
        """Whole files, which are not followed."""
        table = cls._whole(Strings.of(names), array("q", sizes), Strings.of(versions))
        return replace(table, pinned=Strings.of(pinned)) if any(pinned) else table

    @classmethod
    def _whole(cls, names: Strings, sizes: "array[int]", versions: Strings) -> Self:
        zeros = array("q", [0]) * len(sizes)
        return cls(names, sizes, versions, Strings.empty(len(sizes)), bytearray(len(sizes)), zeros, zeros[:])

    def append(self, file: CorpusFile) -> None:
        self.names.append(file.name)
        self.sizes.append(file.size)
        self.versions.append(file.version)
        self.pinned.append(file.pinned)
        self.followed.append(file.followed)
        self.heads.append(file.head)
        self.skipped.append(file.skipped)

    def as_stored(self) -> Self:
        """With only the names, sizes and versions, which plan.json keeps."""
        return self._whole(self.names, self.sizes, self.versions)

    def has_same_files(self, other: Self) -> bool:
        """By their names and sizes."""
        return self.names == other.names and self.sizes == other.sizes

    def __len__(self) -> int:
        return len(self.sizes)

    @overload
    def __getitem__(self, index: int) -> CorpusFile: ...

    @overload
    def __getitem__(self, index: slice) -> list[CorpusFile]: ...

    def __getitem__(self, index: int | slice) -> CorpusFile | list[CorpusFile]:
        rows = range(len(self))
        return list(map(self._row, rows[index])) if isinstance(index, slice) else self._row(rows[index])

    def __iter__(self) -> Iterator[CorpusFile]:
        columns = (self.names, self.sizes, self.versions, self.pinned, map(bool, self.followed))
        return map(CorpusFile, *columns, self.heads, self.skipped)

    def pack(self) -> Any:
        """As plain values, for a `StartCache`. They share the table's memory."""
        strings = [each.pack() for each in (self.names, self.versions, self.pinned)]
        return strings, [self.sizes, self.heads, self.skipped], self.followed

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        strings, numbers, followed = packed
        names, versions, pinned = map(Strings.unpack, strings)
        sizes, heads, skipped = (array("q", each) for each in numbers)
        return cls(names, sizes, versions, pinned, bytearray(followed), heads, skipped)

    def _row(self, row: int) -> CorpusFile:
        return CorpusFile(
            self.names[row],
            self.sizes[row],
            self.versions[row],
            self.pinned[row],
            bool(self.followed[row]),
            self.heads[row],
            self.skipped[row],
        )
