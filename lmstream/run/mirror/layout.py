"""Reads what a mirror holds, and compares it with the local run.

A folder in the mirror counts as complete only once it has its manifest.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

from lmstream.base import secrets
from lmstream.base.formats import RUN_FORMAT
from lmstream.base.migrations import with_redacted_names
from lmstream.base.run_directory import RunDirectory
from lmstream.run.checkpoint_store import MANIFEST, CheckpointStore, step_of
from lmstream.run.events import Event, Forked, SettingsEvent, parse_line
from lmstream.run.journal_file import JournalFile, lines_in
from lmstream.run.mirror.storage import RemoteFolder

_SET_ASIDE = re.compile(r"(.+)-\d+-step-(\d+)")


class MirrorState(Enum):
    """How a mirror's contents relate to the local run."""

    NOT_AHEAD = auto()  # the mirror holds nothing that the local run does not know of
    AHEAD = auto()  # the same run has gone further somewhere else
    FOREIGN = auto()  # the mirror holds another run, such as a fork's trunk, or this one with another history


def mirror_state(ours: Sequence[bytes], theirs: Sequence[bytes], has_later_step: bool) -> MirrorState:
    """Compares the local journal's lines with the mirror's. A journal only grows, and its start is unique."""
    shared = min(len(ours), len(theirs))
    # Lines may differ only in that one of them shows a secret.
    if ours[:shared] != theirs[:shared] and _events(ours[:shared], []) != _events(theirs[:shared], []):
        return MirrorState.FOREIGN
    # A fork's journal continues its trunk's, so it would pass for the same run at a later time.
    if shared and any(isinstance(event, Forked) for event in _events([*ours[shared:], *theirs[shared:]], [])):
        return MirrorState.FOREIGN
    if has_later_step and (len(ours) > len(theirs) or not theirs):
        return MirrorState.FOREIGN
    return MirrorState.AHEAD if has_later_step or len(theirs) > len(ours) else MirrorState.NOT_AHEAD


@dataclass(frozen=True)
class LocalCheckpoints:
    """The steps of the local run's checkpoints, and of those that it has set aside."""

    steps: list[int]
    set_aside: dict[str, set[int]]  # by reason

    @classmethod
    def of(cls, run: RunDirectory) -> Self:
        folders = list(run.checkpoints.glob("*step-*"))  # listed once, as they may be renamed meanwhile
        set_aside: dict[str, set[int]] = {}
        for match in filter(None, (_SET_ASIDE.fullmatch(folder.name) for folder in folders)):
            set_aside.setdefault(match[1], set()).add(int(match[2]))
        return cls(sorted(step for step in map(step_of, folders) if step is not None), set_aside)

    def is_unknown_later_step(self, step: int) -> bool:
        return step > max(self.steps, default=0) and not any(step in each for each in self.set_aside.values())


@dataclass(frozen=True)
class RemoteRun:
    """A run's copy in its mirror. Methods take local paths, and look at the same place in the mirror."""

    folder: RemoteFolder
    run: RunDirectory  # the local run, whose layout the mirror shares

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.run.path).as_posix()

    def checkpoint(self, step: int) -> Path:
        return CheckpointStore(self.run.checkpoints).path(step)

    def steps(self) -> list[int]:
        """Returns the steps of the mirror's checkpoints, complete or not, newest first."""
        names = self.folder.names(self.name_of(self.run.checkpoints))
        return sorted((step for name in names if (step := step_of(Path(name))) is not None), reverse=True)

    def complete_steps(self) -> Iterator[int]:
        return (step for step in self.steps() if self.manifest(self.checkpoint(step)) is not None)

    def manifest(self, folder: Path) -> bytes | None:
        return self.folder.read(f"{self.name_of(folder)}/{MANIFEST}")

    def has_same_manifest(self, folder: Path) -> bool:
        return (folder / MANIFEST).exists() and (folder / MANIFEST).read_bytes() == self.manifest(folder)

    def settings(self) -> dict[str, Any]:
        """Returns the settings in the mirror's run.json, including `run`, or {} if it is unreadable."""
        try:
            document = json.loads(self.folder.read(self.run.request.name) or b"")
            return secrets.protect(dict(document["settings"]))[0]
        except (ValueError, TypeError, KeyError):
            return {}

    def current_settings(self) -> dict[str, Any]:
        """Returns the mirrored run's settings, with every change in its journal applied."""
        changes = (
            event.settings for event in _events(self._journal(), []) if isinstance(event, SettingsEvent)
        )
        return {key: value for settings in changes for key, value in settings.items()}

    def plan(self) -> dict[str, Any]:
        """Returns the mirror's plan, or {} if it is damaged or of a later format. A start reports that."""
        try:
            document = dict(json.loads(self.folder.read(self.run.plan.name) or b""))
            exposed: list[secrets.Secret] = []
            _events(self._journal(), exposed)
            document = with_redacted_names(document, exposed)
        except (ValueError, TypeError):
            return {}
        return document if document.get("format") == RUN_FORMAT else {}

    def compare_with(self, local: LocalCheckpoints) -> MirrorState:
        """Compares the mirror with the local run."""
        run, names = self.run, set(self.folder.names())
        ours = {path.name for path in (*small_files(run), run.checkpoints, run.model)}
        if run.request.name not in names and names & ours:
            return MirrorState.FOREIGN
        later = (step for step in self.steps() if local.is_unknown_later_step(step))
        theirs = self._journal()
        has_later_step = any(self.manifest(self.checkpoint(step)) is not None for step in later)
        try:
            return mirror_state(list(JournalFile(run.journal)), theirs, has_later_step)
        except ValueError:
            return MirrorState.FOREIGN

    def _journal(self) -> list[bytes]:
        return lines_in(self.folder.read(self.run.journal.name) or b"")


def small_files(run: RunDirectory) -> list[Path]:
    """Returns the paths to mirror, except weights, secrets and caches. Two of them are folders."""
    others = (run.path, run.lock, run.stop_request, run.save_request, run.control, run.trackers, run.secrets)
    weights = (run.checkpoints, run.model, run.base, run.from_python)
    return [path for path in vars(run).values() if path not in (*others, *weights, run.start_cache)]


def _events(lines: Sequence[bytes], exposed: list[secrets.Secret]) -> list[Event]:
    return [parse_line(line, exposed) for line in lines]
