"""Shards on disk, found by key and shared between runs."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lmstream import atomic, disk
from lmstream.errors import InputError, LmstreamError
from lmstream.stream.shard import UNREADABLE, Shard, read_shard, shard_bytes

KEY_LENGTH = 40
Warn = Callable[[str, str | None], None]  # a topic, and its warning or None once it is over


class ShardCache:
    def __init__(self, folder: str | None, warn: Warn | None = None) -> None:
        """With `warn`, a shard that cannot be written is used from memory; without, that is an error."""
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.folder = Path(folder or Path(home, "lmstream"))
        self._shards = self.folder / "shards"
        self._warn = warn

    def path(self, key: str) -> Path:
        return self._shards / key[:2] / f"{key}.tar"

    def get(self, key: str, build: Callable[[], Shard]) -> Shard:
        path = self.path(key)
        try:
            return read_shard(path)
        except UNREADABLE:
            shard = build()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_file(path, shard_bytes(key, shard))
            return read_shard(path)
        except FileNotFoundError:
            return shard  # the cache is being deleted, which must cost only time
        except OSError as error:
            cause = f"cannot write to the shard cache {self.folder}: {error.strerror}"
            remedy = "set data.cache to a writable folder with free space"
            if isinstance(error, PermissionError | NotADirectoryError):
                raise InputError(cause, remedy) from None
            if not self._warn:
                raise LmstreamError(cause, remedy) from None
            if disk.is_full(error):
                self.clear()
            self._warn("cache", f"{cause}; training goes on without it")
            return shard

    def clear(self) -> bool:
        """Whether there was anything to delete. Only shards go: the folder may be one of the user's own."""
        shards = list(self._shards.glob(f"??/{'[0-9a-f]' * KEY_LENGTH}.tar"))
        for path in shards:
            with suppress(OSError):
                path.unlink()
        return bool(shards)
