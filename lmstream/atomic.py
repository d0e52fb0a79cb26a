"""Writes files and folders atomically: under a temporary name, then fsync, then rename."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.EACCES, errno.EPERM)


def write_file(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Writes a file atomically. `durable=False` skips the fsync, so a power cut may damage the file."""
    with new_file(path, durable) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def new_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` when the block ends."""
    temporary = _temporary_path(path)
    try:
        yield temporary
        if durable:
            sync(temporary)
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write has no filename
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def update_file(path: Path, content: str) -> None:
    """Writes the file only if it differs, so a full disk does not stop a start that changes nothing."""
    if not path.exists() or path.read_bytes() != content.encode():
        write_file(path, content)


@contextmanager
def new_folder(
    path: Path, on_synced: Callable[[], None] = lambda: None, parents: bool = True
) -> Iterator[Path]:
    """Yields a temporary folder to fill, which replaces `path` when the block ends."""
    temporary = _temporary_path(path)
    temporary.mkdir(parents=parents)
    try:
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            if written.is_file():  # safetensors makes its files private, whatever the umask
                with suppress(OSError):
                    written.chmod(temporary.stat().st_mode & 0o666)
            sync(written)
            on_synced()
        old = path.rename(_temporary_path(path)) if path.exists() else None
        temporary.rename(path)
        sync(path.parent)
        if old:
            shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def remove_folder(path: Path) -> None:
    # Rename first: a kill must not leave half a folder under its real name.
    shutil.rmtree(path.rename(_temporary_path(path)), ignore_errors=True)


def clear_leftovers(folder: Path, stem: str = "") -> None:
    """Deletes the temporary files of killed writers. No live process may be writing those names."""
    for leftover in folder.glob(f".{stem}*.partial"):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        else:
            leftover.unlink()


def sync(path: Path) -> bool:
    """Calls fsync. Returns False if it is unsupported, as it is for folders on many network file systems."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    finally:
        os.close(descriptor)
    return True


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
