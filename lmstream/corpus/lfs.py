"""The three-line stand-ins that a clone made without git-lfs has in place of its large files."""
# MERGED: """A clone made without git-lfs has a three-line pointer in the place of each large file."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lmstream import phrases
from lmstream.corpus.storage import CorpusFile, StoredFile, is_remote
from lmstream.errors import InputError
from lmstream.progress import ProgressCallback

REMEDY = "install git-lfs, and run `git lfs pull` in the clone"
_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid \S+\s+size (\d{1,18})\s*")
_SIZES = range(50, 200)
# A corpus of tiny texts is not opened file by file. The readers reject any pointer that is missed.
_LOCAL_MISSES, _REMOTE_MISSES = 32, 4
_OPENING = b"version https://git-lfs"


def size_pointed_to(content: bytes) -> int | None:
    """None if this is no pointer."""
    match = _POINTER.fullmatch(content)
    return int(match[1]) if match else None


def find_pointers(root: str, files: Sequence[CorpusFile], on_progress: ProgressCallback) -> dict[str, int]:
    """By name, the size of the file that each stands for."""
    found, misses = dict[str, int](), _REMOTE_MISSES if is_remote(root) else _LOCAL_MISSES
    for file in (file for file in files if file.size in _SIZES):
        if (size := size_pointed_to(StoredFile(root, file, on_progress).read())) is not None:
            found[file.name] = size
            on_progress(f"listing: {len(found):,} git-lfs pointers", 0)
        elif not (misses := misses - 1):
            break
    return found


def is_pointer(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_OPENING)) == _OPENING
    except OSError:  # whoever reads it says why
        return False


def refuse_pointers(needed: Iterable[Path]) -> None:
    """Names the other pointers in the folder too, as one command fetches them all."""
    if not (first := next(filter(is_pointer, needed), None)):
        return
    others = [path.name for path in sorted(first.parent.glob("*")) if path != first and is_pointer(path)]
    raise InputError(
        f"{first} is a Git LFS pointer, not the file itself",
        *([f"also pointers: {', '.join(phrases.first_few(others))}"] if others else []),
        f"install git-lfs, and run `git lfs pull` in {first.parent}",
    )
