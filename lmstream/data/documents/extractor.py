"""Hands documents to the worker process, replaces that process if it dies, and caches the texts."""

import hashlib
import json
import os
import signal
import subprocess
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, Protocol

from lmstream.base import phrases
from lmstream.base.child_process import start_child
from lmstream.base.errors import InputError, LmstreamError
from lmstream.data.documents import kinds
from lmstream.data.documents.kinds import (
    BROKEN,
    TOO_LARGE,
    Extraction,
    UnreadableDocumentError,
    library_versions,
)

_POLL_SECONDS = 0.2
_WAIT_FACTOR = 10  # a worker that neither computes nor answers gets this many times its processor time


class TextCache(Protocol):
    """Keeps extracted texts by key."""

    def find_text(self, key: str) -> bytes | None: ...

    def store_text(self, key: str, content: bytes) -> None: ...


@dataclass(eq=False)
class Extractor:
    """Starts its process at the first document. One thread may use it at a time."""

    cache: TextCache | None = None
    on_wait: Callable[[], None] | None = None  # it may raise, to give up
    max_seconds: float = kinds.MAX_SECONDS
    max_memory: int = kinds.MAX_MEMORY

    def __post_init__(self) -> None:
        self._worker: _Worker | None = None

    def extract(self, kind: str, content: bytes) -> Extraction:
        """Raises UnreadableDocumentError if the document gives no text."""
        if not content:
            raise UnreadableDocumentError(BROKEN, "it has no bytes; fetch or save it again")
        cache = (
            None if kind == "html" else self.cache
        )  # a page takes hardly longer to extract than to look up
        key = hashlib.sha256(repr((kind, library_versions())).encode() + content).hexdigest() if cache else ""
        if not (answer := cache.find_text(key) if cache else None):
            answer = self._ask(kind, content)
            if cache and answer.startswith(b'{"texts"'):
                cache.store_text(key, answer)
        outcome: dict[str, Any] = json.loads(answer)
        if "missing" in outcome:
            raise InputError(
                f"cannot read {kind.upper()} files: {outcome['missing']}", "install lmstream again"
            )
        if "unreadable" in outcome:
            raise UnreadableDocumentError(*outcome["unreadable"])
        return Extraction(outcome["texts"], outcome["left_out"])

    def close(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None

    def _ask(self, kind: str, content: bytes) -> bytes:
        # It tries twice, because something other than this document may have killed the worker.
        for _ in range(2):
            worker = self._worker = self._worker or _Worker(self.max_memory, self.max_seconds)
            answer = None
            try:
                answer = worker.ask(kind, content, _WAIT_FACTOR * self.max_seconds, self.on_wait)
            finally:
                if answer is None:
                    self.close()
            if answer is not None:
                return answer
            if worker.timed_out or worker.process.returncode == -signal.SIGPROF:
                advice = f"extracting it takes over {phrases.duration(self.max_seconds)}; split it"
                return json.dumps({"unreadable": [TOO_LARGE, advice]}).encode()
        advice = f"it crashes its library, or needs over {self.max_memory >> 20:,} MiB; save it again"
        return json.dumps({"unreadable": [BROKEN, advice]}).encode()


class _Worker:
    def __init__(self, memory: int, seconds: float) -> None:
        self._connection, theirs = Pipe()
        self.timed_out = False
        with theirs:
            self.process = start_child(
                "lmstream.data.documents.worker",
                theirs.fileno(),
                memory,
                seconds,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each of numpy's threads reserves memory
            )
        self.end = weakref.finalize(self, _end, self.process)
        try:
            self._connection.recv_bytes()
        except (EOFError, ConnectionError):
            raise LmstreamError(
                "cannot start the process that reads documents", "check the free memory, and run again"
            ) from None

    def ask(
        self, kind: str, content: bytes, patience: float, on_wait: Callable[[], None] | None
    ) -> bytes | None:
        """Returns None if the process has died or does not answer."""
        polls = 0  # counted, not timed: a suspended machine must not fail a document
        with suppress(EOFError, ConnectionError):
            self._connection.send_bytes(kind.encode())
            self._connection.send_bytes(content)
            while not self._connection.poll(_POLL_SECONDS):
                if (polls := polls + 1) * _POLL_SECONDS > patience:
                    self.timed_out = True
                    return None
                if on_wait:
                    on_wait()
            return self._connection.recv_bytes()
        self.process.wait()
        return None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with process:  # closes the pipe, and waits
        process.kill()
