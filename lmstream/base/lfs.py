"""Recognises git-lfs pointers: the small files that replace large ones in a clone made without git-lfs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.errors import InputError

REMEDY = "install git-lfs, and run `git lfs pull` in the clone"
_PREFIX = b"version https://git-lfs"
_POINTER = re.compile(_PREFIX + rb"\S+\s+oid \S+\s+size (\d{1,18})\s*")


def size_pointed_to(content: bytes) -> int | None:
    """Returns the size of the file that a pointer stands for, or None if the content is not a pointer."""
    match = _POINTER.fullmatch(content)
    return int(match[1]) if match else None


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
