"""Says where a live run is: on the console, in train.log and in status.json."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmstream.run.console import Console, stamped
from lmstream.run.directory import RunDirectory
from lmstream.run.signals import StopSignals
from lmstream.run.status import Status, write_status

_STATUS_SECONDS = 1.0


class Monitor:
    def __init__(self, run: RunDirectory, status: Status, console: Console, signals: StopSignals) -> None:
        self.status = console.status = status
        self.console = console
        self.signals = signals
        self._run = run
        self._warnings: dict[str, str] = {}
        self._written = 0.0
        self.update(pid=os.getpid(), error=None)

    def update(self, **fields: Any) -> None:
        """Reaches status.json within a second."""
        for name, value in fields.items():
            setattr(self.status, name, value)

    def enter(self, state: str, activity: str | None = None) -> None:
        self.update(state=state, activity=activity, activity_progress=None)
        self.console.watch(activity or state, None)
        self._write_status()

    @contextmanager
    def during(self, state: str) -> Iterator[None]:
        before = self.status.state
        self.enter(state)
        yield
        self.enter(before)

    def watch(self, activity: str, fraction: float) -> None:
        """Shows the work in hand, and leaves it if a stop was requested."""
        self.signals.check()
        self.update(activity=activity, activity_progress=fraction)
        self.console.watch(activity, fraction)
        if time.monotonic() - self._written > _STATUS_SECONDS:
            self._write_status()

    def say(self, text: str) -> None:
        self.log(text)
        self.console.say(text)

    def note(self, text: str) -> None:
        self.log(text)
        self.console.note(text)

    def warn(self, text: str, topic: str | None = None) -> None:
        """The status keeps the latest warning on each topic."""
        self.log(f"warning: {text}")
        self.console.warn(text)
        self._keep(topic or text, text)

    def stand_by(self, topic: str, text: str | None) -> None:
        """A warning about a lasting condition: said when it begins, and in the status until it ends."""
        if text and topic not in self._warnings:
            self.warn(text, topic)
        self._keep(topic, text)

    def log(self, text: str) -> None:
        with self._run.log.open("a", encoding="utf-8") as stream:
            stream.write(stamped(text))

    def _keep(self, topic: str, text: str | None) -> None:
        self._warnings = {about: said for about, said in (self._warnings | {topic: text}).items() if said}
        self.update(warnings=list(self._warnings.values()))

    def _write_status(self) -> None:
        write_status(self._run, self.status)
        self._written = time.monotonic()
