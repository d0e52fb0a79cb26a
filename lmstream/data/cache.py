"""The on-disk shard cache, which runs share: lookup by key, a size limit, and locks between processes."""

import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lmstream.base import atomic, disk
from lmstream.base.config.schema import DataSettings
from lmstream.base.config.values import size_bytes
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.locks import LockResult, try_lock, try_lock_byte, unlock_byte
from lmstream.base.retries import attempts
from lmstream.data.files.not_text import CACHE_TAG
from lmstream.data.shard import UNREADABLE, Shard, read_shard, shard_bytes

KEY_LENGTH = 40
Warn = Callable[[str, str | None], None]  # takes a topic and its warning, or None to clear the warning

_AFTER_EVICTION = 0.9  # evict down to this share of the limit, so that the cache is seldom listed
_ABANDONED_SECONDS = 3600
_LOCK_PAUSES = [0.005] * 20


class ShardLocks:
    """Lets processes that share a cache divide the tokenizing. Locks only save work, so they may fail.

    Each lock is on one byte of an empty file, and the kernel drops it when its holder dies.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def take(self, key: str) -> bool:
        """Tries to lock a shard. Returns False only if another process is building it."""
        try:
            if self._descriptor is None:
                _make_shards_folder(self._path.parent)
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError:
            return True
        return try_lock_byte(self._descriptor, _lock_offset(key)) is not LockResult.BUSY

    def release(self, key: str) -> None:
        if self._descriptor is not None:
            unlock_byte(self._descriptor, _lock_offset(key))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class CacheEntry(NamedTuple):
    """A shard, or what was found in a file. Entries sort from the least recently used."""

    last_used: float
    size: int
    path: Path

    @property
    def is_shard(self) -> bool:
        return self.path.suffix == ".tar"


def default_cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lmstream")


class ShardCache:
    """Stores shards in a folder, and evicts the least recently used once they exceed `limit` bytes."""

    def __init__(self, folder: str | None, limit: int, warn: Warn | None = None) -> None:
        """If a shard cannot be written, `store` calls `warn` and goes on. Without `warn`, it raises."""
        self.folder = Path(folder or default_cache_folder())
        self.limit = limit
        self._shards = self.folder / "shards"
        self._warn = warn
        self._warned_of_damage = False
        disk.restrict_to_writers(self._shards, like=self.folder)  # it may have been made open to all

    def path(self, key: str) -> Path:
        return self._shards / key[:2] / f"{key}.tar"

    def open_locks(self) -> ShardLocks:
        return ShardLocks(self._shards / ".claims")

    def find(self, key: str) -> Shard | None:
        """Returns the shard with this key, or None if it is missing or damaged."""
        path = self.path(key)
        try:
            shard = read_shard(path)
        except OSError:
            return None
        except UNREADABLE:
            self._warn_of_damage(path)
            return None
        with suppress(OSError):  # the file may belong to another user
            os.utime(path)
        return shard

    def entries(self) -> list[CacheEntry]:
        """Lists only shards and extracted texts, because the folder may also hold the user's own files."""
        found = []
        for path in self._shards.glob(f"??/{'[0-9a-f]' * KEY_LENGTH}.t[ax][rt]"):
            with suppress(FileNotFoundError):
                stat = path.stat()
                found.append(CacheEntry(stat.st_mtime, stat.st_size, path))
        return found

    def clear(self) -> int:
        """Deletes all shards and returns the bytes freed. Runs keep the shards they use in memory."""
        before = sum(entry.size for entry in self.entries())
        after = self._evict_to(0)
        with suppress(OSError):
            (self._shards / "size").unlink()
        return before - after

    def find_text(self, key: str) -> bytes | None:
        """Returns what was extracted from a document, or None if it is missing or damaged."""
        with suppress(OSError, zlib.error):
            content = zlib.decompress((path := self._text_path(key)).read_bytes())
            with suppress(OSError):
                os.utime(path)
            return content
        return None

    def store_text(self, key: str, content: bytes) -> None:
        with suppress(LmstreamError):  # storing the piece's shard reports the same trouble
            self._store(self._text_path(key), zlib.compress(content, 1))

    def store(self, key: str, shard: Shard) -> None:
        self._store(self.path(key), shard_bytes(key, shard))

    def _text_path(self, key: str) -> Path:
        return self.path(key[:KEY_LENGTH]).with_suffix(".txt")

    def _store(self, path: Path, content: bytes) -> None:
        try:
            _make_shards_folder(self._shards)
            path.parent.mkdir(exist_ok=True)
            if not (tag := self._shards / CACHE_TAG).exists():  # corpora and backups skip a tagged folder
                atomic.write_file(tag, "Signature: 8a477f597d28d172789f06886806bc55\n", durable=False)
            # No fsync: a shard that a power cut has damaged fails its checksum, and is built again.
            with atomic.new_file(path, durable=False) as temporary:
                temporary.touch(self._shards.stat().st_mode & 0o666)
                temporary.write_bytes(content)
            self._add_to_total(len(content))
        except OSError as error:
            if _folder_vanished(error):
                return  # the cache is being deleted; that may slow a run, but must not stop it
            cause = f"cannot write to the shard cache {self.folder}: {error.strerror}"
            remedy = "set data.cache to a writable folder with free space"
            if isinstance(error, PermissionError | NotADirectoryError) or os.path.isfile(self.folder):
                raise InputError(cause, remedy) from None
            if not self._warn:
                raise LmstreamError(cause, remedy) from None
            if disk.is_full(error):
                self.clear()
            self._warn("cache", f"{cause}; training goes on without it")

    def _warn_of_damage(self, path: Path) -> None:
        if self._warn and not self._warned_of_damage:
            self._warned_of_damage = True
            self._warn("damaged shard", f"the cached shard {path} is damaged, and is built again")
            self._warn("damaged shard", None)

    def _add_to_total(self, added: int) -> None:
        """Updates the stored total size, which avoids listing the cache until it passes the limit."""
        descriptor = os.open(self._shards / "size", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # A file system may keep a dead process's lock. Going on without it only makes the total inexact.
            for _ in attempts(_LOCK_PAUSES):
                if try_lock(descriptor) is not LockResult.BUSY:
                    break
            stored = os.pread(descriptor, 32, 0).strip()
            total = int(stored) + added if stored.isdigit() else sum(entry.size for entry in self.entries())
            if total > self.limit:
                total = self._evict_to(int(self.limit * _AFTER_EVICTION))
            os.pwrite(descriptor, b"%-20d" % total, 0)
        finally:
            os.close(descriptor)

    def _evict_to(self, target: int) -> int:
        """Deletes the least recently used shards, down to `target` bytes. Returns the bytes that remain."""
        entries = sorted(self.entries())
        total = sum(entry.size for entry in entries)
        for entry in entries:
            if total <= target:
                break
            with suppress(OSError):
                entry.path.unlink(missing_ok=True)
                total -= entry.size
        for leftover in self._shards.glob("??/.*.t[ax][rt].*.partial"):
            with suppress(OSError):
                if time.time() - leftover.stat().st_mtime > _ABANDONED_SECONDS:
                    leftover.unlink()
        return total


def _make_shards_folder(shards: Path) -> None:
    """Shards hold the corpus's text, so only those who may write to the cache can read them."""
    shards.parent.mkdir(0o700, parents=True, exist_ok=True)
    shards.mkdir(exist_ok=True)
    disk.restrict_to_writers(shards, like=shards.parent)


def _folder_vanished(error: OSError) -> bool:
    if isinstance(error, FileExistsError):
        # `mkdir` raises this if the existing folder is deleted before it can check that it is a folder.
        return not (os.path.isfile(error.filename) or os.path.islink(error.filename))
    return isinstance(error, FileNotFoundError)


def _lock_offset(key: str) -> int:
    return int(key[:15], 16)


def open_cache(data: DataSettings, warn: Warn | None = None) -> ShardCache:
    return ShardCache(data.cache, size_bytes(data.cache_size), warn)
