"""Lists, creates, verifies and deletes a run's checkpoint folders. Needs no torch."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmstream.base import atomic
from lmstream.base.errors import InputError
from lmstream.base.formats import CHECKPOINT_FORMAT, read_document, to_json
from lmstream.base.run_directory import RunDirectory
from lmstream.base.threads import in_background

if TYPE_CHECKING:  # `lmstream status` imports this file, and must not wait for pydantic
    from lmstream.base.config.schema import CheckpointSettings

MANIFEST = "manifest.json"
STATE = "state.json"
_NAME = re.compile(r"step-(\d{8,})")
# A thread waits for the GIL after each chunk, so with small ones it would crawl beside an import.
_CHUNK_BYTES = 1 << 23


class StoredPart:
    """The names under which a checkpoint stores the trainer's parts."""

    STATE, LOADER, UNFREEZER, OPTIMIZER = "learner", "stream", "unfreezer", "optimizer"


def best_step(steps: Sequence[int], losses: Mapping[int, float]) -> int | None:
    """Returns the step with the lowest evaluation loss, and the earliest such step in a tie."""
    return min((step for step in sorted(steps) if step in losses), key=losses.__getitem__, default=None)


@dataclass(frozen=True)
class Retention:
    """Says which checkpoints to keep: the `keep` newest, and the milestones."""

    keep: int
    milestones: int | Sequence[int] | None = None  # an interval in steps, or a list of steps

    @classmethod
    def of(cls, settings: "CheckpointSettings") -> "Retention":
        return cls(settings.keep, settings.milestones)

    def is_milestone(self, step: int) -> bool:
        if isinstance(self.milestones, int):
            return step % self.milestones == 0
        return step in (self.milestones or ())


def checkpoints_to_keep(
    steps: Sequence[int], best: int | None, healthy_through: int, policy: Retention
) -> set[int]:
    """Keeps the newest checkpoints, the milestones, the best, and the newest known to be healthy."""
    healthy = max((step for step in steps if step <= healthy_through), default=None)
    special = [step for step in steps if step in (best, healthy) or policy.is_milestone(step)]
    return {*sorted(steps)[-policy.keep :], *special}


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def read_state(folder: Path) -> dict[str, Any]:
    return read_document(folder / STATE, CHECKPOINT_FORMAT)


def find_damage(folder: Path) -> str | None:
    """Returns what is wrong with a checkpoint, or None if every file matches the manifest."""
    name = MANIFEST
    try:
        files = dict(json.loads((folder / name).read_bytes())["files"])
        for name in {STATE, *files}:
            if checksum(folder / name) != files.get(name):
                return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} is damaged"
    except OSError as error:
        if error.errno != errno.EIO:  # a bad sector is damage; a lack of permission is not
            raise
        return f"{name} cannot be read: {error.strerror}"
    return None


@contextmanager
def new_checkpoint(path: Path, on_synced: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yields a temporary folder to fill, then adds a manifest to it and renames it to `path`."""
    with atomic.new_folder(path, on_synced, parents=False) as folder:
        yield folder
        write_manifest(folder)


def write_manifest(folder: Path) -> None:
    """Writes manifest.json, which holds the checksum of every file in the folder."""
    written = sorted(each for each in folder.rglob("*") if each.is_file())
    files = {str(each.relative_to(folder)): checksum(each) for each in written}
    (folder / MANIFEST).write_text(to_json({"format": CHECKPOINT_FORMAT, "files": files}, indent=2))


class CheckpointStore:
    """A run's `checkpoints/` folder, which holds one `step-N` folder for each checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verifying: dict[Path, Future[str | None]] = {}

    def follow_rename(self, run: RunDirectory) -> None:
        """Points the store at the run's new location, after its folder has been renamed."""
        self.folder = run.checkpoints

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        return sorted(step for folder in self.folder.glob("step-*") if (step := step_of(folder)) is not None)

    def snapshot(self, folder: Path) -> "CheckpointStore":
        """Hard-links the checkpoints into the empty `folder`, where a live run cannot rotate them away.

        Returns this store itself if they cannot be linked.
        """
        linked = CheckpointStore(folder)
        while missing := sorted(set(self.steps()) - set(linked.steps())):
            for step in missing:
                with suppress(OSError):
                    shutil.copytree(self.path(step), linked.path(step), copy_function=os.link)
                    if self.path(step).exists():
                        continue
                shutil.rmtree(linked.path(step), ignore_errors=True)
                if self.path(step).exists():
                    return self
        return linked

    def writing(
        self, step: int, on_synced: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[Path]:
        self.folder.mkdir(exist_ok=True)  # no parents, which would recreate a renamed run's old folder
        return new_checkpoint(self.path(step), on_synced)

    def rotate(
        self, policy: Retention, losses: Mapping[int, float], healthy_through: int, also: int | None = None
    ) -> None:
        steps = self.steps()
        keep = checkpoints_to_keep(steps, best_step(steps, losses), healthy_through, policy)
        for step in set(steps) - keep - {also}:
            atomic.remove_folder(self.path(step))

    def verify_ahead(self, folders: Sequence[Path]) -> None:
        """Begins to verify `folders` in the background, for `damage_in`. It forgets any earlier ones."""
        self._verifying = {each: in_background(partial(find_damage, each), "verifying") for each in folders}

    def damage_in(self, folder: Path) -> str | None:
        begun = self._verifying.pop(folder, None)
        return begun.result() if begun else find_damage(folder)

    def newest_good(self, warn: Callable[[str], None], among: Sequence[int] | None = None) -> int | None:
        """Returns the newest undamaged step, or None if there is no checkpoint. Raises if all are damaged."""
        damaged: list[str] = []
        for step in reversed(self.steps() if among is None else among):
            if not (damage := self.damage_in(self.path(step))):
                for each in damaged:
                    warn(f"passing over the damaged checkpoint {each}")
                return step
            damaged.append(f"{self.path(step)}: {damage}")
        if damaged:
            raise InputError(
                "every checkpoint is damaged",
                *damaged,
                "restore one from a copy, or start again in a new `run`",
            )
        return None

    def set_aside(self, steps: Sequence[int], why: str) -> None:
        """Renames checkpoints so that rotation and later saves ignore them, but a person can inspect them."""
        for step in steps:
            names = (self.folder / f"{why}-{number}-{self.path(step).name}" for number in count(1))
            self.path(step).rename(next(name for name in names if not name.exists()))

    def delete_set_aside(self, why: str) -> None:
        for folder in self.folder.glob(f"{why}-*-step-*"):
            atomic.remove_folder(folder)


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        chunk = memoryview(bytearray(min(_CHUNK_BYTES, path.stat().st_size + 1)))
        while size := stream.readinto(chunk):
            digest.update(chunk[:size])
    return "sha256:" + digest.hexdigest()
