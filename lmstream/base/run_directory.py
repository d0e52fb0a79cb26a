"""The layout of a run directory, and how a command finds one."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from lmstream.base.disk import check_mount
from lmstream.base.errors import InputError
from lmstream.base.formats import FROM_PYTHON
from lmstream.base.secrets import SECRETS_FILE

_REQUEST, _LOCK, _STATUS = "run.json", "run.lock", "status.json"
_FROM_PYTHON_FILE = re.compile(r"model|tokenizer|(train|eval)\.(jsonl|parquet)|\..*\.partial")
_DEEPEST_RUN = 6  # levels under the folder of `status --all`


def is_run(folder: Path) -> bool:
    check_mount(folder / _REQUEST)
    has_request = os.path.isfile(folder / _REQUEST)
    return has_request and any(os.path.isfile(folder / name) for name in (_LOCK, _STATUS))


def find_runs(folder: Path, depth: int = _DEEPEST_RUN) -> Iterator[Path]:
    """Yields the runs in and under a folder. It enters no run, no hidden folder and no link."""
    if is_run(folder):
        yield folder
    elif depth and not folder.is_symlink():
        with suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
            for name in sorted(each.name for each in entries if each.name[0] != "." and each.is_dir()):
                yield from find_runs(folder / name, depth - 1)


@dataclass(frozen=True)
class RunDirectory:
    """The path of each file of a run. docs/reference/run-directory.md describes the files."""

    path: Path
    request: Path = field(metadata={"name": _REQUEST})  # the settings that `train` was last given
    lock: Path = field(metadata={"name": _LOCK})
    stop_request: Path = field(metadata={"name": "stop.request"})
    save_request: Path = field(metadata={"name": "save.request"})
    control: Path = field(metadata={"name": "requests"})  # from `set` and `finish`, until they are journalled
    journal: Path = field(metadata={"name": "journal.jsonl"})
    config: Path = field(metadata={"name": "config.yaml"})
    secrets: Path = field(metadata={"name": SECRETS_FILE})
    plan: Path = field(metadata={"name": "plan.json"})
    start_cache: Path = field(metadata={"name": "start-cache"})
    drop_lists: Path = field(metadata={"name": "drop-lists"})  # a copy of each list that data.drop has named
    token_sample: Path = field(metadata={"name": "token_sample.json"})
    evaluation_set: Path = field(metadata={"name": "evaluation.tar"})
    retain_set: Path = field(metadata={"name": "retain.json"})
    quiz: Path = field(metadata={"name": "quiz.json"})  # the questions of eval.quiz
    replay_pool: Path = field(metadata={"name": "replay.tar"})
    status: Path = field(metadata={"name": _STATUS})
    metrics: Path = field(metadata={"name": "metrics.jsonl"})
    samples: Path = field(metadata={"name": "samples.jsonl"})
    sample_text: Path = field(metadata={"name": "sample.txt"})
    log: Path = field(metadata={"name": "train.log"})
    tensorboard: Path = field(metadata={"name": "tensorboard"})
    benchmarks: Path = field(metadata={"name": "benchmarks.jsonl"})  # the scores of `eval --tasks`
    trackers: Path = field(metadata={"name": "trackers"})
    from_python: Path = field(metadata={"name": FROM_PYTHON})
    python_model: Path = field(metadata={"name": "python_model.sha256"})  # mirrored, unlike from_python
    checkpoints: Path = field(metadata={"name": "checkpoints"})
    model: Path = field(metadata={"name": "model"})
    base: Path = field(metadata={"name": "base"})  # the model that a LoRA run's adapters apply to

    @classmethod
    def at(cls, folder: str | os.PathLike[str]) -> Self:
        path = Path(os.path.abspath(os.path.expanduser(folder)))
        files = {each.name: path / each.metadata["name"] for each in fields(cls) if each.metadata}
        return cls(path, **files)

    @classmethod
    def find(cls, folder: str | os.PathLike[str] | None) -> Self:
        """Returns the named run, or else the current directory, or else the last active run under runs/."""
        if folder is not None:
            if is_run((run := cls.at(folder)).path):
                return run
            cause = "is not a run directory" if run.path.exists() else "does not exist"
            raise InputError(
                f"{folder} {cause}", "name the folder that `lmstream train` made, such as runs/my-run"
            )
        if not (runs := cls.nearby()):
            raise InputError(
                f"there is no run in {Path.cwd()} or under its runs/",
                "name the run directory, or start one with `lmstream train`",
            )
        return max(runs, key=lambda run: (run.status if run.status.exists() else run.request).stat().st_mtime)

    @classmethod
    def nearby(cls) -> list[Self]:
        """Returns the runs that a command without a name may mean."""
        if is_run(Path.cwd()):
            return [cls.at(".")]
        check_mount("runs")
        return [cls.at(path) for path in sorted(Path("runs").glob("*")) if is_run(path)]

    def check_no_foreign_files(self) -> None:
        """Raises InputError if the folder is not a run but holds files that a run would overwrite."""
        # A kill may have come between storing what Python passed, and writing the request.
        is_ours = all(_FROM_PYTHON_FILE.fullmatch(path.name) for path in self.from_python.glob("*"))
        stored = (self.from_python, self.python_model) if is_ours else ()
        existing = [path for path in self.contents() if path not in stored]
        if existing and not self.request.exists():
            raise InputError(
                f"{self.path} is not a run, and holds {existing[0].name}, which a run would overwrite",
                "set `run` to a new folder",
            )

    def contents(self) -> list[Path]:
        """Returns those of the run's files and folders that exist now, apart from the lock."""
        return [path for path in vars(self).values() if path not in (self.path, self.lock) and path.exists()]


NULL_RUN = RunDirectory.at("/nonexistent/lmstream")  # for a process that must not touch the run's files


def resume_command(run: str | Path) -> str:
    return f"lmstream resume {shlex.quote(str(run))}"
