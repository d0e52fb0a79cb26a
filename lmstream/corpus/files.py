"""Which files a corpus setting names."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from lmstream import phrases
from lmstream.corpus.names import known_format
from lmstream.corpus.storage import CorpusFile, file_system, is_remote, retrying
from lmstream.errors import InputError
from lmstream.run.directory import RunDirectory, is_run
from lmstream.watch import Watch, unwatched

UNKNOWN, HIDDEN, OUTPUT = "of no known format", "hidden", "lmstream's own output"
CACHE_TAG = "CACHEDIR.TAG"
_LISTING_PATIENCE_SECONDS = 5.0
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")


class NoCorpusError(InputError):
    """There is nothing at the place that a corpus setting names."""


class _Found(NamedTuple):
    location: str
    real: str
    size: int
    version: str


@dataclass
class Listing:
    root: str = ""
    files: list[CorpusFile] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason


def list_corpus(setting: str, entries: str | Sequence[str], watch: Watch = unwatched) -> Listing:
    """The files of absolute paths, globs and URLs, sorted by name. `setting` is for messages."""
    entries = [entries] if isinstance(entries, str) else entries
    search, listing = _Search(setting, watch), Listing()
    try:
        expanded = [search.remote(entry) if is_remote(entry) else search.local(entry) for entry in entries]
    except OSError as error:
        cause = f"{setting}: cannot read {error.filename}: {error.strerror}"
        raise InputError(cause, "make it readable, or move it away") from None
    listing.root = _common_root([folder for folder, _ in expanded])
    skip = len(listing.root.rstrip("/")) + 1 if listing.root else 0
    # A file reached twice would be trained on twice, and held out only once.
    by_real_path: dict[str, CorpusFile] = {}
    for found in sorted(found for _, files in expanded for found in files):
        by_real_path.setdefault(found.real, CorpusFile(found.location[skip:], found.size, found.version))
    listing.files = list(by_real_path.values())
    listing.left_out = {
        reason: sorted({path[skip:] for path in paths}) for reason, paths in search.left_out.items()
    }
    if not any(file.size for file in listing.files):
        cause = "its files are empty" if listing.files else "it has no file of a known format"
        raise InputError(
            f"{setting}: there is no text in {', '.join(entries)}: {cause}",
            *describe_left_out(listing.left_out),
            f"point {setting} at files that hold text; docs/formats.md lists the formats",
        )
    return listing


def describe_left_out(left_out: dict[str, list[str]]) -> list[str]:
    return [
        f"{len(names):,} left out as {reason}: {', '.join(phrases.first_few(names))}"
        for reason, names in left_out.items()
    ]


class _Search:
    def __init__(self, setting: str, watch: Watch) -> None:
        self.left_out: dict[str, list[str]] = {}
        self._setting = setting
        self._watch = watch
        self._seen = 0

    def local(self, entry: str) -> tuple[str, list[_Found]]:
        """The folder that an entry starts from, and its files. A name that exists is never a pattern."""
        if os.path.isdir(entry):
            return entry, list(self._walk(entry, Path(entry)))
        if os.path.isfile(entry):
            return os.path.dirname(entry), [self._found(entry, os.path.realpath(entry))]
        if os.path.exists(entry):
            raise InputError(f"{self._setting}: {entry} is not a regular file", "save its text to a file")
        top = next(parent for parent in Path(entry).parents if parent.is_dir())
        pattern = str(Path(entry).relative_to(top))
        matches = [top / match for match in glob.glob(pattern, root_dir=top, recursive=True)]
        if not matches:
            raise self._nothing_at(entry, glob.escape(pattern) != pattern)
        folders = {
            folder for parent in {match.parent for match in matches} for folder in (parent, *parent.parents)
        }
        outputs = {output for folder in folders for output in _outputs(folder, top)}
        # `*.py` asks for such files by name, and `*` does not.
        asked_for = "." in pattern.rpartition("/")[2] and not pattern.endswith("*")
        found: list[_Found] = []
        for match in matches:
            if outputs and not outputs.isdisjoint([match, *match.parents]):
                self._leave_out(str(match), OUTPUT)
            elif match.is_dir():
                found += self._walk(str(match), top)
            elif asked_for or self._is_known(str(match)):
                found.append(self._found(str(match), os.path.realpath(match)))
        return str(top), found

    def remote(self, entry: str) -> tuple[str, list[_Found]]:
        protocol = entry.partition("://")[0]
        system = file_system(protocol)
        is_glob = "*" in (entry.partition("?")[0] if protocol.startswith("http") else entry)

        def look() -> tuple[bool, dict[str, Any]]:
            system.invalidate_cache()
            try:
                if is_glob:
                    return False, system.glob(entry, detail=True)
                info = {} if entry.endswith("/") else system.info(entry)
                is_index_page = info.get("mimetype") == "text/html" and "." not in entry.rpartition("/")[2]
                if info.get("type") == "file" and not is_index_page:
                    return True, {entry: info}
                return False, system.find(entry.rstrip("/") + "/", detail=True)
            except FileNotFoundError as error:
                # Over HTTP, this also stands for a server that is down or failing.
                if (
                    protocol.startswith("http")
                    and error.__cause__
                    and getattr(error.__cause__, "status", 500) >= 500
                ):
                    raise error.__cause__ from None
                return False, {}

        single, infos = retrying(entry, look, self._watch, _LISTING_PATIENCE_SECONDS)
        folder = entry.partition("*")[0].rpartition("/")[0] if single or is_glob else entry.rstrip("/")
        found = []
        for path, info in infos.items():
            location = path if "://" in path else f"{protocol}://{path}"
            if info["type"] != "file" or location.endswith("/"):
                continue
            if not single and "/." in location[len(folder) :]:
                self._leave_out(location, HIDDEN)
            elif single or self._is_known(location):
                found.append(self._found_remote(system, location, info))
        if not infos:
            raise self._nothing_at(entry, is_glob)
        return folder, found

    def _found_remote(self, system: Any, location: str, info: dict[str, Any]) -> _Found:
        if info.get("size") is None:  # a web server's index page gives none
            info = retrying(
                location, lambda: dict(system.info(location)), self._watch, _LISTING_PATIENCE_SECONDS
            )
        if info.get("size") is None:
            raise InputError(
                f"the server does not tell the size of {location}", "download it, and train on the copy"
            )
        version = next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), "")
        return _Found(location, location, info["size"], version)

    def _walk(self, folder: str, top: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[_Found]:
        real, outputs = os.path.realpath(folder), set(map(str, _outputs(Path(folder), top)))
        if folder in outputs:
            self._leave_out(folder, OUTPUT)
        if real in ancestors or folder in outputs:
            return
        for entry in list(os.scandir(folder)):
            if entry.name.startswith(".") or entry.path in outputs:
                self._leave_out(entry.path, OUTPUT if entry.path in outputs else HIDDEN)
            elif entry.is_dir():
                yield from self._walk(entry.path, top, ancestors | {real})
            elif (entry.is_file() or entry.is_symlink()) and self._is_known(entry.path):
                resolved = (
                    os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real, entry.name)
                )
                yield self._found(entry.path, resolved)

    def _found(self, path: str, real: str) -> _Found:
        self._seen += 1
        if self._seen % 4096 == 0:
            self._watch(f"listing: {self._seen:,} files", 0)
        facts = os.stat(path)
        return _Found(path, path if real == path else real, facts.st_size, str(facts.st_mtime_ns))

    def _is_known(self, location: str) -> bool:
        if not (known := known_format(location) is not None):
            self._leave_out(location, UNKNOWN)
        return known

    def _leave_out(self, location: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(location)

    def _nothing_at(self, entry: str, is_glob: bool) -> NoCorpusError:
        cause = f"{self._setting}: {entry} {'matches no file' if is_glob else 'does not exist'}"
        return NoCorpusError(cause, f"point {self._setting} at a file, a folder, a glob or a URL")


def _outputs(folder: Path, top: Path) -> list[Path]:
    """A run's files are not corpus, and they grow. A run that the search starts in may hold corpus too."""
    if not is_run(folder):
        return [folder] if folder.name == "shards" and (folder / CACHE_TAG).exists() else []
    run = RunDirectory.at(folder)
    return [folder] if top in folder.parents else [run.lock, *run.contents()]


def _common_root(folders: Sequence[str]) -> str:
    """Empty where they share no machine, and names are then whole locations."""
    columns = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))
    if any(map(is_remote, folders)):
        return shared if shared.partition("://")[2] else ""
    return shared or "/"
