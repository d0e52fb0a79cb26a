"""Where things lie in a run directory, and how one is found."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lmstream.disk import check_mount
from lmstream.errors import InputError

_MARK = "run.json"
_LOCK = "run.lock"


def is_run(folder: Path) -> bool:
    check_mount(folder / _MARK)
    return os.path.isfile(folder / _MARK) and any(
        os.path.isfile(folder / name) for name in (_LOCK, "status.json")
    )


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    request: Path  # the settings that `train` was last given
    lock: Path
    stop_request: Path
    save_request: Path
    journal: Path
    config: Path
    plan: Path
    evaluation_set: Path
    status: Path
    metrics: Path
    samples: Path
    sample_text: Path
    log: Path
    tensorboard: Path
    checkpoints: Path
    model: Path
    base: Path  # what a LoRA run's adapters go on top of

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        return cls(
            path,
            request=path / _MARK,
            lock=path / _LOCK,
            stop_request=path / "stop.request",
            save_request=path / "save.request",
            journal=path / "journal.jsonl",
            config=path / "config.yaml",
            plan=path / "plan.json",
            evaluation_set=path / "evaluation.tar",
            status=path / "status.json",
            metrics=path / "metrics.jsonl",
            samples=path / "samples.jsonl",
            sample_text=path / "sample.txt",
            log=path / "train.log",
            tensorboard=path / "tensorboard",
            checkpoints=path / "checkpoints",
            model=path / "model",
            base=path / "base",
        )

    @classmethod
    def find(cls, folder: str | os.PathLike[str] | None) -> Self:
        """The named run; else the current directory; else the most recently active under runs/."""
        if folder is not None:
            if is_run((run := cls.at(folder)).path):
                return run
            cause = "is not a run directory" if run.path.exists() else "does not exist"
            raise InputError(
                f"{folder} {cause}", "name the folder that `lmstream train` made, such as runs/my-run"
            )
        if is_run(Path.cwd()):
            return cls.at(".")
        check_mount("runs")
        runs = [cls.at(path) for path in Path("runs").glob("*") if is_run(path)]
        if not runs:
            raise InputError(
                f"there is no run in {Path.cwd()} or under its runs/",
                "name the run directory, or start one with `lmstream train`",
            )
        return max(runs, key=lambda run: (run.status if run.status.exists() else run.request).stat().st_mtime)

    def check_is_ours(self) -> None:
        if not self.request.exists() and (theirs := self.contents()):
            raise InputError(
                f"{self.path} is not a run, and holds {theirs[0].name}, which a run would overwrite",
                "set `run` to a new folder",
            )

    def contents(self) -> list[Path]:
        """What is there now of all that lmstream writes, apart from the lock."""
        return [path for path in vars(self).values() if path not in (self.path, self.lock) and path.exists()]


NULL_RUN = RunDirectory.at("/nonexistent/lmstream")  # for a process that must not touch the run's files
