"""Finds the files that a path, a glob or a URL names, and pins each hf:// repository to one commit."""

import glob
import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lmstream.base import disk, phrases
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.base.retries import is_denied, is_expired, is_outage
from lmstream.base.secrets import redact_like, reveal_url
from lmstream.data.files.file_types import KNOWN_ENDINGS, METADATA_NAMES, known_format
from lmstream.data.files.folder_scan import scan_folder
from lmstream.data.files.left_out import HIDDEN, METADATA, UNKNOWN
from lmstream.data.files.not_text import not_text_in
from lmstream.data.files.source_names import CHECKOUT_SIGNS, RULE_FILES, is_source_file
from lmstream.data.files.storage import AccessLostError, Result, describe_failure, file_system, retrying

_LISTING_PATIENCE_SECONDS = 5.0
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "mtime")
_TOOL_FOLDER = re.compile(
    r"\.(git|hg|svn|dvc|(\w+_)?cache|venv|ipynb_checkpoints|tox|hypothesis|gradle|idea)"
)
_OF_GIT = frozenset([*RULE_FILES, *CHECKOUT_SIGNS])
_MAX_HIDDEN_MEASURED = 1000
_ENTRIES_A_REPORT = 4096


class NoCorpusError(InputError):
    """There is nothing at the place that a corpus setting names."""


class AccessDeniedError(InputError):
    """A server does not let these credentials read the corpus."""


class FoundFile(NamedTuple):
    """A file that the search found."""

    location: str
    real: str  # the location with symbolic links resolved
    size: int
    version: str  # a modification time or an ETag
    pinned: str = ""  # the URL at a fixed commit, for hf://
    mode: int = 0  # of a local file


class EntryMatch(NamedTuple):
    """The files that one path, glob or URL names."""

    kind: str  # file, folder or glob
    folder: str  # where the search started
    files: list[FoundFile]
    # Source files and git's files, which are left out unless they prove to lie in a folder of code.
    for_code: Sequence[FoundFile] = ()


class PinnedRevision(NamedTuple):
    """An hf:// repository at a fixed commit, so that later commits do not change a run's corpus."""

    repository: str  # the start of the URL, as the user wrote it
    commit: str
    at_commit: str  # the same, with the commit in it

    def add_to(self, location: str) -> str:
        return self.at_commit + location.removeprefix(self.repository)

    def remove_from(self, location: str) -> str:
        return self.repository + location.removeprefix(self.at_commit)


