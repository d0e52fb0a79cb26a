"""Reads byte ranges of local and remote files. A read that fails is retried, never skipped."""

import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, TypeVar

from lmstream.base import phrases
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.progress import ProgressCallback
from lmstream.base.retries import attempts, backoff, is_denied, is_expired, is_outage
from lmstream.base.secrets import reveal_url
from lmstream.data.files.file_types import format_of

_PATIENCE_SECONDS = 480.0
_DENIED_PATIENCE_SECONDS = 5.0  # enough to find renewed credentials
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
_MIN_REMOTE_READ = 1 << 18  # the least to fetch at once: a request costs more than these bytes do
_MAX_WHOLE_FETCH = 64 << 20  # the largest file to fetch whole from a server that cannot give ranges
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}

VANISHED, SHRANK, REWRITTEN = "has vanished", "has shrunk", "has been rewritten"

Result = TypeVar("Result")


@dataclass(slots=True, unsafe_hash=True)  # never changed; `frozen` would add seconds for a million files
class CorpusFile:
    """One file of a corpus. Two are equal if they have the same name and size."""

    name: str  # relative to the corpus's root, so that a moved corpus is the same corpus
    size: int
    version: str = field(default="", compare=False)  # a modification time or an ETag, where one is known
    pinned: str = field(default="", compare=False)  # its URL at a fixed commit, where it has one
    # With data.follow, the stored file may grow. What was appended to it is a CorpusFile of its own: the
    # stored file's first `head` bytes, and then those from `head + skipped` on.
    followed: bool = field(default=False, compare=False)
    head: int = 0
    skipped: int = 0

    @property
    def stored_size(self) -> int:
        return self.size + self.skipped


class FileLostError(LmstreamError):
    """A file of a followed corpus has vanished, shrunk or been rewritten."""

    def __init__(self, root: str, name: str, how: str) -> None:
        super().__init__(
            phrases.one_line(f"{locate(root, name)} {how}"), "resume the run, which goes on without it"
        )
        self.root, self.name, self.how = root, name, how


