"""A run's own copies of the lists of data.drop, named by their digests. The user's may change or go."""

import shutil
from contextlib import suppress

from lmstream.base import atomic
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.data.texts.drop_list import DropList


def keep_drop_list(run: RunDirectory, drop: DropList) -> None:
    """Call it before any record of the run names the list's digest."""
    if not _open_if_same(str(copy := run.drop_lists / drop.digest), drop.digest):
        run.drop_lists.mkdir(exist_ok=True)
        atomic.sync(run.path)
        atomic.clear_leftovers(run.drop_lists)
        with atomic.new_file(copy) as temporary:
            shutil.copyfile(drop.path, temporary)
        if not _open_if_same(str(copy), drop.digest):
            copy.unlink()
            raise InputError(f"data.drop: {drop.path} changed while it was read", "try again")


def kept_drop_list(run: RunDirectory, digest: str | None, *originals: str | None) -> DropList | None:
    """A run of an earlier release has no copy until it is resumed, and reads one of the `originals`."""
    if not digest:
        return None
    copy = run.drop_lists / digest
    for name in filter(None, [str(copy), *originals]):
        if drop := _open_if_same(name, digest):
            return drop
    raise InputError(
        f"data.drop: the run has used a list that it cannot find, as {copy} is missing or damaged",
        "copy that list there, or go on over the corpus as it is now with `lmstream resume --replan`",
    )


def _open_if_same(name: str, digest: str) -> DropList | None:
    with suppress(InputError):
        if (drop := DropList.open(name)).digest == digest:
            return drop
    return None
