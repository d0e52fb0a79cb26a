"""Compares a followed corpus with what a run knows of it, and finds the files that are ready to join."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from lmstream.corpus.file_types import format_of
from lmstream.corpus.growth import Writing, whole_part
from lmstream.corpus.records import ReadOptions
from lmstream.corpus.storage import VANISHED, CorpusFile, FileLostError, is_remote, locate, loss_of
from lmstream.progress import ProgressCallback

_QUIET_SECONDS = 5.0  # a file that has not changed for this long is not being written
_BUSY_SECONDS = 20.0  # a file that never rests gives its whole records this often
_ENDED_SECONDS = 300.0  # after this long, a last line without its line end is taken to be whole
_REPLACED = "is back with another size, and needs a new name to be trained on"


class Changes(NamedTuple):
    """What has happened to the files of one source. A `files` entry of the journal stores it."""

    added: Sequence[CorpusFile] = ()
    gone: Mapping[str, str] = {}  # what happened, by name
    back: Sequence[str] = ()  # they had vanished, and are there again

    @classmethod
    def parse(cls, entry: Mapping[str, Any]) -> Self:
        added = [
            CorpusFile(name, size, version, followed=True, head=head, skipped=skipped)
            for name, size, version, head, skipped in entry["added"]
        ]
        return cls(added, entry["gone"], entry["back"])

    def stored(self) -> dict[str, Any]:
        added = [[file.name, file.size, file.version, file.head, file.skipped] for file in self.added]
        return {"added": added, "gone": dict(self.gone), "back": list(self.back)}


@dataclass
class KnownFiles:
    """How much of each file a run has taken in, and which files it has lost."""

    sizes: dict[str, int]
    gone: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, planned: Iterable[tuple[str, int]], changes: Iterable[Changes]) -> Self:
        """`planned` has the name and size of each file that the run began with."""
        known = cls(dict(planned))
        for each in changes:
            known.apply(each)
        return known

    def apply(self, changes: Changes) -> None:
        self.sizes |= {file.name: file.stored_size for file in changes.added}
        self.gone = {name: how for name, how in self.gone.items() if name not in changes.back} | dict(
            changes.gone
        )

    def present(self) -> list[CorpusFile]:
        return [CorpusFile(name, size) for name, size in self.sizes.items() if name not in self.gone]


class _Pending(NamedTuple):
    """A file with bytes that the run has not taken in."""

    state: tuple[int, str]  # its size and version
    noticed: float
    changed: float
    tried: Writing | None = None  # it had no whole record in this state, so it need not be read again


@dataclass
class FileWatcher:
    """Turns successive listings of one source into `Changes`."""

    root: str
    known: KnownFiles
    options: ReadOptions
    least_bytes: int  # less than this would not fill a block, so it waits for more
    on_progress: ProgressCallback
    pending: dict[str, _Pending] = field(default_factory=dict)

    def look(self, files: Sequence[CorpusFile], now: float) -> Changes:
        """Returns what has changed, and from then on takes that as known. `now` is the time of day."""
        known, sizes = self.known, {file.name: file.size for file in files}
        gone = {
            name: how
            for name, size in known.sizes.items()
            if sizes.get(name) != size
            and name not in known.gone
            and (how := loss_of(name, size, sizes.get(name)))
        }
        returned = [
            name for name, how in known.gone.items() if how in (VANISHED, _REPLACED) and name in sizes
        ]
        back = [name for name in returned if sizes[name] == known.sizes[name]]
        gone |= {name: _REPLACED for name in returned if name not in back and known.gone[name] == VANISHED}
        grown = [file for file in files if file.size > known.sizes.get(file.name, 0)]
        grown = [file for file in grown if file.name not in gone and file.name not in known.gone]
        self.pending = {file.name: self._seen(file, now) for file in grown}
        added = [part for file in grown if (part := self._whole_part(file, now))]
        if sum(part.size - part.head for part in added) < self.least_bytes:
            added = []
        for part in added:
            del self.pending[part.name]
        known.apply(changes := Changes(added, gone, back))
        return changes

    def stuck(self, now: float) -> list[str]:
        """The files that nobody has written to for long, and that still have no whole record."""
        return [
            name for name, each in self.pending.items() if each.tried and now - each.changed > _ENDED_SECONDS
        ]

    def _seen(self, file: CorpusFile, now: float) -> _Pending:
        state, before = (file.size, file.version), self.pending.get(file.name)
        if before and before.state == state:
            return before
        return _Pending(
            state, before.noticed if before else now, now if before else _changed_at(self.root, file, now)
        )

    def _whole_part(self, file: CorpusFile, now: float) -> CorpusFile | None:
        seen, start = self.pending[file.name], self.known.sizes.get(file.name, 0)
        if now - seen.changed >= _ENDED_SECONDS:
            writing = Writing.ENDED
        else:
            writing = Writing.PAUSED if now - seen.changed >= _QUIET_SECONDS else Writing.ONGOING
        if seen.tried == writing or (not writing and now - seen.noticed < _BUSY_SECONDS):
            return None
        try:
            part = whole_part(self.root, file, start, writing, self.options, self.on_progress)
        except FileLostError:  # since the listing; the next one will show what became of it
            return None
        self.pending[file.name] = seen._replace(tried=None if part else writing)
        return part


def whole_files(
    root: str, files: Sequence[CorpusFile], options: ReadOptions, on_progress: ProgressCallback
) -> list[CorpusFile]:
    """The files that a following run begins with. Those written just now are cut to their whole records."""
    now, found = time.time(), []
    for file in (each for each in files if each.size):
        # A compressed file is checked by reading all of it, which would delay the start after a fresh copy.
        recent = _QUIET_SECONDS if format_of(file.name).compression else _ENDED_SECONDS
        if is_remote(locate(root, file.name)) or now - _changed_at(root, file, now) > recent:
            found.append(replace(file, followed=True))
        elif part := whole_part(root, file, 0, Writing.PAUSED, options, on_progress):
            found.append(part)
    return found


def _changed_at(root: str, file: CorpusFile, now: float) -> float:
    """When a file that is seen for the first time was last written. An object in a bucket is at rest."""
    return now - _QUIET_SECONDS if is_remote(locate(root, file.name)) else min(now, int(file.version) / 1e9)
