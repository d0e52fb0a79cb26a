"""Tells what a user has added to an export or edited in it, and keeps that when the export is replaced."""

import json
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from itertools import count
from pathlib import Path

from lmstream.base import disk, phrases
from lmstream.base.formats import to_json
from lmstream.run.checkpoint_store import checksum

CHECKSUMS = ".lmstream-files.json"  # of the files that lmstream wrote into the folder
CARD = "README.md"
SECOND_CARD = "README.lmstream.md"  # lmstream's card, where the user has one of their own
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors"]
_GENERATED = [*WEIGHT_FILES, "loss.png"]  # in a folder without checksums, only these are surely lmstream's


def keep_user_files(old: Path, new: Path, info: Callable[[str], None]) -> None:
    """Gives the export `new`, which is about to replace `old`, each file there that lmstream did not write.

    An edited file that the export has too goes into a subfolder, because the export is verified as it is.
    """
    written = read_checksums(old)
    # If `old` is an empty folder, the new export is built inside it.
    names = [name for name in _files_in(old) if not (old / name).is_relative_to(new)]
    own = [name for name in names if name != CHECKSUMS and not _is_unchanged(old, name, written)]
    if written and CARD in own:
        yield_to_users_card(new, old / CARD, info)
    write_checksums(new)
    aside = next(name for number in count(1) if not (old / (name := f"earlier-{number}")).exists())
    displaced = []
    for name in own:
        if not os.path.lexists(new / name):
            disk.link_or_copy(old / name, new / name, follow_symlinks=False)
        elif not _has_same_bytes(old / name, new / name):
            disk.link_or_copy(old / name, new / aside / name, follow_symlinks=False)
            displaced.append(name)
    if displaced:
        info(f"the new export replaces {phrases.listing(displaced)}; the old version is in {old / aside}")


def yield_to_users_card(export: Path, theirs: object, info: Callable[[str], None]) -> None:
    (export / CARD).rename(export / SECOND_CARD)
    info(f"{theirs} is not as lmstream wrote it, so it stays; the new model's scores are in {SECOND_CARD}")


def write_checksums(folder: Path) -> None:
    files = {name: checksum(folder / name) for name in _files_in(folder)}
    (folder / CHECKSUMS).write_text(to_json(files, indent=2) + "\n")


def read_checksums(folder: Path) -> dict[str, str]:
    """Returns {} if they are missing or damaged, so that the folder's files count as the user's."""
    try:
        return dict(json.loads((folder / CHECKSUMS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _is_unchanged(folder: Path, name: str, written: dict[str, str]) -> bool:
    if (folder / name).is_symlink():
        return False
    if not written:
        return any(fnmatch(name, pattern) for pattern in _GENERATED)
    return name in written and checksum(folder / name) == written[name]


def _has_same_bytes(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and checksum(one) == checksum(other)


def _files_in(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() or path.is_file():
            yield path.relative_to(folder).as_posix()
