"""Recognises git-lfs pointers: the small files that replace large ones in a clone made without git-lfs."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from lmstream import phrases
from lmstream.corpus.storage import CorpusFile, StoredFile, is_remote
from lmstream.errors import InputError
from lmstream.progress import ProgressCallback

REMEDY = "install git-lfs, and run `git lfs pull` in the clone"
_PREFIX = b"version https://git-lfs"
_POINTER = re.compile(_PREFIX + rb"\S+\s+oid \S+\s+size (\d{1,18})\s*")
_POINTER_SIZES = range(50, 200)
# The search stops after this many small files that are not pointers. The readers reject any that it misses.
_LOCAL_MISSES, _REMOTE_MISSES = 32, 4


def size_pointed_to(content: bytes) -> int | None:
    """Returns the size of the file that a pointer stands for, or None if the content is not a pointer."""
    match = _POINTER.fullmatch(content)
    return int(match[1]) if match else None


def find_pointers(root: str, files: Sequence[CorpusFile], on_progress: ProgressCallback) -> dict[str, int]:
    """Maps the name of each pointer among a corpus's files to the size of the file that it stands for."""
    found, misses = dict[str, int](), _REMOTE_MISSES if is_remote(root) else _LOCAL_MISSES
    for file in (file for file in files if file.size in _POINTER_SIZES):
        if (size := size_pointed_to(StoredFile(root, file, on_progress).read())) is not None:
            found[file.name] = size
            on_progress(f"listing: {len(found):,} git-lfs pointers", 0)
        elif not (misses := misses - 1):
            break
    return found


def is_pointer(path: Path) -> bool:
    with suppress(OSError):  # the code that goes on to read the file reports the error
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_PREFIX)) == _PREFIX
    return False


def check_no_lfs_pointers(needed: Iterable[Path]) -> None:
    """Raises if a needed file is a pointer. Names the folder's other pointers too: one pull fetches all."""
    if not (first := next(filter(is_pointer, needed), None)):
        return
    others = [path.name for path in sorted(first.parent.glob("*")) if path != first and is_pointer(path)]
    raise InputError(
        f"{first} is a Git LFS pointer, not the file itself",
        *([f"also pointers: {phrases.listing(others)}"] if others else []),
        f"install git-lfs, and run `git lfs pull` in {first.parent}",
    )
