"""Questions about disks, for paths that may not exist yet."""
# MERGED: """Tells a mount that is stale or away from a file that is missing or wrong."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmstream.errors import InputError, mount_unavailable

_UNAVAILABLE = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def nearest_existing(path: Path) -> Path:
    return next(each for each in [path, *path.parents] if os.path.exists(each))


def free_bytes(path: Path) -> int:
    usage = shutil.disk_usage(nearest_existing(path))
    return usage.free if usage.total else 2**62  # some network file systems report no size at all


def can_write(folder: Path) -> bool:
    place = nearest_existing(folder)
    return place.is_dir() and os.access(place, os.W_OK)


def new_folder_path(to: Path) -> Path:
    """Resolves the path of a `--to` flag. Raises InputError unless it is writable, and new or empty."""
    to = to.expanduser().resolve()
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(
            f"{to} exists and is not an empty folder", "give --to a new folder, or remove it first"
        )
    if not can_write(to):
        raise InputError(f"cannot write to {to}", "give --to a place where you may make a folder")
    return to


def same_volume(one: Path, other: Path) -> bool:
    return nearest_existing(one).stat().st_dev == nearest_existing(other).stat().st_dev


def is_unavailable(error: BaseException) -> bool:
    """As a network file system is while its server is away."""
    # safetensors passes on only the text of an error.
    return getattr(error, "errno", None) in _UNAVAILABLE or os.strerror(errno.ESTALE) in str(error)


def check_available(path: str) -> None:
    """Raises if the path's mount is away, which `os.path.exists` would take for a missing file."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        if is_unavailable(error):
            raise


def is_full(error: BaseException) -> bool:
    numbers = (errno.ENOSPC, errno.EDQUOT)
    # safetensors passes on only the text of an error.
    return getattr(error, "errno", None) in numbers or any(
        os.strerror(each) in str(error) for each in numbers
    )


@contextmanager
def mount_errors_explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Also for a reader that has taken the failure for bad input. `path` is for errors that name none."""
    try:
        yield
    except (OSError, InputError) as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        if isinstance(cause, OSError) and is_unavailable(cause):
            raise mount_unavailable(cause.filename or path, cause) from error
        raise


def check_mount(path: str | os.PathLike[str]) -> None:
    """Call it before `os.path.exists` and its like, which take a mount that is away for a missing file."""
    with mount_errors_explained(path):
        check_available(os.fspath(path))
