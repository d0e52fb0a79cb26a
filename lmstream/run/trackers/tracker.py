"""The interface of a tracker, and the checks of `log.to` that are made before a run starts."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import NamedTuple

from lmstream.base.config.registry import TRACKERS
from lmstream.base.config.schema import Config
from lmstream.base.config.shareable import shareable_settings
from lmstream.base.run_directory import RunDirectory
from lmstream.run.journal import Journal


class Row(NamedTuple):
    """All the figures of one step."""

    step: int
    time: float
    figures: dict[str, float]


class Tracker(ABC):
    """A run's counterpart in a service that cannot delete a step. Any method may be slow, or raise.

    A new tracker is a subclass, plus a line in `TRACKERS` in base/config/registry.py. It imports its library
    only within its methods.
    """

    def __init__(self, run: RunDirectory) -> None:
        journal = Journal(run)
        self.run, self.settings = run, shareable_settings(journal.config)
        # The same after a restart, a move or a restore, and another for a fork.
        births = [event.time for event in (journal.start, *journal.forks)]
        self.id = hashlib.sha256(repr(births).encode()).hexdigest()[:16]

    @classmethod
    @abstractmethod
    def check(cls) -> None:
        """Raises InputError if the library or its configuration is missing. It must not use the network."""

    @abstractmethod
    def open(self) -> int:
        """Finds or creates the run. Returns the last step that it has, or -1."""

    @abstractmethod
    def log(self, rows: Sequence[Row]) -> None: ...

    @abstractmethod
    def close(self, state: str) -> None:
        """`state` is the run's, as `lmstream status` shows it."""


def tracker_class(name: str) -> type[Tracker]:
    found: type[Tracker] = resolve_name(TRACKERS[name])
    return found


def checked_trackers(config: Config) -> list[str]:
    """Returns the trackers in log.to. Raises InputError if one of them could not work."""
    names = [name for name in config.log.to if name in TRACKERS]
    for name in names:
        tracker_class(name).check()
    return names
