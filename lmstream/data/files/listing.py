"""Lists the files that data.train or data.eval names, and decides which of them are left out."""

import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import attrgetter
from typing import Any, Self

from lmstream.base import disk, lfs, phrases
from lmstream.base.config.conditions import is_excluded
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.progress import ProgressCallback, no_progress
from lmstream.base.start_cache import StartCache
from lmstream.data.files import left_out
from lmstream.data.files.code_search import take_source_code
from lmstream.data.files.file_types import DATASET_DICT, DATASET_STATE
from lmstream.data.files.folder_scan import are_unchanged
from lmstream.data.files.hub_dataset import find_dataset
from lmstream.data.files.left_out import (
    DOCUMENTATION,
    EXCLUDED,
    METADATA,
    NOT_SOURCE,
    OTHER_SPLIT,
    POINTER,
    STRAY_CODE,
    UNKNOWN,
    Names,
)
from lmstream.data.files.search import EntryMatch, FileSearch, FoundFile
from lmstream.data.files.splits import find_extra_files
from lmstream.data.files.storage import CorpusFile, StoredFile, is_remote, locate
from lmstream.data.files.table import FileTable

_POINTER_SIZES = range(50, 200)  # of a git-lfs pointer
# The search stops after this many small files that are not pointers. The readers reject any that it misses.
_LOCAL_MISSES, _REMOTE_MISSES = 32, 4
_LEAST_CACHED = 20_000  # files; fewer are listed in a fifth of a second

_Locations = dict[str, set[str]]  # paths or URLs, by reason


@dataclass
class Listing:
    """The files of a corpus, the files that were left out, and the warnings to show about them."""

    root: str = ""
    files: FileTable = field(default_factory=lambda: FileTable.of([]))
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason
    commits: dict[str, str] = field(default_factory=dict)  # by hf:// repository
    lost_bytes: int = 0  # of the files left out that may hold text
    warnings: list[str] = field(default_factory=list)
    left_out_bytes: dict[str, int] = field(default_factory=dict)  # by reason; a folder's are not all measured
    access_sample: list[str] = field(default_factory=list)  # whoever may read these files may read all

    def pack(self) -> Any:
        return vars(self) | {"files": self.files.pack()}

    @classmethod
    def unpack(cls, packed: Any) -> Self:
        return cls(**packed | {"files": FileTable.unpack(packed["files"])})


def list_corpus(
    setting: str,
    entries: str | Sequence[str],
    on_progress: ProgressCallback = no_progress,
    commits: Mapping[str, str] | None = None,
    exclude: Sequence[str] = (),
    may_be_empty: bool = False,
    cache: StartCache | None = None,
    source: int = 0,
    finds_code: bool = True,
) -> Listing:
    """Lists the files that absolute paths, globs and URLs name, sorted by name.

    `setting` decides which split of a dataset's folder is taken. `exclude` is data.exclude.
    An hf:// repository is listed at its commit in `commits`, or else at its newest commit.
    The `cache` keeps a long listing of local folders by the number of its `source`, until an entry changes.
    Without `finds_code`, no folder is read as source code.
    """
    entries = [entries] if isinstance(entries, str) else entries
    key = ascii((setting, list(entries), list(exclude), finds_code))
    name = f"listing-{source}"
    if cache and (cached := cache.load(name, key)):
        digests, packed = cached
        if are_unchanged(digests, cache.meanwhile, lambda seen: on_progress(f"listing: {seen:,} files", 0)):
            return replace(Listing.unpack(packed), commits=dict(commits or {}))
    digests = {} if cache and cache.may_write else None
    search = FileSearch(setting, on_progress, dict(commits or {}), may_be_empty, digests)
    listing = _list(entries, search, exclude, finds_code)
    are_folders = digests and all(entry in digests for entry in entries)  # none is a glob, a file or a URL
    if cache and are_folders and len(listing.files) >= _LEAST_CACHED:
        cache.save(name, key, (digests, listing.pack()))
    return listing


