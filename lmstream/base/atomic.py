"""Writes files and folders atomically: under a temporary name, then fsync, then rename."""

import errno
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lmstream.base import disk
from lmstream.base.locks import LockResult, locked

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.EACCES, errno.EPERM)
_REPLACED = ".replaced"
_LEFTOVER = re.compile(r"\.(?P<name>.+)\.(?P<machine>[0-9a-f]{8})?[0-9a-z_]{8}\.(partial|replaced)")
_MOVED_LAST = ("config.json", "adapter_config.json", "run.json")  # no folder loads without its one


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


def append(path: Path, content: bytes | bytearray, durable: bool = True) -> None:
    """Adds all of `content` to a file, or none of it: half a record would spoil the next one too."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as stream:
            stream.write(content)
        if durable:
            sync(path)
    except OSError:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def update_file(path: Path, content: str) -> None:
    """Writes the file only if it differs, so a full disk does not stop a start that changes nothing."""
    if not path.exists() or path.read_bytes() != content.encode():
        write_file(path, content)


@contextmanager
def new_folder(
    path: Path, on_synced: Callable[[], None] = lambda: None, parents: bool = True
) -> Iterator[Path]:
    """Yields a temporary folder to fill, which replaces `path` when the block ends.

    An empty folder is filled and not replaced, because it may be a mount point or a shell's directory.
    """
    for folder in (path.parent, path):
        _clear_abandoned(folder, path.name)
    has_contents = path.is_dir() and disk.holds_files(path)
    in_place = path.is_dir() and not has_contents
    temporary = _temporary_path(path / path.name if in_place else path, _this_machine())
    temporary.mkdir(parents=parents)
    try:
        with locked(temporary, wait=False):
            yield temporary
            for written in temporary.rglob("*.safetensors"):  # which are private, whatever the umask
                with suppress(OSError):
                    if written.lstat().st_nlink == 1 and not written.is_symlink():
                        written.chmod(temporary.stat().st_mode & 0o666)
            for written in [*temporary.rglob("*"), temporary]:
                if not written.is_symlink():
                    sync(written)
                on_synced()
            if in_place:
                _move_contents(temporary, path)
            elif has_contents:
                _swap(temporary, path)
            else:
                temporary.rename(path)  # fails if someone has put files there meanwhile
                sync(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _swap(new: Path, path: Path) -> None:
    old = path.rename(_temporary_path(path).with_suffix(_REPLACED))
    try:
        new.rename(path)
    except BaseException:
        old.rename(path)  # if this fails too, or after a kill, `clear_leftovers` brings it back
        raise
    sync(path.parent)
    with suppress(OSError):
        remove_folder(old)


def _move_contents(source: Path, folder: Path) -> None:
    names = sorted(os.listdir(source), key=lambda name: name in _MOVED_LAST)
    if taken := [name for name in names if os.path.lexists(folder / name)]:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder / taken[0]))
    with ExitStack() as undo:
        for name in names:
            (source / name).rename(folder / name)
            undo.callback((folder / name).rename, source / name)
        undo.pop_all()
    sync(folder)


def remove_folder(path: Path) -> None:
    # Rename first: a kill must not leave half a folder under its real name.
    doomed = path.rename(_temporary_path(path))
    with suppress(OSError):
        _delete(doomed)


def clear_leftovers(folder: Path, stem: str = "") -> None:
    """Cleans up after killed writers. No live process may be writing names that begin with `stem`."""
    for leftover in list(folder.glob(f".{stem}*")):
        if match := _LEFTOVER.fullmatch(leftover.name):
            if leftover.suffix == _REPLACED and not os.path.lexists(folder / match["name"]):
                leftover.rename(folder / match["name"])
            else:
                _delete(leftover)


def _clear_abandoned(folder: Path, name: str) -> None:
    """Deletes the folders of killed calls of `new_folder`, for `name` or by this machine.

    A lock on a folder does not reach other machines, so their work on other names may be under way.
    """
    for leftover in list(folder.glob(".*.partial")):
        if (match := _LEFTOVER.fullmatch(leftover.name)) and leftover.is_dir():
            with suppress(OSError), locked(leftover, wait=False) as lock:
                # An empty one may be so new that its writer has yet to lock it.
                is_local = match["machine"] == _this_machine() and any(leftover.iterdir())
                is_abandoned = is_local and lock is LockResult.TAKEN
                if is_abandoned or (match["name"] == name and lock is not LockResult.BUSY):
                    _delete(leftover)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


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


def _temporary_path(path: Path, machine: str = "") -> Path:
    return path.with_name(f".{path.name}.{machine}{os.urandom(4).hex()}.partial")


def _this_machine() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
