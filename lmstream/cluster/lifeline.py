"""Ends a process whose launcher has been killed: if it lingered, it would hold the run against a restart."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_POLL_SECONDS = 0.05


@contextmanager
def tied_to(parent: int | None) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS):
            if os.getppid() != parent:
                os._exit(1)

    if parent:
        threading.Thread(target=watch, name="lifeline", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
