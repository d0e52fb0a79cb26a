"""Follows a run's journal, and says in a few words what each intervention was."""

import re
from bisect import insort
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.shareable import is_shareable
from lmstream.run.events import (
    FILES_LINE,
    Cooldown,
    Event,
    Forked,
    Replanned,
    Rollback,
    RulesChanged,
    SelectionChanged,
    SettingsChanged,
    SettingsEvent,
    Start,
    parse_line,
)

_FILES_STEP = re.compile(re.escape(FILES_LINE) + rb', "step": (\d{1,18}),')  # the rest is long, and not shown


class Intervention(NamedTuple):
    """One event of the journal, in words that may be shown to others."""

    step: int  # it applies from the next step on
    what: str


class Series(NamedTuple):
    """Interventions in a row that read alike, such as the new files of a followed corpus."""

    number: int  # of the first, counted from 1 over the whole run
    steps: list[int]
    what: str

    def __str__(self) -> str:
        if len(self.steps) == 1:
            return f"step {self.steps[0]:,}: {self.what}"
        return f"steps {self.steps[0]:,} to {self.steps[-1]:,}: {self.what}, {len(self.steps):,} times"


class Interventions:
    """The interventions of a run in the order of their steps. `update` reads only what is new."""

    def __init__(self, journal: Path) -> None:
        self.all: list[Intervention] = []
        self._journal = journal
        self._offset = 0
        self._hardware: str | None = None

    def update(self) -> None:
        with suppress(OSError), self._journal.open("rb") as stream:  # the next call tries again
            stream.seek(self._offset)
            for line in stream:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                self._take_in(line)

    def _take_in(self, line: bytes) -> None:
        if files := _FILES_STEP.match(line):
            self._add(int(files[1]), "the files changed")
            return
        try:
            event = parse_line(line, [])
        except ValueError:  # the journal's own reader reports that
            return
        if isinstance(event, Start):
            self.all = []
        elif self._changes_course(event):
            self._add(event.step, _describe(event))
        if isinstance(event, SettingsEvent):
            self._hardware = event.hardware or self._hardware

    def _add(self, step: int, what: str) -> None:
        insort(self.all, Intervention(step, what), key=attrgetter("step"))

    def _changes_course(self, event: Event) -> bool:
        if isinstance(event, SettingsChanged) and not event.settings:
            return event.hardware not in (None, self._hardware)
        return not isinstance(event, RulesChanged) or event.differs


def in_series(interventions: Sequence[Intervention]) -> list[Series]:
    series = []
    number = 1
    for what, alike in groupby(interventions, attrgetter("what")):
        series.append(Series(number, [each.step for each in alike], what))
        number += len(series[-1].steps)
    return series


def _describe(event: Event) -> str:
    """A kind of event that has no words here is shown by its name, with its settings or counts."""
    settings = ", ".join(
        f"{key}={dotted.shown(value)}" if is_shareable(key, value) else f"{key} changed"
        for key, value in getattr(event, "settings", {}).items()
    )
    match event:
        case SettingsChanged():
            what = settings or f"moved to {event.hardware}"
        case Forked():
            what = f"forked from {Path(event.parent).name}"
        case Cooldown():
            what = f"cool-down of {phrases.count(event.steps, 'step')}"
        case Rollback():
            what = f"rolled back from step {event.from_step:,}"
        case Replanned():
            what = "a fresh pass over the corpus"
        case SelectionChanged():
            what = f"other texts or weights, {phrases.count(event.skipped, 'block')} skipped"
        case _:
            details = settings or _counts_in(event)
            what = f"{event.kind}: {details}" if details else event.kind
    reason = getattr(event, "reason", None)
    if reason and isinstance(event, SettingsChanged):  # the list of settings may be long, and be cut
        return phrases.one_line(f"{reason}: {what}")
    return phrases.one_line(f"{what} ({reason})" if reason else what)


def _counts_in(event: Event) -> str:
    values = {each.name: getattr(event, each.name) for each in fields(event) if each.name != "step"}
    return ", ".join(f"{name} {value:,}" for name, value in values.items() if type(value) is int)
