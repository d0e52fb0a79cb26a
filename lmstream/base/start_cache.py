"""Keeps in the run directory what a start has worked out at length, so that the next one only checks it."""

import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_128

from lmstream.base import atomic
from lmstream.base.imports import source_digest

_CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class StartCache:
    """Plain values by name. Each is valid only for its key, and for the code that stored it.

    One that is missing, stale or damaged is worked out again, so deleting the folder costs only time.
    """

    folder: Path
    may_write: bool = False  # only the process that holds the run's lock may
    meanwhile: Callable[[], object] = lambda: None  # other work, for while a process checks a value

    def __post_init__(self) -> None:
        if self.may_write:
            _code_version()  # now, as an upgrade may replace the source while a run goes on

    def load(self, name: str, key: str) -> Any:
        """Returns None if there is no valid value."""
        try:
            content = memoryview((self.folder / name).read_bytes())
        except OSError:
            return None
        packed = content[_CHECKSUM_BYTES:]
        return marshal.loads(packed) if content[:_CHECKSUM_BYTES] == _checksum(key, packed) else None

    def save(self, name: str, key: str, value: Any) -> None:
        if not self.may_write:
            return
        packed = marshal.dumps(value)
        with suppress(OSError):  # as on a full disk
            self.folder.mkdir(exist_ok=True)
            atomic.clear_leftovers(self.folder)
            with atomic.new_file(self.folder / name, durable=False) as path, path.open("wb") as stream:
                stream.writelines([_checksum(key, packed), packed])


def _checksum(key: str, packed: bytes | memoryview) -> bytes:
    checksum = xxh3_128(ascii((_code_version(), key)).encode())
    checksum.update(packed)
    return checksum.digest()


@cache
def _code_version() -> str:
    return f"{source_digest('.')} {sys.version_info[:2]} {sys.byteorder}"
