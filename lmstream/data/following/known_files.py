"""The files that a run has taken in, where they lie now, and which of them it has lost."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

from lmstream.data.files.storage import CorpusFile
from lmstream.data.following.lost_files import LostFile, LostFiles
from lmstream.data.texts.records import FilePlace

_LOST_FILES_COMPARED = 64  # the most recent of those that begin like a new file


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


class KnownFiles:
    """The files that a run has taken in. Each keeps its first name for good, wherever it goes."""

    def __init__(self, places: Mapping[str, FilePlace]) -> None:
        self.places = dict(places)  # of the files that are there, by name
        self.by_path = {place.path: name for name, place in places.items()}
        self.gone = LostFiles()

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
        return places, self.by_path, self.gone.pack()

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        known = cls({})
        places, known.by_path, gone = packed
        known.places = {name: FilePlace(*place) for name, place in places.items()}
        known.gone = LostFiles.unpack(gone)
        return known

    def apply(self, changes: Changes, at: tuple[int, int] = (0, 0)) -> None:
        """`at` is the epoch and window from which the changes apply."""
        for name in changes.back:
            if name in self.gone:
                self._put(name, self.gone.pop(name).place)
        for name, how in changes.gone.items():
            if name not in self.gone:
                self.gone.add(name, LostFile(self._take(name), how, at))
        for name, place in changes.all_places().items():
            if name in self.gone:  # a look saw it grow just before a read failed
                self.gone.add(name, self.gone.pop(name)._replace(place=place))
            else:
                self._put(name, place)

    def place(self, name: str) -> FilePlace:
        """Where a file lies, or lay when it was lost."""
        return self.places.get(name) or self.gone[name].place

    def present(self) -> list[CorpusFile]:
        return [CorpusFile(path, self.places[name].size) for path, name in self.by_path.items()]

    def lost_with(self, clue: str) -> list[str]:
        """The latest lost files that this clue fits."""
        return list(islice(self.gone.with_clue(clue), _LOST_FILES_COMPARED))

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
