"""What a source has gained and lost since its plan was made, and where in the stream each change applies."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

from lmstream.data.files.plan import Plan
from lmstream.data.following.known_files import Changes, KnownFiles
from lmstream.data.texts.records import FilePlace

_WINDOWS_AN_EPOCH = 1 << 32  # so that an epoch and a window make one number that sorts like the pair


class Boundary(NamedTuple):
    """The start of a window, where new files can join. A `files` entry of the journal stores it."""

    epoch: int
    window: int
    after_wait: bool  # the epoch had run out of text there, which ended a batch


class Absence(NamedTuple):
    """A file was missing from one epoch and window up to another, and then came back."""

    name: str
    since: tuple[int, int]
    until: tuple[int, int]


class SourceHistory:
    """The journal's changes to one source, folded together. A start reads them once, and the run adds to it.

    It keeps a few hundred bytes for each file that has come and gone.
    """

    def __init__(self, places: Mapping[str, FilePlace] | None = None) -> None:
        self.known = KnownFiles(places or {})
        self.plan: Plan | None = None  # with the files that have arrived, once there are any
        self.absences: list[Absence] = []
        self.losses = 0  # how often files have gone or come back
        # For each window at which files have joined, in order:
        self._windows = array("q")
        self._first_pieces = array("I")
        self._waits = bytearray()

    def pack(self) -> Any:
        """As plain values, for a `StartCache`."""
        plan = None if self.plan is None else self.plan.pack()
        arrivals = (self._windows, self._first_pieces, self._waits)
        return self.known.pack(), plan, list(map(tuple, self.absences)), self.losses, arrivals

    @classmethod
    def unpack(cls, packed: Any, planned: Plan) -> Self:
        history = cls()
        known, plan, absences, history.losses, (windows, first_pieces, waits) = packed
        history.known = KnownFiles.unpack(known)
        history.plan = planned.unpack(plan) if plan else None
        history.absences = list(map(Absence._make, absences))
        history._windows = array("q", windows)
        history._first_pieces = array("I", first_pieces)
        history._waits = bytearray(waits)
        return history

    def apply(self, changes: Changes, at: tuple[int, int, bool], planned: Plan) -> None:
        """`at` is a `Boundary`. `planned` is the plan that the source began with, which stays as it is."""
        epoch, window, after_wait = at
        if changes.gone or changes.back:
            self.losses += 1
        for name in changes.back:
            if name in self.known.gone and (since := self.known.gone[name].since) < (epoch, window):
                self.absences.append(Absence(name, since, (epoch, window)))
        self.known.apply(changes, (epoch, window))
        if changes.added:
            if self.plan is None:
                self.plan = planned.copy()
            number = epoch * _WINDOWS_AN_EPOCH + window
            if self._windows and self._windows[-1] == number:
                self._waits[-1] |= after_wait
            else:
                self._windows.append(number)
                self._first_pieces.append(len(self.plan))
                self._waits.append(after_wait)
            self.plan.extend(changes.added)

    @property
    def last_arrival(self) -> tuple[int, int]:
        """The epoch and window at which files last joined."""
        return divmod(self._windows[-1] if self._windows else 0, _WINDOWS_AN_EPOCH)

    def has_waited_at(self, epoch: int, window: int) -> bool:
        index = self._index(epoch, window)
        is_there = index < len(self._windows) and self._windows[index] == epoch * _WINDOWS_AN_EPOCH + window
        return is_there and bool(self._waits[index])

    def pieces_before(self, epoch: int, plan: Plan) -> range:
        """The pieces that an epoch begins with."""
        index = self._index(epoch, 0)
        return range(self._first_pieces[index] if index < len(self._windows) else len(plan))

    def arrivals(self, epoch: int, from_window: int = 0) -> Iterator[tuple[int, range]]:
        """Each window of an epoch at which files have joined, with their pieces."""
        edges = self._first_pieces + array("I", [len(self.plan or ())])
        for index in range(self._index(epoch, from_window), self._index(epoch + 1, 0)):
            yield self._windows[index] % _WINDOWS_AN_EPOCH, range(edges[index], edges[index + 1])

    def _index(self, epoch: int, window: int) -> int:
        return bisect_left(self._windows, epoch * _WINDOWS_AN_EPOCH + window)
