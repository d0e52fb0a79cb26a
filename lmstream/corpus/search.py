"""Finds the files of a path, a glob or a URL."""
# MERGED: """Pins an hf:// corpus to one commit, so that later commits do not reach a run."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lmstream import disk, phrases
from lmstream.corpus.file_types import METADATA_NAMES, known_format
from lmstream.corpus.left_out import HIDDEN, METADATA, OUTPUT, UNKNOWN
from lmstream.corpus.remote_errors import is_denied, is_expired, is_outage
from lmstream.corpus.storage import AccessLostError, Result, describe_failure, file_system, retrying
from lmstream.errors import InputError
from lmstream.progress import ProgressCallback
from lmstream.run.directory import RunDirectory, is_run

CACHE_TAG = "CACHEDIR.TAG"
_LISTING_PATIENCE_SECONDS = 5.0
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")
_FOLDERS_OF_TOOLS = (".git", ".hg", ".svn", ".dvc", ".cache", ".venv", ".ipynb_checkpoints")
_HIDDEN_ENTRIES_MEASURED = 1000


class NoCorpusError(InputError):
    """There is nothing at the place that a corpus setting names."""


class AccessDeniedError(InputError):
    """A server does not let these credentials read the corpus."""


class Found(NamedTuple):
    location: str
    real: str
    size: int
    version: str
    pinned: str = ""


class Match(NamedTuple):
    """What one entry of a setting names."""

    kind: str  # file, folder or glob
    folder: str  # that the search starts from
    files: list[Found]


class FileSearch:
    def __init__(
        self, setting: str, on_progress: ProgressCallback, commits: dict[str, str], version: int
    ) -> None:
        self.commits = commits
        self.left_out: dict[str, dict[str, int]] = {}  # by reason: locations, and their sizes
        self._setting = setting
        self._on_progress = on_progress
        self._version = version
        self._seen = 0
        self._hidden_measured = 0

    def local(self, entry: str) -> Match:
        """A name that exists is never a pattern."""
        disk.check_available(entry)
        if os.path.isdir(entry):
            return Match("folder", entry, list(self._walk(entry, Path(entry))))
        if os.path.isfile(entry):
            return Match("file", os.path.dirname(entry), [self._found(entry, os.path.realpath(entry))])
        if os.path.exists(entry):
            cause = f"{self._setting}: {phrases.one_line(entry)} is not a regular file"
            raise InputError(cause, "save its text to a file")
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
        found: list[Found] = []
        for match in matches:
            if outputs and not outputs.isdisjoint([match, *match.parents]):
                self.leave_out(str(match), OUTPUT)
            elif match.is_dir():
                found += self._walk(str(match), top)
            elif asked_for or self._is_known(str(match)):
                found.append(self._found(str(match), os.path.realpath(match)))
        return Match("glob", str(top), found)

    def remote(self, entry: str) -> Match:
        protocol = entry.partition("://")[0]
        is_glob = "*" in (entry.partition("?")[0] if protocol.startswith("http") else entry)
        pin = self._ask(entry, lambda system: find_pin(system, entry, self.commits))
        if pin:
            self.commits[pin.repository] = pin.commit
        url = pin.applied(entry) if pin else entry
        single, infos = self._ask(url, lambda system: _list_remote(system, url, is_glob)) or (False, {})
        folder = entry.partition("*")[0].rpartition("/")[0] if single or is_glob else entry.rstrip("/")
        found = []
        for path, info in infos.items():
            listed = path if "://" in path else f"{protocol}://{path}"
            location = pin.removed(listed) if pin else listed
            if info["type"] != "file" or location.endswith("/"):
                continue
            if not single and "/." in location[len(folder) :]:
                hidden = location[len(folder) :].split("/")
                is_a_tools = any(name in _FOLDERS_OF_TOOLS for name in hidden)
                self.leave_out(location, HIDDEN, 0 if is_a_tools else info.get("size") or 0)
            elif single or self._is_known(location, info.get("size") or 0):
                found.append(self._found_remote(location, info)._replace(pinned=listed if pin else ""))
        if not infos:
            if (
                pin
                and self._setting == "data.train"
                and not self._ask(url, lambda system: system.info(pin.at_commit))
            ):
                raise NoCorpusError(
                    f"{self._setting}: {pin.repository} no longer has the run's commit, {pin.commit}",
                    "go on over its newest commit with `lmstream resume --replan`",
                )
            raise self._nothing_at(url, is_glob)
        # A bucket or a gated data set may let anyone list it. From here on, a refusal counts as passing.
        if not protocol.startswith("http") and (first := next((each for each in found if each.size), None)):
            self._ask(first.location, lambda system: _first_byte(system, first.pinned or first.location))
        return Match("file" if single else "glob" if is_glob else "folder", folder, found)

    def leave_out(self, location: str, reason: str, size: int = 0) -> None:
        self.left_out.setdefault(reason, {})[location] = size

    def _ask(self, location: str, request: Callable[[Any], Result]) -> Result | None:
        """Tries again after an outage. None if there is nothing at that place."""

        def attempt() -> Result | None:
            try:
                return request(file_system(location.partition("://")[0]))
            except Exception as error:  # each remote library has its own
                if is_expired(error):
                    raise AccessLostError(describe_failure(location, error)) from None
                if is_denied(error):
                    raise AccessDeniedError(
                        f"{self._setting}: {describe_failure(location, error)}",
                        "check the name, and that your credentials may list and read it",
                    ) from None
                if isinstance(error, FileNotFoundError) and not is_outage(error):
                    return None
                raise

        return retrying(location, attempt, self._on_progress, _LISTING_PATIENCE_SECONDS)

    def _found_remote(self, location: str, info: dict[str, Any]) -> Found:
        if info.get("size") is None:  # a web server's index page gives none
            if (asked := self._ask(location, lambda system: dict(system.info(location)))) is None:
                raise self._nothing_at(location, is_glob=False)
            info = asked
        if info.get("size") is None:
            raise InputError(
                f"the server does not tell the size of {location}", "download it, and train on the copy"
            )
        version = next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), "")
        return Found(location, location, info["size"], version)

    def _walk(self, folder: str, top: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Found]:
        real, outputs = os.path.realpath(folder), set(map(str, _outputs(Path(folder), top)))
        if folder in outputs:
            self.leave_out(folder, OUTPUT)
        if real in ancestors or folder in outputs:
            return
        for entry in list(os.scandir(folder)):
            if entry.path in outputs:
                self.leave_out(entry.path, OUTPUT)
            elif entry.name.startswith("."):
                self.leave_out(entry.path, HIDDEN, self._hidden_size(entry))
            elif entry.is_dir():
                yield from self._walk(entry.path, top, ancestors | {real})
            elif (entry.is_file() or entry.is_symlink()) and self._is_known(entry.path):
                resolved = (
                    os.path.realpath(entry.path) if entry.is_symlink() else os.path.join(real, entry.name)
                )
                yield self._found(entry.path, resolved)

    def _found(self, path: str, real: str) -> Found:
        self._seen += 1
        if self._seen % 4096 == 0:
            self._on_progress(f"listing: {self._seen:,} files", 0)
        facts = os.stat(path)
        return Found(path, path if real == path else real, facts.st_size, str(facts.st_mtime_ns))

    def _is_known(self, location: str, size: int | None = None) -> bool:
        """Only a local file may come without its `size`."""
        if known_format(location, self._version):
            return True
        reason = METADATA if location.rpartition("/")[2] in METADATA_NAMES else UNKNOWN
        self.leave_out(location, reason, _size(location) if size is None else size)
        return False

    def _hidden_size(self, entry: os.DirEntry[str]) -> int:
        """Only the first hidden entries are measured, which shows well enough whether the text lies there."""
        self._hidden_measured += 1
        if entry.name in _FOLDERS_OF_TOOLS or self._hidden_measured > _HIDDEN_ENTRIES_MEASURED:
            return 0
        with suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                with os.scandir(entry.path) as entries:
                    return sum(map(self._hidden_size, islice(entries, _HIDDEN_ENTRIES_MEASURED)))
            return entry.stat().st_size
        return 0

    def _nothing_at(self, entry: str, is_glob: bool) -> NoCorpusError:
        cause = (
            f"{self._setting}: {phrases.one_line(entry)} {'matches no file' if is_glob else 'does not exist'}"
        )
        return NoCorpusError(cause, f"point {self._setting} at a file, a folder, a glob or a URL")


