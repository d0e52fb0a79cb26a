"""Shards on disk, found by key and shared between runs."""

import os
from collections.abc import Callable
from pathlib import Path

from lmstream import atomic
from lmstream.errors import InputError, LmstreamError
from lmstream.stream.shard import UNREADABLE, Shard, read_shard, shard_bytes


class ShardCache:
    def __init__(self, folder: str | None) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self._folder = Path(folder or Path(home, "lmstream"))

    def path(self, key: str) -> Path:
        return self._folder / "shards" / key[:2] / f"{key}.tar"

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
            kind = InputError if isinstance(error, PermissionError | NotADirectoryError) else LmstreamError
            raise kind(
                f"cannot write to the shard cache {self._folder}: {error.strerror}",
                "set data.cache to a writable folder with free space",
            ) from None
