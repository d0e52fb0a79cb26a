"""A run's checkpoints as folders: list, seal, verify, rotate. Needs no torch."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmstream import atomic
from lmstream.errors import InputError
from lmstream.formats import CHECKPOINT_FORMAT, read_document, to_json

MANIFEST = "manifest.json"
STATE = "state.json"
_NAME = re.compile(r"step-(\d{8,})")


def best_step(steps: Sequence[int], losses: Mapping[int, float]) -> int | None:
    """Of these steps, the one with the lowest evaluation loss; the earlier of equals."""
    return min((step for step in sorted(steps) if step in losses), key=losses.__getitem__, default=None)


def checkpoints_to_keep(steps: Sequence[int], best: int | None, keep: int) -> set[int]:
    return {*sorted(steps)[-keep:], *([] if best is None else [best])}


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def read_state(folder: Path) -> dict[str, Any]:
    return read_document(folder / STATE, CHECKPOINT_FORMAT)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, or None if every file matches the manifest."""
    try:
        files = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is missing or damaged"
    for name, checksum in files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if _checksum(folder / name) != checksum:
            return f"{name} does not match its checksum"
    return None


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        return sorted(step for folder in self._folder.glob("step-*") if (step := step_of(folder)) is not None)

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        with atomic.new_folder(self.path(step)) as folder:
            yield folder
            written = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {str(path.relative_to(folder)): _checksum(path) for path in written}
            (folder / MANIFEST).write_text(to_json({"format": CHECKPOINT_FORMAT, "files": files}, indent=2))

    def rotate(self, keep: int, losses: Mapping[int, float]) -> None:
        steps = self.steps()
        for step in set(steps) - checkpoints_to_keep(steps, best_step(steps, losses), keep):
            atomic.remove_folder(self.path(step))

    def newest_good(self, warn: Callable[[str], None]) -> int | None:
        """None only if there is no checkpoint at all."""
        damaged: list[str] = []
        for step in reversed(self.steps()):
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

    def set_aside_after(self, step: int) -> None:
        """Rotation goes by step number, and must not count later checkpoints that were passed over."""
        for later in self.steps():
            if later > step:
                copies = len(list(self._folder.glob(f"damaged-*-{self.path(later).name}")))
                self.path(later).rename(self._folder / f"damaged-{copies + 1}-{self.path(later).name}")


def _checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return "sha256:" + hashlib.file_digest(stream, "sha256").hexdigest()
