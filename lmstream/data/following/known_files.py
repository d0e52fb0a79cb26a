"""The files that a run has taken in, where they lie now, and which of them it has lost."""

import copy
import marshal
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from lmstream.data.files.storage import VANISHED, CorpusFile
from lmstream.data.formats.followed_file import opening_of
from lmstream.data.texts.records import FilePlace

_LOST_FILES_COMPARED = 64  # the most recent of those that begin like a new file
_CLUE_BUCKETS = 1 << 12


class Changes(NamedTuple):
    """What has happened to the files of one source."""

    added: Sequence[CorpusFile] = ()
    gone: Mapping[str, str] = {}  # what happened, by name
    back: Sequence[str] = ()  # they were gone, and are there again
    places: Mapping[str, FilePlace] = {}  # of the files that have arrived, grown or moved

    @classmethod
    def parse(
        cls,
        added: Iterable[Sequence[Any]],
        gone: Mapping[str, str],
        back: Sequence[str],
        places: Mapping[str, Sequence[Any]] | None = None,
    ) -> Self:
        files = [
            CorpusFile(name, size, version, followed=True, head=head, skipped=skipped)
            for name, size, version, head, skipped in added
        ]
        return cls(files, gone, back, {name: FilePlace(*place) for name, place in (places or {}).items()})

    def stored(self) -> dict[str, Any]:
        added = [[file.name, file.size, file.version, file.head, file.skipped] for file in self.added]
        places = {"places": {name: list(place) for name, place in self.places.items()}} if self.places else {}
        return {"added": added, "gone": dict(self.gone), "back": list(self.back), **places}

    def all_places(self) -> dict[str, FilePlace]:
        """With those of the added files that have none: they lie under their own names."""
        places = dict(self.places)
        for file in self.added:
            if file.name not in self.places:
                places[file.name] = FilePlace(file.name, file.stored_size, file.version)
        return places


class LostFile(NamedTuple):
    """What is kept of a file that is gone, so that it is known if it comes back."""

    place: FilePlace
    how: str
    since: tuple[int, int]  # the epoch and window from which it is missing


class KnownFiles:
    """The files that a run has taken in. Each keeps its first name for good, wherever it goes.

    An inbox may lose a file a minute for months, so a lost file is kept as a few packed bytes.
    """

    def __init__(self, places: Mapping[str, FilePlace]) -> None:
        self.places = dict(places)  # of the files that are there, by name
        self.by_path = {place.path: name for name, place in places.items()}
        self.gone: dict[str, bytes] = {}  # by name, the latest last; `lost` unpacks one
        # Names, by the hash of each of their `_clues`. It only narrows a search, so copies can share it.
        self._by_clue: dict[int, list[str]] = defaultdict(list)

    def __contains__(self, name: str) -> bool:
        return name in self.places or name in self.gone

    def copy(self) -> Self:
        known = copy.copy(self)
        known.places = self.places.copy()
        known.by_path = self.by_path.copy()
        known.gone = self.gone.copy()
        return known

    def pack(self) -> Any:
        """As plain values, for a `StartCache`."""
        places = {name: tuple(place) for name, place in self.places.items()}
        return places, self.by_path, self.gone, dict(self._by_clue)

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        known = cls({})
        places, known.by_path, known.gone, by_clue = packed
        known.places = {name: FilePlace(*place) for name, place in places.items()}
        known._by_clue.update(by_clue)
        return known

    def apply(self, changes: Changes, at: tuple[int, int] = (0, 0)) -> None:
        """`at` is the epoch and window from which the changes apply."""
        for name in changes.back:
            if name in self.gone:
                self._put(name, self.lost(name).place)
                del self.gone[name]
        for name, how in changes.gone.items():
            if name not in self.gone:
                self._lose(name, self._take(name), how, at)
        for name, place in changes.all_places().items():
            if name in self.gone:  # a look saw it grow just before a read failed
                self._lose(name, place, *self.lost(name)[1:])
            else:
                self._put(name, place)

    def place(self, name: str) -> FilePlace:
        """Where a file lies, or lay when it was lost."""
        return self.places.get(name) or self.lost(name).place

    def lost(self, name: str) -> LostFile:
        path, size, version, fingerprint, how, since = marshal.loads(self.gone[name])
        return LostFile(FilePlace(path or name, size, version, fingerprint), how or VANISHED, since)

    def present(self) -> list[CorpusFile]:
        return [CorpusFile(path, self.places[name].size) for path, name in self.by_path.items()]

    def lost_with(self, clue: str) -> list[str]:
        """The latest lost files that have this among their `_clues`."""
        alike: list[str] = []
        for name in reversed(self._by_clue.get(_bucket(clue), [])):
            if name in self.gone and name not in alike and clue in _clues(self.lost(name).place):
                alike.append(name)
            if len(alike) == _LOST_FILES_COMPARED:
                break
        return alike

    def unused_name(self, path: str) -> str:
        """A new file at the path of an earlier one gets a number before its name."""
        folder, slash, base = path.rpartition("/")
        return f"{folder}{slash}({len(self.places) + len(self.gone)}) {base}" if path in self else path

    def _put(self, name: str, place: FilePlace) -> None:
        if (before := self.places.get(name)) and self.by_path.get(before.path) == name:
            del self.by_path[before.path]
        self.places[name] = place
        self.by_path[place.path] = name

    def _take(self, name: str) -> FilePlace:
        place = self.places.pop(name, None) or FilePlace(name, 0)
        if self.by_path.get(place.path) == name:
            del self.by_path[place.path]
        return place

    def _lose(self, name: str, place: FilePlace, how: str, since: tuple[int, int]) -> None:
        path, size, version, fingerprint = place
        # The usual values are left out. So is the version, where a fingerprint tells the file.
        path = "" if path == name else path
        how = "" if how == VANISHED else how
        version = "" if fingerprint else version
        self.gone[name] = marshal.dumps((path, size, version, fingerprint, how, since))
        for clue in _clues(place):
            self._by_clue[_bucket(clue)].append(name)


def _bucket(clue: str) -> int:
    return zlib.crc32(clue.encode(errors="surrogatepass")) % _CLUE_BUCKETS  # `hash` differs in each process


def _clues(place: FilePlace) -> list[str]:
    """What a lost file is looked up by, so that no search goes through all that were lost."""
    if place.fingerprint:
        return [place.fingerprint, opening_of(place.fingerprint)]
    return [outward_clue(place.path, place.size)] if place.size else []


def outward_clue(path: str, size: int) -> str:
    """For a file without a fingerprint. It is known again in another folder, but not under another name."""
    return f"{size} {path.rpartition('/')[2]}"
