"""A run's checkpoints as folders: list, seal, verify, rotate. Needs no torch."""

import errno
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from lmstream import atomic
from lmstream.errors import InputError
from lmstream.formats import CHECKPOINT_FORMAT, read_document, to_json
from lmstream.run.directory import RunDirectory

MANIFEST = "manifest.json"
STATE = "state.json"
# The names under which state.json, and the tensor files beside it, store the trainer's parts.
TRAIN_STATE, LOADER_STATE, UNFREEZER_STATE, OPTIMIZER_STATE = "learner", "stream", "unfreezer", "optimizer"
_NAME = re.compile(r"step-(\d{8,})")


def best_step(steps: Sequence[int], losses: Mapping[int, float]) -> int | None:
    """Of these steps, the one with the lowest evaluation loss; the earlier of equals."""
    return min((step for step in sorted(steps) if step in losses), key=losses.__getitem__, default=None)


@dataclass(frozen=True)
class Retention:
    keep: int
    milestones: int | Sequence[int] | None = None  # every so many steps, or these steps

    def is_milestone(self, step: int) -> bool:
        if isinstance(self.milestones, int):
            return step % self.milestones == 0
        return step in (self.milestones or ())

    def milestones_within(self, steps: int) -> int:
        if isinstance(self.milestones, int):
            return steps // self.milestones
        return sum(step <= steps for step in self.milestones or ())


def checkpoints_to_keep(
    steps: Sequence[int], best: int | None, healthy_through: int, policy: Retention
) -> set[int]:
    """The newest, the milestones, the best, and the newest that is known to be healthy."""
    healthy = max((step for step in steps if step <= healthy_through), default=None)
    special = [step for step in steps if step in (best, healthy) or policy.is_milestone(step)]
    return {*sorted(steps)[-policy.keep :], *special}


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def read_state(folder: Path) -> dict[str, Any]:
    return read_document(folder / STATE, CHECKPOINT_FORMAT)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None if every file matches the manifest."""
    name = MANIFEST
    try:
        files = dict(json.loads((folder / name).read_bytes())["files"])
        for name in {STATE, *files}:
            if _checksum(folder / name) != files.get(name):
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
def sealed(path: Path, on_synced: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Yields a folder to fill, which gains a manifest and then takes the place of `path`."""
    with atomic.new_folder(path, on_synced, parents=False) as folder:
        yield folder
        seal(folder)


def seal(folder: Path) -> None:
    written = sorted(each for each in folder.rglob("*") if each.is_file())
    files = {str(each.relative_to(folder)): _checksum(each) for each in written}
    (folder / MANIFEST).write_text(to_json({"format": CHECKPOINT_FORMAT, "files": files}, indent=2))


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def move_into(self, run: RunDirectory) -> None:
        """After the run's folder has been renamed."""
        self.folder = run.checkpoints

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        return sorted(step for folder in self.folder.glob("step-*") if (step := step_of(folder)) is not None)

    def writing(
        self, step: int, on_synced: Callable[[], None] = lambda: None
    ) -> AbstractContextManager[Path]:
        self.folder.mkdir(exist_ok=True)  # never its parent: a run that was renamed must not come back
        return sealed(self.path(step), on_synced)

    def rotate(self, policy: Retention, losses: Mapping[int, float], healthy_through: int) -> None:
        steps = self.steps()
        for step in set(steps) - checkpoints_to_keep(
            steps, best_step(steps, losses), healthy_through, policy
        ):
            atomic.remove_folder(self.path(step))

    def newest_good(self, warn: Callable[[str], None], among: Sequence[int] | None = None) -> int | None:
        """None only if there is no checkpoint at all."""
        damaged: list[str] = []
        for step in reversed(self.steps() if among is None else among):
            if not (damage := find_damage(self.path(step))):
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
        """Out of the way of rotation and of later saves, but there for a person to look at."""
        for step in steps:
            places = (self.folder / f"{why}-{number}-{self.path(step).name}" for number in count(1))
            self.path(step).rename(next(place for place in places if not place.exists()))

    def forget_set_aside(self, why: str) -> None:
        for folder in self.folder.glob(f"{why}-*-step-*"):
            atomic.remove_folder(folder)


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return "sha256:" + hashlib.file_digest(stream, "sha256").hexdigest()