def _list_remote(system: Any, url: str, is_glob: bool) -> tuple[bool, dict[str, Any]]:
    """Whether the URL names a single file, and what the file system knows of each file."""
    system.invalidate_cache()
    info = {} if is_glob or url.endswith("/") else system.info(url)
    is_index_page = info.get("mimetype") == "text/html" and "." not in url.rpartition("/")[2]
    if info.get("type") == "file" and not is_index_page:
        return True, {url: info}
    folder = url.partition("*")[0].rpartition("/")[0] + "/" if is_glob else url.rstrip("/") + "/"

    def search() -> dict[str, Any]:
        return dict(system.glob(url, detail=True) if is_glob else system.find(folder, detail=True))

    # fsspec passes over a folder that it cannot read, so a search that may have done so is checked.
    infos = search()
    if not infos or url.startswith("http"):
        if not infos:
            system.ls(folder)
        if set(filter(known_format, search())) != set(filter(known_format, infos)):
            raise ConnectionError("two listings of it differ")
    return False, infos


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:  # a broken link that is left out is no error
        return 0


def _first_byte(system: Any, url: str) -> bytes:
    with system.open(url, "rb", cache_type="none") as stream:
        return bytes(stream.read(1))


def _outputs(folder: Path, top: Path) -> list[Path]:
    """A run's files are not corpus, and they grow. A run that the search starts in may hold corpus too."""
    if not is_run(folder):
        return [folder] if folder.name == "shards" and (folder / CACHE_TAG).exists() else []
    run = RunDirectory.at(folder)
    return [folder] if top in folder.parents else [run.lock, *run.contents()]


class PinnedRevision(NamedTuple):
    """Two ways to write the start of a URL: as the user did, and at a commit."""

    repository: str
    commit: str
    at_commit: str

    def applied(self, location: str) -> str:
        return self.at_commit + location.removeprefix(self.repository)

    def removed(self, location: str) -> str:
        return self.repository + location.removeprefix(self.at_commit)


def find_pin(system: Any, entry: str, commits: dict[str, str]) -> PinnedRevision | None:
    """Asks the Hub for the newest commit, unless `commits` has one for this repository."""
    if not entry.startswith("hf://") or entry.startswith("hf://buckets/"):  # buckets have no commits
        return None
    from huggingface_hub import HfApi, constants

    path = system.resolve_path(entry)
    repository = entry.rstrip("/").removesuffix(path.path_in_repo).rstrip("/")
    commit = commits.get(repository) or (
        HfApi().repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
    )
    prefix = constants.REPO_TYPES_URL_PREFIXES.get(path.repo_type, "")
    return PinnedRevision(repository, commit, f"hf://{prefix}{path.repo_id}@{commit}") if commit else None
