"""The journal: a run's initial settings, and each later intervention with the step after which it applies."""

import hashlib
import math
import re
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import Any, Self

from lmstream.base import atomic, migrations, phrases, secrets
from lmstream.base.config import dotted
from lmstream.base.config.load import to_yaml
from lmstream.base.config.resolved import Resolved
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError
from lmstream.base.formats import unreadable
from lmstream.base.run_directory import NULL_RUN, RunDirectory
from lmstream.run.events import (
    FILES_LINE,
    Cooldown,
    Event,
    FilesChanged,
    Forked,
    OutOfMemory,
    Replanned,
    ReplayLimited,
    Rollback,
    RulesChanged,
    SelectionChanged,
    SettingsChanged,
    SettingsEvent,
    Start,
    parse_line,
    to_line,
)
from lmstream.run.journal_file import JournalFile, Lines, lines_in
from lmstream.run.timeline import Timeline

_LENGTH = frozenset(dotted.keys_with(Trait.LENGTH))
_CONFIGS_KEPT = 3
_FILES_STEP = re.compile(re.escape(FILES_LINE) + rb', "step": (\d{1,18}),')  # opening needs no more of it


class Journal:
    """Reads and extends journal.jsonl, keeps config.yaml in step with it, and gives any step's settings.

    It holds what a step looks up. Changes to the corpus's files, of which a run may have one a minute, stay
    on the disk until `file_changes` reads them.
    """

    def __init__(self, run: RunDirectory, copied: str | None = None) -> None:
        """Reads the run's journal. Given the `copied` text of one, it never touches the disk."""
        self.run = run
        self._is_copy = copied is not None
        self._lines: Lines = JournalFile(run.journal) if copied is None else lines_in(copied.encode())
        self.exposed: list[secrets.Secret] = []  # what an earlier release wrote there; the events show none
        # Performs each write. A live run replaces this with a function that retries while the disk is full.
        self.persist: Callable[[Callable[[], None]], None] = lambda write: write()
        self._length = 0
        self.begin_again()
        for line in self._lines:
            if self.started and (files := _FILES_STEP.match(line)):
                self._take_in_step(int(files[1]), changes_corpus=True)
            else:
                self._take_in(self._parse(line, self._length, self.exposed))
            self._length += 1
        if copied is None:  # these settings are of no use without them
            with mount_errors_explained(run.secrets):
                secrets.use([*self.exposed, *secrets.SecretsFile.read(run.secrets).secrets], replace=False)

    @classmethod
    def in_memory(cls) -> Self:
        """An empty journal, for a command that has no run."""
        return cls(NULL_RUN, "")

    def begin_again(self) -> None:
        """Forgets every event, so that the next is a new start. The file keeps them, as it may only grow."""
        self._start: Start | None = None
        self._first_line = self._length
        self.automatic: list[str] = []  # the settings that the user left to lmstream
        self.hardware: str | None = None
        self.rules: str | None = None  # the digest of the reading rules that the run last trained under
        self.plan = 0  # the number of times that the corpus has been replanned
        self.planned_after = 0  # the step after which the present plan began
        self.corpus_changed_after = 0  # the step after which the run last gained or lost text
        self.last_step = 0  # of the event that was written last
        self.has_steps = False  # some event shows that the run has taken a step
        self.rollbacks: list[Rollback] = []
        self.cooldowns: list[Cooldown] = []
        self.readings: list[RulesChanged] = []
        self.selections: list[SelectionChanged] = []
        self.selections_before: list[int] = []  # their number at each rollback
        self.forks: list[Forked] = []
        self.replay_limits: dict[int, ReplayLimited] = {}  # by stage
        self._settings: dict[str, Timeline[Any]] = defaultdict(Timeline)
        self._requested: dotted.Settings = {}
        self._lowered: dotted.Settings = {}
        self._cooldown = Timeline[Cooldown | None]()
        self._change_steps: list[int] = []  # sorted
        self._configs: dict[int, Resolved] = {}  # by how many of those changes apply

    @property
    def started(self) -> bool:
        return self._start is not None

    @property
    def entries(self) -> int:
        """Their number since the start."""
        return self._length - self._first_line

    @property
    def start(self) -> Start:
        assert self._start, "the run has not started"
        return self._start

    @property
    def config(self) -> Resolved:
        """The settings with every recorded change applied."""
        return self.config_after(math.inf)

    @property
    def requested_config(self) -> Config:
        """The settings without lmstream's own choices: resolved `auto` values and smaller micro-batches."""
        return self._build(
            {key: value for key, value in self._requested.items() if key not in self.automatic}
        )

    def config_after(self, step: float) -> Resolved:
        """Returns the settings for the step after `step`, so a replay meets each change at the same step."""
        changes = bisect_right(self._change_steps, step)
        if changes not in self._configs:
            settings = {key: each.at(step) for key, each in self._settings.items() if each.is_set_at(step)}
            recent = list(self._configs.items())[-_CONFIGS_KEPT:]
            self._configs = dict(recent) | {changes: Resolved.of(self._build(settings))}
        return self._configs[changes]

    def cooldown_after(self, step: float) -> Cooldown | None:
        """Returns the cool-down in force for the step after `step`. A later change of length cancels one."""
        return self._cooldown.at(step) if self._cooldown.is_set_at(step) else None

    def lowered_for_others(self, step: int) -> dotted.Settings:
        """The former values of the settings that were lowered because another program was on the GPU.

        Those that change after `step` are left out: a resumed run repeats steps with the journal's values.
        """
        return {key: value for key, value in self._lowered.items() if self._settings[key].last_step <= step}

    def digest(self, entries: int) -> str:
        """Identifies the first so many entries since the start."""
        digest = hashlib.sha256()
        for line in islice(self._lines, self._first_line, self._first_line + entries):
            digest.update(line)
        return digest.hexdigest()

    def events(self, containing: str = "", after: int = 0) -> Iterator[Event]:
        """Reads the events since the start again, but for the first `after`.

        Passing over lines without some text is much quicker.
        """
        wanted = containing.encode()
        exposed = list(self.exposed)
        lines = islice(enumerate(self._lines), self._first_line + after, self._length)
        return (self._parse(line, index, exposed) for index, line in lines if wanted in line)

    def file_changes(
        self, plan: int, source: int | None = None, step: int | None = None, after: int = 0
    ) -> Iterator[FilesChanged]:
        """Yields the files that the sources gained and lost under a plan, for whatever reason."""
        for event in self.events('"files"' if step is None else f'"step": {step},', after):
            for change in event.files if isinstance(event, RulesChanged | SelectionChanged) else [event]:
                if (
                    isinstance(change, FilesChanged)
                    and change.plan == plan
                    and source in (None, change.source)
                    and step in (None, change.step)
                ):
                    yield change

    def selections_of(self, plan: int) -> list[SelectionChanged]:
        return [each for each in self.selections if each.plan == plan]

    def answer_to(self, request: str) -> SettingsEvent | None:
        """Returns the event that carried out a request from `lmstream set` or `lmstream finish`."""
        events = (event for event in self.events(request) if isinstance(event, SettingsEvent))
        return next((event for event in events if event.request == request), None)

    def text(self) -> str:
        """What another process needs to make its copy."""
        return b"".join(islice(self._lines, self._first_line, self._length)).decode()

    def check_settings(self) -> None:
        """Raises on invalid settings. Check the run's format first: a later release has other settings."""
        try:
            if self.started:
                self.config_after(math.inf)
        except InputError as error:
            raise unreadable(self.run.journal, ValueError(phrases.first_line(error))) from error

    def append(self, event: Event) -> None:
        """Returns when the event is on the disk."""
        self.persist(partial(self._write, event))
        self._take_in(event)
        self._length += 1

    def record_settings(
        self, step: int, config: Config, now: Collection[str], automatic: list[str], hardware: str
    ) -> None:
        """Records what a later start changes. Keys in `now` apply at once, not at a later recorded step."""
        pending = dotted.differences(self.config_after(step), config)
        early = {key: value for key, value in pending.items() if key in now}
        settings = dotted.differences(self.config, config) | early
        if settings or set(automatic) != set(self.automatic) or hardware != self.hardware:
            self.append(SettingsChanged(step=step, settings=settings, automatic=automatic, hardware=hardware))
        else:
            self.persist(partial(self._write_config, config))

    def rewrite(self) -> None:
        """Writes the same events again, without the `exposed` secrets."""
        exposed = list(self.exposed)
        events = (self._parse(line, index, exposed) for index, line in enumerate(self._lines))
        atomic.write_file(self.run.journal, "".join(map(to_line, events)))

    def _write_config(self, config: Config) -> None:
        if not self._is_copy:
            atomic.update_file(self.run.config, to_yaml(config))

    def _write(self, event: Event) -> None:
        if isinstance(event, SettingsEvent):
            # config.yaml goes first: after a kill between the two writes, it looks like an edit to apply.
            earlier = dotted.settings_of(self.config) if self.started else {}
            self._write_config(self._build(earlier | event.settings))
        self._lines.append(to_line(event).encode())

    def _take_in(self, event: Event) -> None:
        if isinstance(event, Start):
            self.begin_again()
            self._start = event
        elif not self.started:
            raise unreadable(self.run.journal, ValueError("the run's start is missing"))
        self._take_in_step(event.step, isinstance(event, FilesChanged | Replanned | SelectionChanged))
        if isinstance(event, SettingsEvent):
            self._take_in_settings(event)
        match event:
            case Start():
                self.rules = event.rules
            case Cooldown():
                self.cooldowns.append(event)
            case Forked():
                self.forks.append(event)
            case ReplayLimited():
                self.replay_limits[event.stage] = event
            case Rollback():
                self.rollbacks.append(event)
                self.selections_before.append(len(self.selections))
                self.has_steps = True
            case Replanned():
                self.plan = event.number
                self.planned_after = event.step
            case SelectionChanged():
                self.selections.append(event)
            case RulesChanged():
                self.readings.append(event)
                self.rules = event.rules

    def _take_in_step(self, step: int, changes_corpus: bool) -> None:
        self.last_step = step
        self.has_steps = self.has_steps or step > 0
        if changes_corpus:
            self.corpus_changed_after = max(self.corpus_changed_after, step)

    def _take_in_settings(self, event: SettingsEvent) -> None:
        for key, value in event.settings.items():
            self._settings[key].set(event.step, value)
            if not isinstance(event, OutOfMemory):
                self._requested[key] = value
            if isinstance(event, OutOfMemory) and event.former is not None:
                self._lowered.setdefault(key, event.former)
            else:
                self._lowered.pop(key, None)
        if not _LENGTH.isdisjoint(event.settings):
            self._cooldown.set(event.step, event if isinstance(event, Cooldown) else None)
        if event.automatic is not None:
            self.automatic = event.automatic
        self.hardware = event.hardware or self.hardware
        insort(self._change_steps, event.step)
        self._configs = {}

    def _build(self, settings: dotted.Settings) -> Config:
        old = migrations.implied_settings(self._start.settings) if self._start else {}
        return dotted.build(old | settings | {"run": str(self.run.path)})

    def _parse(self, line: bytes, index: int, exposed: list[secrets.Secret]) -> Event:
        try:
            return parse_line(line, exposed)
        except ValueError:
            raise unreadable(self.run.journal, ValueError(f"line {index + 1} is not an entry")) from None


class JournalReader:
    """Gives a run's journal as it is now. It reads the file again only if that has changed."""

    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._read: tuple[tuple[int, int] | None, Journal] | None = None

    def version(self) -> tuple[int, int] | None:
        path = self._run.journal
        with mount_errors_explained(path):
            return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None

    def latest(self) -> Journal:
        version = self.version()
        if not self._read or self._read[0] != version:
            self._read = (version, Journal(self._run))
        return self._read[1]