def _list(entries: Sequence[str], search: FileSearch, exclude: Sequence[str], finds_code: bool) -> Listing:
    setting, on_progress = search.setting, search.on_progress
    place = describe_entries(entries)
    try:
        matches = [_search(entry, search) for entry in entries]
    except OSError as error:
        cause = phrases.one_line(f"{setting}: cannot read {error.filename}: {error.strerror}")
        if disk.is_unavailable(error):
            raise LmstreamError(cause, "check the mount, and run again") from None
        raise InputError(cause, "make it readable, or move it away") from None
    root, surplus = _common_root([match.folder for match in matches]), _Locations()
    root_length = len(root.rstrip("/")) + 1 if root else 0
    matches = (
        [_without_excluded(match, search, exclude, root_length) for match in matches] if exclude else matches
    )
    taken: list[FoundFile] = []
    for match in matches:
        code, others = take_source_code(match, search) if finds_code else ([], match)
        taken += [*code, *_select(others, search, surplus)]
    files = _each_once(sorted(taken, key=attrgetter("location")))
    if search.left_out:  # one entry may name what another leaves out
        locations = {found.location for found in taken}
        for sizes in search.left_out.values():
            for location in sizes.keys() & locations:
                del sizes[location]
    if pointers := _find_lfs_pointers(root, root_length, files, on_progress):
        files = [found for found in files if found.location[root_length:] not in pointers]
        search.left_out[POINTER] = {locate(root, name): size for name, size in pointers.items()}
    omitted = {
        why: sorted(path[root_length:] for path in paths) for why, paths in search.left_out.items() if paths
    }
    table = FileTable.from_columns(
        [found.location[root_length:] for found in files],
        [found.size for found in files],
        [found.version for found in files],
        [found.pinned for found in files],
    )
    kept = sum(table.sizes)
    if not (kept or search.may_be_empty):
        raise _no_text_error(setting, place, bool(files), omitted)
    totals = {reason: sum(sizes.values()) for reason, sizes in search.left_out.items()}
    included = {reason: [path[root_length:] for path in paths] for reason, paths in surplus.items()}
    warnings = [
        *left_out.left_out_warnings(setting, place, omitted, totals, kept),
        *left_out.included_warning(place, included),
    ]
    lost = left_out.lost_bytes(totals)
    return Listing(root, table, omitted, search.commits, lost, warnings, totals, _access_sample(files))


def _each_once(files: list[FoundFile]) -> list[FoundFile]:
    """A file reached twice would be trained on twice, and held out only once."""
    if len({found.real for found in files}) == len(files):
        return files
    by_real_path: dict[str, FoundFile] = {}
    for found in files:
        by_real_path.setdefault(found.real, found)
    return list(by_real_path.values())


def _access_sample(files: Sequence[FoundFile]) -> list[str]:
    """One file that not everyone may read, if there is one. Otherwise, one of each folder."""
    if private := next((found for found in files if not found.mode & stat.S_IROTH), None):
        return [private.location]
    return list({found.location.rpartition("/")[0]: found.location for found in files}.values())


def relative_entries(root: str, entries: Sequence[str]) -> frozenset[str]:
    """In the form of the names of a listing with that root."""
    return frozenset(entry.removeprefix(f"{root.rstrip('/')}/") if root else entry for entry in entries)


def describe_entries(entries: Sequence[str]) -> str:
    return phrases.one_line(phrases.listing(entries, 3))


def _search(entry: str, search: FileSearch) -> EntryMatch:
    if not is_remote(entry):
        return search.local(entry)
    return find_dataset(entry, search) or search.remote(entry)


def _without_excluded(
    match: EntryMatch, search: FileSearch, exclude: Sequence[str], root_length: int
) -> EntryMatch:
    """A file of no known format counts as excluded too, so that data.exclude can silence that warning."""
    unknown, kept = search.left_out.get(UNKNOWN, {}), []
    for location in [each for each in unknown if is_excluded(each[root_length:], exclude)]:
        search.leave_out(location, EXCLUDED, unknown.pop(location))
    for found in match.files:
        if is_excluded(found.location[root_length:], exclude):
            search.leave_out(found.location, EXCLUDED, found.size)
        else:
            kept.append(found)
    for_code = [
        found
        for found in match.for_code
        if found.location.rpartition("/")[2][0] == "."
        or not is_excluded(found.location[root_length:], exclude)
    ]
    return match._replace(files=kept, for_code=for_code)


