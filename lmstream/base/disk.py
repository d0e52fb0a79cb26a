"""Checks disks and mounts: free space, who may read and write, and whether a mount is unavailable.

The paths need not exist yet. An unavailable mount is told apart from a file that is missing or invalid.
"""

import errno
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmstream.base.errors import InputError, mount_unavailable

_UNAVAILABLE = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)
_FULL = (errno.ENOSPC, errno.EDQUOT)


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
    if to.exists() and (not to.is_dir() or holds_files(to)):
        raise InputError(
            f"{to} exists and is not an empty folder", "give --to a new folder, or remove it first"
        )
    if not can_write(to):
        raise InputError(f"cannot write to {to}", "give --to a place where you may make a folder")
    return to


def holds_files(folder: Path) -> bool:
    """A new file system comes with lost+found, and `atomic.new_folder` deletes what a killed one left."""
    return bool(set(folder.iterdir()) - {folder / "lost+found", *folder.glob(".*.*.partial")})


def link_or_copy(source: str | Path, target: str | Path, follow_symlinks: bool = True) -> int:
    """Makes a hard link, with any folders above it, or else a copy. Returns the bytes that it copied."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=follow_symlinks)
    except (OSError, NotImplementedError):  # another disk, or one without hard links
        shutil.copyfile(source, target, follow_symlinks=follow_symlinks)
        with suppress(OSError):  # such a disk may have no permissions either
            shutil.copystat(source, target, follow_symlinks=follow_symlinks)
        return os.lstat(target).st_size
    return 0


def is_public(files: Iterable[str]) -> bool:
    """Whether every user of this machine may read all these files. A URL may need a login, so it is not."""
    folders = set()
    try:
        for file in files:
            if not os.stat(file).st_mode & stat.S_IROTH:
                return False
            folders.add(os.path.dirname(file))
        above, waiting = set(), list(folders)
        while waiting:  # each folder once, as a corpus may have one for each file
            if (folder := waiting.pop()) not in above:
                above.add(folder)
                waiting.append(
                    os.path.realpath(folder) if os.path.islink(folder) else os.path.dirname(folder)
                )
        return all(os.stat(each).st_mode & stat.S_IXOTH for each in above)
    except (OSError, ValueError):
        return False


def restrict_to_writers(folder: Path, like: Path | None = None) -> bool:
    """Closes a folder to those who may not write to it, or to `like`. Returns whether that changed it.

    To let a group or everyone write to a folder is to share it on purpose.
    """
    try:
        mode, shared = stat.S_IMODE(folder.stat().st_mode), (like or folder).stat().st_mode
        closed = (0 if shared & stat.S_IWGRP else stat.S_IRWXG) | (
            0 if shared & stat.S_IWOTH else stat.S_IRWXO
        )
        if mode & closed:
            folder.chmod(mode & ~closed)
    except OSError:  # it is another user's, or the file system has no permissions
        return False
    return bool(mode & closed)


def is_closed(folder: Path) -> bool:
    return not folder.stat().st_mode & stat.S_IXOTH


def same_volume(one: Path, other: Path) -> bool:
    return nearest_existing(one).stat().st_dev == nearest_existing(other).stat().st_dev


def is_missing(path: str | Path) -> bool:
    """A mount that does not answer has not lost the path, as it may come back."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def is_unavailable(error: BaseException) -> bool:
    """Whether the error means that a mount is unavailable, as when an NFS server is down."""
    # safetensors passes on only the text of an error.
    return getattr(error, "errno", None) in _UNAVAILABLE or os.strerror(errno.ESTALE) in str(error)


def check_available(path: str) -> None:
    """Raises OSError if the path's mount is unavailable. `os.path.exists` would just return False."""
    try:
        os.stat(path)
    except (OSError, ValueError) as error:
        if is_unavailable(error):
            raise


def is_full(error: BaseException) -> bool:
    # safetensors passes on only the text of an error.
    return any(getattr(error, "errno", None) == code or os.strerror(code) in str(error) for code in _FULL)


@contextmanager
def mount_errors_explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns an error from an unavailable mount into one that tells the user to check the mount.

    That includes an InputError caused by such an error. `path` is shown if the error names no file.
    """
    try:
        yield
    except (OSError, InputError) as error:
        cause = error.__cause__ if isinstance(error, InputError) else error
        if isinstance(cause, OSError) and is_unavailable(cause):
            raise mount_unavailable(cause.filename or path, cause) from error
        raise


def check_mount(path: str | os.PathLike[str]) -> None:
    """Like `check_available`, but raises an error for the user. Call it before `os.path.exists`."""
    with mount_errors_explained(path):
        check_available(os.fspath(path))
