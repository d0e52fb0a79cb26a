"""Compares a followed corpus with what a run knows of it, and finds the files that are ready to join."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from lmstream.base.progress import ProgressCallback
from lmstream.data.files.file_types import format_of
from lmstream.data.files.storage import (
    REWRITTEN,
    VANISHED,
    CorpusFile,
    FileLostError,
    StoredFile,
    is_remote,
    locate,
    loss_of,
)
from lmstream.data.following.growth import Writing, whole_part
from lmstream.data.following.known_files import Changes, KnownFiles
from lmstream.data.following.lost_files import outward_clue
from lmstream.data.formats.decompress import unpacked_chunks
from lmstream.data.formats.followed_file import (
    SAMPLE_BYTES,
    content_size,
    fingerprint,
    head_fingerprint,
    is_packed,
    open_file,
    opening_of,
)
from lmstream.data.texts.records import BadFileError, FilePlace, ReadOptions

_QUIET_SECONDS = 5.0  # a file that has not changed for this long is not being written
_BUSY_SECONDS = 20.0  # a file that never rests gives its whole records this often
_ENDED_SECONDS = 300.0  # after this long, a last line without its line end is taken to be whole
_FINGERPRINTS_AT_START = 4096  # of the newest files; the others get theirs while the run trains
_FINGERPRINT_SECONDS = 0.01  # of each look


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
    pending: dict[str, _Pending] = field(default_factory=dict)  # by path

    def __post_init__(self) -> None:
        # By path: a known file's name, its state when it last proved to be that file, and its content's size.
        self._checked: dict[str, tuple[str, tuple[int, str], int]] = {}

    def look(self, files: Sequence[CorpusFile], now: float) -> Changes:
        """Returns what has changed, and from then on takes that as known. `now` is the time of day."""
        files = list(files)  # a table would make them anew for each pass
        known, listed = self.known, {file.name: file for file in files}
        gone = self._losses(listed)
        known.apply(Changes(gone=gone))
        try:
            found = self._found_again(files, has_new_losses=bool(gone))
            names = known.by_path | {place.path: name for name, place in found.items()}
            added, places = self._arrivals(files, names, now)
        except BaseException:
            known.apply(Changes(back=list(gone)))  # so that the next look reports them
            raise
        known.apply(Changes(back=list(found), places=found))
        known.apply(Changes(added, places=places))
        # A file that was found in the look that missed it has only moved.
        back = [name for name in found if name not in gone]
        gone = {name: how for name, how in gone.items() if name not in found}
        return Changes(added, gone, back, found | places)

    def stuck(self, now: float) -> list[str]:
        """The files that nobody has written to for long, and that still have no whole record."""
        return [
            name for name, each in self.pending.items() if each.tried and now - each.changed > _ENDED_SECONDS
        ]

    def _losses(self, listed: Mapping[str, CorpusFile]) -> dict[str, str]:
        """The known files that are no longer at their paths, each with what has happened to it."""
        gone, until = {}, time.monotonic() + _FINGERPRINT_SECONDS
        for path, name in self.known.by_path.items():
            place, file = self.known.places[name], listed.get(path)
            if not file:
                gone[name] = VANISHED
            elif (file.size, file.version) != (place.size, place.version):
                if how := self._difference(name, file):
                    gone[name] = how
            elif not place.fingerprint and place.size and time.monotonic() < until:
                with suppress(FileLostError):
                    self.known.places[name] = self._place(name, file, place.size)
        for name in gone:
            self._checked.pop(self.known.places[name].path, None)
        return gone

    def _difference(self, name: str, file: CorpusFile) -> str | None:
        """Says why `file` does not begin with the known bytes of the file `name`. None if it does."""
        place, state = self.known.place(name), (file.size, file.version)
        if self._checked.get(file.name, ())[:2] == (name, state):
            return None
        try:
            size = content_size(self.root, name, file)
            if how := loss_of(name, place.size, size):
                return how
            if not place.fingerprint and file.name != place.path and file.version != place.version:
                return REWRITTEN  # a move keeps the time, and nothing else shows that it is the same file
            if place.fingerprint and self._place(name, file, place.size).fingerprint != place.fingerprint:
                return REWRITTEN
        except (FileLostError, FileNotFoundError):  # since the listing
            return VANISHED
        self._checked[file.name] = (name, state, size)
        return None

    def _found_again(self, files: Sequence[CorpusFile], has_new_losses: bool) -> dict[str, FilePlace]:
        """The lost files that lie at other paths now, or at their old ones again."""
        found: dict[str, FilePlace] = {}
        for file in files if self.known.gone else ():
            if not file.size or file.name in self.known.by_path:
                continue
            seen = self.pending.get(file.name)
            if seen and seen.state == (file.size, file.version) and not has_new_losses:
                continue
            with suppress(FileLostError):
                alike = (name for name in self._lost_like(file) if name not in found)
                if name := next((name for name in alike if not self._difference(name, file)), None):
                    found[name] = self.known.place(name)._replace(path=file.name, version=file.version)
        return found

    def _lost_like(self, file: CorpusFile) -> Iterator[str]:
        """The lost files that `file` may be: unchanged, with more appended, or compressed."""
        known, fmt, stored = self.known, format_of(file.name), self._open(file.name, file, file.size)
        clues = [fingerprint(stored, file.size), outward_clue(file.name, file.size)]
        heads = [stored.read_at(0, SAMPLE_BYTES)]
        if fmt.compression and not is_remote(stored.location):
            with suppress(BadFileError):
                heads.append(_first_bytes(unpacked_chunks(stored)))
        names = [name for clue in clues for name in known.lost_with(clue)]
        for head in heads:
            for name in known.lost_with(opening_of(head_fingerprint(head))):
                place = known.place(name)
                names += [name] * place.fingerprint.startswith(head_fingerprint(head[: place.size]))
        for name in names:
            was = format_of(name)
            if was == fmt or (was.kind == fmt.kind and is_packed(name, file.name)):
                yield name

    def _arrivals(
        self, files: Sequence[CorpusFile], names: Mapping[str, str], now: float
    ) -> tuple[list[CorpusFile], dict[str, FilePlace]]:
        """The whole parts of new and grown files, and their places. `names` has the known ones, by path."""
        added, places, pending = [], {}, {}
        for file in files:
            name = names.get(file.name) or self.known.unused_name(file.name)
            start = self.known.place(name).size if file.name in names else 0
            size = self._content_size(name, file)
            if size <= start:
                continue
            seen = pending[file.name] = self._seen(file, now)
            writing = _writing(seen, now)
            if writing is None or writing == seen.tried:
                continue
            with suppress(FileLostError):  # since the listing; the next one will show what became of it
                if part := self._whole_part(name, file, range(start, size), writing):
                    places[name] = self._place(name, file, part.stored_size)
                    added.append(part)
                else:
                    pending[file.name] = seen._replace(tried=writing)
        if sum(part.size - part.head for part in added) < self.least_bytes:
            added, places = [], {}
        for place in places.values():
            del pending[place.path]
        self.pending = pending
        return added, places

    def _content_size(self, name: str, file: CorpusFile) -> int:
        if not is_packed(name, file.name):
            return file.size
        return self._checked[file.name][2] if file.name in self._checked else 0

    def _seen(self, file: CorpusFile, now: float) -> _Pending:
        state, before = (file.size, file.version), self.pending.get(file.name)
        if before and before.state == state:
            return before
        return _Pending(
            state, before.noticed if before else now, now if before else _changed_at(self.root, file, now)
        )

    def _whole_part(self, name: str, file: CorpusFile, new: range, writing: Writing) -> CorpusFile | None:
        if not new.start and writing != Writing.ENDED and self._is_start_of_lost(file):
            return None
        options = replace(self.options, places={name: FilePlace(file.name, 0)})
        content = replace(file, name=name, size=new.stop)
        return whole_part(self.root, content, new.start, writing, options, self.on_progress)

    def _is_start_of_lost(self, file: CorpusFile) -> bool:
        """Whether it looks like an unfinished copy of a lost file, as while `cp` writes over that file."""
        if not self.known.gone:
            return False
        head = head_fingerprint(self._open(file.name, file, file.size).read_at(0, SAMPLE_BYTES))
        places = map(self.known.place, self.known.lost_with(opening_of(head)))
        return any(place.size > file.size and place.fingerprint.startswith(head) for place in places)

    def _place(self, name: str, file: CorpusFile, size: int) -> FilePlace:
        return FilePlace(file.name, size, file.version, fingerprint(self._open(name, file, size), size))

    def _open(self, name: str, file: CorpusFile, size: int) -> StoredFile:
        content = replace(file, name=name, size=size, followed=True)
        return open_file(self.root, content, self.on_progress, {name: FilePlace(file.name, 0)})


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


def first_places(
    root: str, files: Sequence[CorpusFile], on_progress: ProgressCallback
) -> dict[str, FilePlace]:
    """Only the newest local files get a fingerprint now, so that a large corpus starts in seconds."""
    places = {file.name: FilePlace(file.name, file.size, file.version) for file in files}
    local = [file for file in files if not is_remote(locate(root, file.name))]
    for file in sorted(local, key=lambda file: int(file.version))[-_FINGERPRINTS_AT_START:]:
        stored = StoredFile(root, file, on_progress)
        places[file.name] = places[file.name]._replace(fingerprint=fingerprint(stored, file.size))
    return places


def _writing(seen: _Pending, now: float) -> Writing | None:
    """None if it is too early to take anything from the file."""
    if now - seen.changed >= _ENDED_SECONDS:
        return Writing.ENDED
    if now - seen.changed >= _QUIET_SECONDS:
        return Writing.PAUSED
    return Writing.ONGOING if now - seen.noticed >= _BUSY_SECONDS else None


def _first_bytes(chunks: Iterable[bytes]) -> bytes:
    return bytes(islice(chain.from_iterable(chunks), SAMPLE_BYTES))


def _changed_at(root: str, file: CorpusFile, now: float) -> float:
    """When a file that is seen for the first time was last written. An object in a bucket is at rest."""
    return now - _QUIET_SECONDS if is_remote(locate(root, file.name)) else min(now, int(file.version) / 1e9)
