"""Requests to stop. A signal only sets a flag; work looks at the flag where it is safe to leave."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lmstream.errors import StopRequested


class StopSignals:
    def __init__(self) -> None:
        self.requested = False
        self._at_once = False

    @contextmanager
    def caught(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
        before = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def check(self) -> None:
        if self.requested:
            raise StopRequested

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For a long library call that never looks at the flag and has nothing to save: a download."""
        self._at_once = True
        try:
            self.check()
            yield
        finally:
            self._at_once = False

    def _receive(self, *_: object) -> None:
        self.requested = True
        if self._at_once:
            self._at_once = False
            raise StopRequested
