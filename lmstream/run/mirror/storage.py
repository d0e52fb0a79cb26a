"""Reads and writes a folder on any file system that fsspec supports."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lmstream.base import atomic, disk, phrases
from lmstream.base.errors import InputError
from lmstream.base.redaction import split_url
from lmstream.base.secrets import reveal_url

_PROBE = ".probe"


def _without_password(url: str) -> tuple[str, dict[str, str]]:
    """A password with a slash must be given to fsspec apart from the URL, which it would cut there."""
    parts = split_url(url)
    if set(parts.login).isdisjoint("/?#"):
        return url, {}
    username, _, password = parts.login.removesuffix("@").partition(":")
    return str(parts._replace(login="")), {"username": username, "password": password}


class RemoteFolder:
    """A mirror's folder. It never treats a name as a glob pattern, or a failure as a missing file."""

    def __init__(self, url: str) -> None:
        import fsspec  # slow to import, and only a run with a mirror needs it

        self.url = url
        self.traffic = fsspec.Callback()  # its value rises as bytes move
        address, login = _without_password(reveal_url(url))
        self._connect = partial(
            fsspec.url_to_fs, address, use_listings_cache=False, skip_instance_cache=True, **login
        )
        try:
            self._system, root = self._connect()
        except (ImportError, ValueError) as error:
            raise InputError(
                f"checkpoint.remote cannot be {url}: {phrases.first_line(error)}",
                "give a folder, or a URL whose package is installed: s3fs for s3://, gcsfs for gs://",
            ) from None
        self._root: str = root.rstrip("/")
        self._is_local = url.startswith("/")
        # fsspec's asynchronous file systems are object stores, which have no folders and write atomically.
        self._has_folders = not self._system.async_impl
        # The local file system's own copying shows no progress.
        self._copier = fsspec.AbstractFileSystem if self._is_local else type(self._system)

    def reconnect(self) -> None:
        """Reads the credentials again, which may have been renewed."""
        self._system, _ = self._connect()

    def names(self, folder: str = "") -> list[str]:
        return list(self._entries(folder))

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file below `folder`, keyed by its path relative to that folder."""
        found: dict[str, int] = {}
        for name, entry in self._entries(folder).items():
            if entry["type"] == "directory":
                found |= {f"{name}/{inner}": size for inner, size in self.sizes(f"{folder}/{name}").items()}
            else:
                found[name] = entry["size"]
        return found

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._system.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._copier.get_file(self._system, self._path(name), str(path), callback=self.traffic)

    def put(self, path: Path, name: str) -> None:
        target = self._path(name)
        if not self._has_folders:
            self._system.put_file(str(path), target, callback=self.traffic)
            return
        folder, _, last = target.rpartition("/")
        self._make_folder(folder)
        temporary = f"{folder}/.{last}.sending"
        self._copier.put_file(self._system, str(path), temporary, self.traffic)
        if self._is_local:
            atomic.sync(Path(temporary))
            os.replace(temporary, target)
            atomic.sync(Path(folder))
        else:
            self._system.mv(temporary, target)

    def write(self, name: str, content: bytes) -> None:
        """Writes a small top-level file atomically, even if several processes write it at once."""
        if not self._has_folders:
            self._system.pipe_file(self._path(name), content)
            return
        self._make_folder(self._root)
        self._system.pipe_file(temporary := self._path(f".{name}.{os.urandom(4).hex()}.sending"), content)
        (os.replace if self._is_local else self._system.mv)(temporary, self._path(name))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._system.rm_file(self._path(name))

    def remove_folder(self, folder: str) -> None:
        for name, entry in self._entries(folder).items():
            (self.remove_folder if entry["type"] == "directory" else self.remove)(f"{folder}/{name}")
        if self._has_folders:
            with suppress(FileNotFoundError):
                self._system.rmdir(self._path(folder))

    def restrict_to_writers(self) -> None:
        """Other storage than a local folder has its own rules of access."""
        if self._is_local:
            self._make_folder(self._root)
            disk.restrict_to_writers(Path(self._root))

    def try_writing(self) -> None:
        self.write(_PROBE, b"")
        self.remove(_PROBE)

    def _make_folder(self, path: str) -> None:
        # The mirror's parent must exist, or an unmounted volume's folders would be made on the wrong disk.
        self._system.info(self._root.rpartition("/")[0] or "/")
        self._system.makedirs(path, exist_ok=True)

    def _entries(self, folder: str) -> dict[str, Any]:
        path = self._path(folder)
        try:
            entries = self._system.ls(path, detail=True)  # `find` would silently skip an unreadable folder
        except FileNotFoundError:
            return {}
        named = {each["name"].rstrip("/"): each for each in entries}
        below = {name.rpartition("/")[2]: each for name, each in named.items() if name != path}
        return {name: each for name, each in below.items() if name not in ("", ".", "..")}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")
