"""Turns signals into requests to stop or to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Self

from lmstream.base.child_process import RUN_SIGNALS
from lmstream.base.errors import StopRequested

BY_CALLBACK = "a callback"
CTRL_C = "SIGINT"


class Signals:
    """Holds the stop and save flags. A signal only sets a flag, and work checks it at safe points."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self.save_wanted = False
        self.has_requests = False  # from `lmstream set` or `lmstream finish`
        self.wake_ups: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a signal handler
        self._installed = False
        self._interrupting = False

    @contextmanager
    def installed(self, ignore_afterwards: bool = False) -> Iterator[Self]:
        """Handles signals in the block. `to_the_end` ignores later ones, which could change the exit code."""
        if self._installed or threading.current_thread() is not threading.main_thread():
            yield self
            return
        # Under nohup, the user has asked for the run to outlive its terminal.
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in RUN_SIGNALS if not (nohup and number == signal.SIGHUP)]
        before = {number: signal.signal(number, self._receive) for number in numbers}
        self._installed = True
        try:
            yield self
        finally:
            self._installed = False
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if ignore_afterwards else handler)

    def request_stop(self, reason: str) -> None:
        """Requests a stop without a signal. Any thread may call it."""
        self.stop_reason = self.stop_reason or reason
        if self._interrupting and self._installed:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def check(self) -> None:
        if self.stop_reason:
            raise StopRequested

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Lets a stop interrupt the block. It is for a long call with nothing to save, like a download."""
        self._interrupting = True
        try:
            self.check()
            yield
        except Exception:
            self.check()  # an interrupted import raises some other error instead of StopRequested
            raise
        finally:
            self._interrupting = False

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGUSR1:
            self.save_wanted = True
            return
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C then kills, even inside a C call
        if not self.stop_reason:
            self.stop_reason = signal.Signals(number).name
            self.wake_ups.put(None)  # makes the heartbeat record the stop before a second Ctrl-C
        if self._interrupting:
            self._interrupting = False
            raise StopRequested