class AccessLostError(LmstreamError):
    """A server refuses access that it granted before, as when a token has expired."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "renew the credentials, and run again")


def is_remote(location: str) -> bool:
    return not location.startswith("/")


def locate(root: str, name: str) -> str:
    return f"{root.rstrip('/')}/{name}" if root else name


@cache
def file_system(protocol: str) -> Any:
    import fsspec

    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ImportError:
        package = _PACKAGES.get(protocol, "fsspec[full]")
        raise InputError(f"reading {protocol}:// needs another package", f"pip install {package}") from None
    except ValueError:
        remedy = "use https://, http://, s3://, gs:// or hf://"
        raise InputError(f"{protocol}:// is no known kind of URL", remedy) from None
    options: dict[str, Any] = {}
    if protocol in ("http", "https"):
        # A range of a compressed answer is no range of the file. `trust_env` is for HTTP_PROXY and the like.
        options["client_kwargs"] = {"headers": {"Accept-Encoding": "identity"}, "trust_env": True}
        _complete_proxy_variables()
    elif protocol == "s3" and not _has_aws_credentials():
        options["anon"] = True
    return kind(skip_instance_cache=True, **options)


def _complete_proxy_variables() -> None:
    """curl and pip take `host:port` for a proxy, but aiohttp takes only a URL."""
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        if (proxy := os.environ.get(name)) and "://" not in proxy:
            os.environ[name] = f"http://{proxy}"


def retrying(
    location: str,
    attempt: Callable[[], Result],
    on_progress: ProgressCallback,
    patience: float = _PATIENCE_SECONDS,
) -> Result:
    """Reads from `location`, and keeps trying for `patience` seconds."""
    began = time.monotonic()
    denied = False
    cause = ""

    def show_wait() -> None:
        on_progress(f"trying again: {cause}", 0)

    for _ in attempts(backoff(_FIRST_PAUSE, _LONGEST_PAUSE), show_wait):
        try:
            return attempt()
        except (LmstreamError, MemoryError):
            raise
        except Exception as error:  # each remote library raises its own types
            cause = describe_failure(location, error)
            if is_remote(location):
                file_system.cache_clear()  # a new file system reads the credentials again
                if denied := denied or is_denied(error) or is_expired(error):
                    patience = min(patience, _DENIED_PATIENCE_SECONDS)
            elif isinstance(error, PermissionError):
                raise InputError(cause, "make it readable, and run again") from None
        if time.monotonic() - began > patience:
            break
    if denied:
        raise AccessLostError(cause)
    raise LmstreamError(cause, "check the mount or the network, and run again")


def describe_failure(location: str, error: BaseException) -> str:
    if isinstance(error, FileNotFoundError) and error.__cause__:  # fsspec raises it for any HTTP failure
        error = error.__cause__
    cause = getattr(error, "strerror", None) or phrases.first_line(error)
    route = " through the proxy" if "Proxy" in type(error).__name__ else ""
    return f"cannot read {phrases.one_line(location)}{route}: {cause}"


class StoredFile(io.RawIOBase):
    """A corpus file as a seekable stream. It raises LmstreamErrors, which no parser mistakes for damage."""

    def __init__(self, root: str, file: CorpusFile, on_progress: ProgressCallback) -> None:
        self.file, self._root = file, root
        self.location = locate(root, file.name)
        self.on_progress = on_progress
        self._position = 0
        self._buffer = (0, b"")  # the last range fetched

    def read_at(self, start: int, amount: int) -> bytes:
        if not self.file.head:
            return self._read_stored(start + self.file.skipped, amount)
        head = self._read_stored(start, min(amount, self.file.head - start))
        rest = self._read_stored(start + len(head) + self.file.skipped, amount - len(head))
        return head + rest if head else rest

    def _read_stored(self, start: int, amount: int) -> bytes:
        stop, (buffer_start, buffer) = min(start + amount, self.file.stored_size), self._buffer
        if start >= stop:
            return b""
        if not buffer_start <= start < stop <= buffer_start + len(buffer):
            ahead = _MIN_REMOTE_READ if is_remote(self.location) else 0
            fetch = partial(
                self._fetch_or_report_loss, start, min(max(stop, start + ahead), self.file.stored_size)
            )
            buffer_start, buffer = self._buffer = retrying(self.location, fetch, self.on_progress)
        return buffer[start - buffer_start : stop - buffer_start]

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._position, self.file.size if size < 0 else size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError("it points before its own start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _fetch_or_report_loss(self, start: int, stop: int) -> tuple[int, bytes]:
        try:
            return self._fetch(start, stop)
        except FileNotFoundError as error:
            if not self.file.followed or is_outage(error) or is_denied(error):
                raise
            if not is_remote(self.location) and not os.listdir(self._root):  # as after the loss of a mount
                raise
            raise FileLostError(self._root, self.file.name, VANISHED) from None

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        if is_remote(self.location):
            start, stop, data = self._fetch_remote(start, stop)
        else:
            # The file is opened for each read, because a descriptor does not survive the loss of its mount.
            with open(self.location, "rb", buffering=0) as stream:
                self._check_size(os.fstat(stream.fileno()).st_size)
                data = os.pread(stream.fileno(), stop - start, start)
        if len(data) != stop - start:
            raise OSError(f"{len(data):,} bytes came of {stop - start:,}")
        return start, data

    def _fetch_remote(self, start: int, stop: int) -> tuple[int, int, bytes]:
        url = reveal_url(self.file.pinned or self.location)
        system, size = file_system(url.partition("://")[0]), self.file.stored_size
        try:
            with system.open(url, "rb", cache_type="none") as stream:
                self._check_size(stream.size)
                stream.seek(start)
                return start, stop, stream.read(stop - start)
        except ValueError as error:
            if "range requests" not in str(error):
                raise
        if size > _MAX_WHOLE_FETCH:
            cause = f"the server of {self.location} cannot give ranges of a file"
            raise InputError(cause, "download it, and train on the copy")
        return 0, size, system.cat_file(url)[:size]

    def _check_size(self, size: int) -> None:
        if self.file.followed:
            if how := loss_of(self.file.name, self.file.stored_size, size):
                raise FileLostError(self._root, self.file.name, how)
        elif size != self.file.size:
            raise InputError(
                f"{phrases.one_line(self.location)} changed during the run,"
                f" from {self.file.size:,} bytes to {size:,}",
                "put it back, or go on with `lmstream resume --replan`",
            )


def loss_of(name: str, known_size: int, size: int | None) -> str | None:
    """Says why a followed file, which now has `size`, can no longer be read. None if it still can."""
    if size is None or size < known_size:
        return VANISHED if size is None else SHRANK
    return REWRITTEN if size > known_size > 0 and not format_of(name).is_appendable else None


def _has_aws_credentials() -> bool:
    import botocore.session

    return botocore.session.get_session().get_credentials() is not None