@dataclass
class FileSearch:
    """Finds the files of one setting's entries, and records which files it leaves out and why."""

    setting: str
    on_progress: ProgressCallback
    commits: dict[str, str]  # by hf:// repository
    may_be_empty: bool = False  # files may yet arrive
    digests: dict[str, bytes] | None = None  # if given, it gains that of each local folder that is searched
    left_out: dict[str, dict[str, int]] = field(default_factory=dict)  # sizes, by reason and location
    _for_code: list[FoundFile] = field(default_factory=list)  # of the entry that is being searched
    _seen: int = 0
    _hidden_measured: int = 0

    def local(self, entry: str) -> EntryMatch:
        """Searches a local path. It is taken as a glob only if nothing has that exact name."""
        disk.check_available(entry)
        self._for_code = []
        if os.path.isdir(entry):
            return EntryMatch("folder", entry, self._walk(entry, Path(entry)), self._for_code)
        if os.path.isfile(entry):
            return EntryMatch("file", os.path.dirname(entry), [self._found(entry, os.path.realpath(entry))])
        if os.path.exists(entry):
            cause = f"{self.setting}: {phrases.one_line(entry)} is not a regular file"
            raise InputError(cause, "save its text to a file")
        top = next(parent for parent in Path(entry).parents if parent.is_dir())
        pattern = str(Path(entry).relative_to(top))
        matches = [top / match for match in glob.glob(pattern, root_dir=top, recursive=True)]
        if not (matches or (self.may_be_empty and _has_place_for(pattern))):
            raise self._not_found_error(entry, glob.escape(pattern) != pattern)
        parents = {match.parent for match in matches}
        folders = {folder for parent in parents for folder in (parent, *parent.parents)}
        reasons: dict[str, str] = {}
        for folder in folders:
            names = os.listdir(folder) if folder.is_relative_to(top) else []
            reasons |= not_text_in(folder, names, top)
            for name in _OF_GIT.intersection(names):
                self._keep_for_code(str(folder / name))
        # A pattern with an ending, such as `*.py`, takes files of unknown formats too. `*` does not.
        names_ending = "." in pattern.rpartition("/")[2] and not pattern.endswith("*")
        found: list[FoundFile] = []
        for match in matches:
            places = map(str, (match, *match.parents)) if reasons else ()
            if reason := next((reasons[place] for place in places if place in reasons), None):
                self.leave_out(str(match), reason)
            elif match.is_dir():
                found += self._walk(str(match), top)
            elif names_ending or self._is_known(str(match)):
                found.append(self._found(str(match), os.path.realpath(match)))
            elif is_source_file(match.name) and match.is_file():
                self._keep_for_code(str(match))
        return EntryMatch("glob", str(top), found, self._for_code)

    def remote(self, entry: str) -> EntryMatch:
        protocol = entry.partition("://")[0]
        is_glob = "*" in (entry.partition("?")[0] if protocol.startswith("http") else entry)
        pin = self._request(entry, lambda system: _find_pin(system, entry, self.commits))
        if pin:
            self.commits[pin.repository] = pin.commit
        url = pin.add_to(entry) if pin else entry
        single, infos = self._request(url, lambda system: _list_remote(system, url, is_glob)) or (False, {})
        folder = entry.partition("*")[0].rpartition("/")[0] if single or is_glob else entry.rstrip("/")
        found, for_code = [], []
        for path, info in infos.items():
            listed = path if "://" in path else f"{protocol}://{path}"
            location = pin.remove_from(listed) if pin else listed
            if info["type"] != "file" or location.endswith("/"):
                continue
            if not single and "/." in location[len(folder) :]:
                in_tool_folder = any(map(_TOOL_FOLDER.fullmatch, location[len(folder) :].split("/")))
                self.leave_out(location, HIDDEN, 0 if in_tool_folder else info.get("size") or 0)
            elif single or self._is_known(location, info.get("size") or 0):
                found.append(self._found_remote(location, info)._replace(pinned=listed if pin else ""))
                continue
            is_code = is_source_file(location) and "/." not in location[len(folder) :]
            if is_code or location.rpartition("/")[2] in RULE_FILES:
                with suppress(InputError):  # a dead link on an index page is no error if it is left out
                    for_code.append(self._found_remote(location, info)._replace(pinned=listed if pin else ""))
        if not (infos or (self.may_be_empty and (is_glob or not _names_file(entry)))):
            is_training = self.setting == "data.train"
            if pin and is_training and not self._request(url, lambda system: system.info(pin.at_commit)):
                raise NoCorpusError(
                    f"{self.setting}: {pin.repository} no longer has the run's commit, {pin.commit}",
                    "go on over its newest commit with `lmstream resume --replan`",
                )
            raise self._not_found_error(url, is_glob)
        # Anyone may be able to list a bucket or gated dataset, so try a read now. Later refusals are retried.
        if not protocol.startswith("http") and (first := next((each for each in found if each.size), None)):
            self._request(first.location, lambda system: _first_byte(system, first.pinned or first.location))
        return EntryMatch("file" if single else "glob" if is_glob else "folder", folder, found, for_code)

    def read_pinned(self, repository: str, name: str) -> bytes | None:
        """Reads one file of an hf:// repository, at the commit that its other files will be listed at."""
        if not (pin := self._request(repository, lambda system: _find_pin(system, repository, self.commits))):
            return None
        self.commits[pin.repository] = pin.commit
        return self._request(repository, lambda system: bytes(system.cat_file(f"{pin.at_commit}/{name}")))

    def leave_out(self, location: str, reason: str, size: int = 0) -> None:
        self.left_out.setdefault(reason, {})[location] = size

    def _request(self, location: str, request: Callable[[Any], Result]) -> Result | None:
        """Makes a request, retrying after an outage. Returns None if there is nothing at the location."""

        def attempt() -> Result | None:
            try:
                return request(file_system(location.partition("://")[0]))
            except Exception as error:  # each remote library raises its own types
                cause = describe_failure(location, error)
                if is_expired(error):
                    raise AccessLostError(cause) from None
                if is_denied(error):
                    remedy = "check the name, and that your credentials may list and read it"
                    raise AccessDeniedError(f"{self.setting}: {cause}", remedy) from None
                if isinstance(error, FileNotFoundError) and not is_outage(error):
                    return None
                raise

        return retrying(location, attempt, self.on_progress, _LISTING_PATIENCE_SECONDS)

    def _found_remote(self, location: str, info: dict[str, Any]) -> FoundFile:
        if info.get("size") is None:  # a web server's index page gives no sizes
            asked = self._request(location, lambda system: dict(system.info(reveal_url(location))))
            if asked is None:
                raise self._not_found_error(location, is_glob=False)
            info = asked
        if info.get("size") is None:
            cause = f"the server does not tell the size of {location}"
            raise InputError(cause, "download it, and train on the copy")
        version = next((str(info[name]) for name in _VERSION_FIELDS if info.get(name)), "")
        return FoundFile(location, location, info["size"], version)

    def _walk(self, folder: str, top: Path, ancestors: frozenset[str] = frozenset()) -> list[FoundFile]:
        if (real := os.path.realpath(folder)) in ancestors:
            return []
        scan = scan_folder(folder, self._count)
        if self.digests is not None:  # before any link is followed, so that a later change outdates it
            self.digests.setdefault(folder, scan.digest())
        reasons = not_text_in(Path(folder), scan.names, top)
        if folder in reasons:
            self.leave_out(folder, reasons[folder])
            return []
        found: list[FoundFile] = []
        start, real_start = os.path.join(folder, ""), os.path.join(real, "")
        for name, mode, size, time in zip(scan.names, scan.modes, scan.sizes, scan.times, strict=True):
            if (path := start + name) in reasons:
                self.leave_out(path, reasons[path])
            elif name[0] == ".":
                self.leave_out(path, HIDDEN, self._hidden_size(path))
                if name in _OF_GIT:
                    self._keep_for_code(path)
            elif stat.S_ISREG(mode):
                is_known = name.endswith(KNOWN_ENDINGS) or self._is_known(path, size)
                if is_known or is_source_file(name):
                    real_path = path if real == folder else real_start + name
                    file = FoundFile(path, real_path, size, str(time), "", mode)
                    (found if is_known else self._for_code).append(file)
            elif stat.S_ISDIR(mode) or Path(path).is_dir():
                found += self._walk(path, top, ancestors | {real})
            elif (stat.S_ISLNK(mode) or not mode) and self._is_known(path):
                found.append(self._found(path, os.path.realpath(path)))
            elif is_source_file(name) and os.path.isfile(path):
                self._keep_for_code(path)
        return found

    def _keep_for_code(self, path: str) -> None:
        with suppress(OSError):  # a broken link is not an error if it is left out anyway
            self._for_code.append(self._found(path, os.path.realpath(path)))

    def _found(self, path: str, real: str) -> FoundFile:
        self._count(1)
        found = os.stat(path)
        return FoundFile(path, real, found.st_size, str(found.st_mtime_ns), mode=found.st_mode)

    def _count(self, entries: int) -> None:
        self._seen += entries
        if self._seen % _ENTRIES_A_REPORT < entries:
            self.on_progress(f"listing: {self._seen:,} files", 0)

    def _is_known(self, location: str, size: int | None = None) -> bool:
        """Whether the file has a known format; if not, it is left out. A remote file needs its `size`."""
        if known_format(location):
            return True
        reason = METADATA if location.rpartition("/")[2] in METADATA_NAMES else UNKNOWN
        self.leave_out(location, reason, _size(location) if size is None else size)
        return False

    def _hidden_size(self, path: str) -> int:
        """Measures a hidden entry. Only the first ones count: they show whether the text lies there."""
        self._hidden_measured += 1
        if _TOOL_FOLDER.fullmatch(os.path.basename(path)) or self._hidden_measured > _MAX_HIDDEN_MEASURED:
            return 0
        with suppress(OSError):
            if stat.S_ISDIR(os.lstat(path).st_mode):
                with os.scandir(path) as entries:
                    return sum(self._hidden_size(each.path) for each in islice(entries, _MAX_HIDDEN_MEASURED))
        return _size(path)

    def _not_found_error(self, entry: str, is_glob: bool) -> NoCorpusError:
        problem = "matches no file" if is_glob else "does not exist"
        cause = f"{self.setting}: {phrases.one_line(entry)} {problem}"
        return NoCorpusError(cause, f"point {self.setting} at a file, a folder, a glob or a URL")