def _select(match: EntryMatch, search: FileSearch, included: _Locations) -> list[FoundFile]:
    """Drops a folder's other splits, documentation and caches. A glob keeps them, noted in `included`."""
    if match.kind == "file":
        return match.files
    start = f"{match.folder.rstrip('/')}/"
    names = [found.location.removeprefix(start) for found in match.files]
    metadata_paths = search.left_out.get(METADATA, ())
    metadata = {path.removeprefix(start) for path in metadata_paths if path.startswith(start)}
    dataset_dicts = {name.rpartition("/")[0] for name in metadata if name.endswith(DATASET_DICT)}
    surplus = find_extra_files(names, dataset_dicts, search.setting)
    reasons = {
        **dict.fromkeys(_cache_files(names, metadata), METADATA),
        **dict.fromkeys(surplus.other_splits, OTHER_SPLIT),
        **dict.fromkeys(surplus.documentation, DOCUMENTATION),
    }
    if not reasons:
        return match.files
    taken = []
    for name, found in zip(names, match.files, strict=True):
        if name in reasons and match.kind == "folder":
            search.leave_out(found.location, reasons[name], found.size)
            continue
        taken.append(found)
        if name in reasons:
            included.setdefault(reasons[name], set()).add(found.location)
    return taken


def _cache_files(names: Sequence[str], metadata: set[str]) -> list[str]:
    """Returns the `cache-*.arrow` files, copies of the rows that `Dataset.map` leaves in a saved dataset."""
    saved = [name.removesuffix(DATASET_STATE) for name in metadata if name.endswith(DATASET_STATE)]
    starts = tuple(f"{folder}cache-" for folder in saved)
    return [name for name in names if name.startswith(starts) and name.endswith(".arrow")] if saved else []


def _no_text_error(setting: str, place: str, has_files: bool, omitted: Names) -> InputError:
    cause = "its files are empty" if has_files else "it has no file of a known format"
    remedy = f"point {setting} at files that hold text; docs/reference/formats.md lists the formats"
    if omitted.keys() & {STRAY_CODE, *NOT_SOURCE} and not has_files:
        cause, remedy = "all its files are left out", "name a file or a glob with an ending to read it"
    if POINTER in omitted:
        cause, remedy = "its files are only git-lfs pointers", lfs.REMEDY
    if EXCLUDED in omitted and not has_files:
        cause, remedy = "data.exclude leaves no file to read", "narrow its patterns"
    headline = f"{setting}: there is no text in {place}: {cause}"
    return InputError(headline, *left_out.describe_left_out(omitted), remedy)


def _common_root(folders: Sequence[str]) -> str:
    """Returns the folders' common parent, or "" across hosts, in which case file names are full URLs."""
    columns = zip(*(folder.split("/") for folder in folders), strict=False)
    shared = "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))
    if any(map(is_remote, folders)):
        return shared if shared.partition("://")[2] else ""
    return shared or "/"


def _find_lfs_pointers(
    root: str, root_length: int, files: Sequence[FoundFile], on_progress: ProgressCallback
) -> dict[str, int]:
    """Maps the name of each pointer among a corpus's files to the size of the file that it stands for."""
    found, misses = dict[str, int](), _REMOTE_MISSES if is_remote(root) else _LOCAL_MISSES
    for small in [each for each in files if each.size in _POINTER_SIZES]:
        file = CorpusFile(small.location[root_length:], small.size, small.version, small.pinned)
        if (size := lfs.size_pointed_to(StoredFile(root, file, on_progress).read())) is not None:
            found[file.name] = size
            on_progress(f"listing: {len(found):,} git-lfs pointers", 0)
        elif not (misses := misses - 1):
            break
    return found
