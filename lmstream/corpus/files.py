"""Which files a corpus setting names."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lmstream import phrases
from lmstream.corpus.texts import KNOWN_ENDINGS, format_of
from lmstream.errors import InputError
from lmstream.run.directory import RunDirectory, is_run


class NoCorpusError(InputError):
    """There is nothing at the place that a corpus setting names."""


@dataclass(frozen=True, slots=True)
class CorpusFile:
    name: str  # relative to the corpus's root, so that a moved corpus is the same corpus
    size: int


@dataclass(frozen=True)
class Listing:
    root: Path
    files: list[CorpusFile]
    left_out: list[str]  # found in a folder or by a glob, but of no known format


def list_corpus(setting: str, entries: str | Sequence[str]) -> Listing:
    """The files of absolute paths and globs, sorted by name. `setting` is for messages."""
    entries = [entries] if isinstance(entries, str) else entries
    try:
        expanded = [_expand(setting, entry) for entry in entries]
        root = os.path.commonpath([folder for folder, _ in expanded])
        names = sorted({path[len(root) :].lstrip(os.sep) for _, paths in expanded for path in paths})
        files = _each_once(root, [name for name in names if format_of(name)])
    except OSError as error:
        raise InputError(
            f"{setting}: cannot read {error.filename}: {error.strerror}", "make it readable, or move it away"
        ) from None
    left_out = [name for name in names if not format_of(name)]
    if not any(file.size for file in files):
        found = "its files are empty" if files else f"it has no file ending in {KNOWN_ENDINGS}"
        raise InputError(
            f"{setting}: there is no text in {', '.join(entries)}: {found}",
            *([f"left out: {', '.join(phrases.first_few(left_out))}"] if left_out else []),
            f"point {setting} at files that hold text",
        )
    return Listing(Path(root), files, left_out)


def _expand(setting: str, entry: str) -> tuple[str, list[str]]:
    """The folder that an entry starts from, and its files. A name that exists is never a pattern."""
    if os.path.isdir(entry):
        return entry, list(_walk(entry, Path(entry)))
    if os.path.isfile(entry):
        if not format_of(entry):
            raise InputError(
                f"{setting}: {entry} is of no format that lmstream reads",
                f"convert or rename it to end in {KNOWN_ENDINGS}",
            )
        return os.path.dirname(entry), [entry]
    if os.path.exists(entry):
        raise InputError(
            f"{setting}: {entry} is not a regular file", "save its text to a file: it is read again"
        )
    folder = next(parent for parent in Path(entry).parents if parent.is_dir())
    pattern = str(Path(entry).relative_to(folder))
    matches = [str(folder / match) for match in glob.glob(pattern, root_dir=folder, recursive=True)]
    if not matches:
        cause = "matches no file" if glob.escape(pattern) != pattern else "does not exist"
        raise NoCorpusError(f"{setting}: {entry} {cause}", f"point {setting} at a file, a folder or a glob")
    outputs = {
        output
        for up in {up for match in matches for up in Path(match).parents}
        for output in _outputs(up, folder)
    }
    matches = [match for match in matches if outputs.isdisjoint([Path(match), *Path(match).parents])]
    return str(folder), [
        path for match in matches for path in (_walk(match, folder) if os.path.isdir(match) else [match])
    ]


def _outputs(folder: Path, top: Path) -> list[Path]:
    """A run's files are not corpus, and they grow. A run that the search starts in may hold corpus too."""
    if not is_run(folder):
        return []
    run = RunDirectory.at(folder)
    return [folder] if top in folder.parents else [run.lock, *run.contents()]


def _walk(folder: str, top: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    real, outputs = os.path.realpath(folder), set(map(str, _outputs(Path(folder), top)))
    if real in ancestors or folder in outputs:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.path in outputs:
            continue
        if entry.is_dir():
            yield from _walk(entry.path, top, ancestors | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def _each_once(root: str, names: list[str]) -> list[CorpusFile]:
    """A file reached twice would be trained on twice, and held out only once."""
    by_real_path: dict[str, CorpusFile] = {}
    for name in names:
        path = os.path.join(root, name)
        by_real_path.setdefault(os.path.realpath(path), CorpusFile(name, os.stat(path).st_size))
    return list(by_real_path.values())