def _list_remote(system: Any, redacted: str, is_glob: bool) -> tuple[bool, dict[str, Any]]:
    """Returns whether the URL names a single file, and fsspec's info on each file that it names."""
    system.invalidate_cache()
    url = reveal_url(redacted)
    info = {} if is_glob or url.endswith("/") else system.info(url)
    is_index_page = info.get("mimetype") == "text/html" and "." not in url.rpartition("/")[2]
    if info.get("type") == "file" and not is_index_page:
        return True, {redacted: info}
    folder = url.partition("*")[0].rpartition("/")[0] + "/" if is_glob else url.rstrip("/") + "/"

    def search() -> dict[str, Any]:
        return dict(system.glob(url, detail=True) if is_glob else system.find(folder, detail=True))

    # fsspec silently skips a folder that it cannot read, so a listing that may have done so is repeated.
    infos = search()
    if not infos or url.startswith("http"):
        if not infos:
            system.ls(folder)
        if set(filter(known_format, search())) != set(filter(known_format, infos)):
            raise ConnectionError("two listings of it differ")
    return False, {redact_like(path, redacted): info for path, info in infos.items()}


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:  # a broken link is not an error if it is left out anyway
        return 0


def _first_byte(system: Any, url: str) -> bytes:
    with system.open(reveal_url(url), "rb", cache_type="none") as stream:
        return bytes(stream.read(1))


def _has_place_for(pattern: str) -> bool:
    """Whether only files are missing. A missing folder may be a misspelt one, or a lost mount."""
    first, _, rest = pattern.partition("/")
    return glob.escape(first) != first or (not rest and _names_file(first))


def _names_file(entry: str) -> bool:
    return "." in entry.rpartition("/")[2] and bool(known_format(entry))


def _find_pin(system: Any, entry: str, commits: dict[str, str]) -> PinnedRevision | None:
    """Pins an hf:// entry to its repository's commit in `commits`, or else to the newest on the Hub."""
    if not entry.startswith("hf://") or entry.startswith("hf://buckets/"):  # buckets have no commits
        return None
    from huggingface_hub import HfApi, constants

    path = system.resolve_path(entry)
    repository = entry.rstrip("/").removesuffix(path.path_in_repo).rstrip("/")
    if not (commit := commits.get(repository)):
        commit = HfApi().repo_info(path.repo_id, repo_type=path.repo_type, revision=path.revision).sha
    prefix = constants.REPO_TYPES_URL_PREFIXES.get(path.repo_type, "")
    return PinnedRevision(repository, commit, f"hf://{prefix}{path.repo_id}@{commit}") if commit else None
