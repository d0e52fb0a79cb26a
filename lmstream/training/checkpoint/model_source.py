"""Resolves a MODEL argument, which names a run, a checkpoint, a model folder or a Hub model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lmstream.base.config import values
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.run.checkpoint_store import MANIFEST, STATE, CheckpointStore, find_damage, read_state
from lmstream.run.journal import Journal
from lmstream.run.status import read_stored_status
from lmstream.training.checkpoint.consistency import check_journal_not_lost


@dataclass(frozen=True)
class ModelSource:
    """Where to load a model from, and which run and step it comes from, if any."""

    name: str  # the path or Hub name for `from_pretrained`
    step: int = 0
    run: RunDirectory | None = None

    @classmethod
    def find(cls, model: str, warn: Callable[[str], None]) -> Self:
        if not model:
            raise InputError("MODEL is empty", "name a run, a checkpoint, a model folder or a hub model")
        name = values.model_name(model)
        path = Path(name)
        if not path.is_absolute():
            if path.parent.name == "runs" and path.parent.is_dir():
                raise InputError(f"{name} does not exist", f"name one of the runs in {path.parent}/")
            return cls(name)
        if is_run(path):
            run = RunDirectory.at(path)
            return cls.of_run(run, CheckpointStore(run.checkpoints), warn)
        if (path / MANIFEST).exists() and (path / STATE).exists():
            if damage := find_damage(path):
                raise InputError(f"the checkpoint {path} is damaged: {damage}", "use another one")
            owner = path.parent.parent
            return cls(name, read_state(path)["step"], RunDirectory.at(owner) if is_run(owner) else None)
        run = RunDirectory.at(path.parent)
        if is_run(path.parent) and run.model == path and os.path.isdir(path):
            return cls(name, read_stored_status(run).model_step, run)
        return cls(name)

    @classmethod
    def of_run(
        cls, run: RunDirectory, store: CheckpointStore, warn: Callable[[str], None], last: bool = False
    ) -> Self:
        """The checkpoint that a finished run chose for `model/`. Otherwise, or with `last`, the newest."""
        status = read_stored_status(run)
        chosen = status.model_step if status.state == "finished" and not last else None
        steps = store.steps()
        if (step := store.newest_good(warn, sorted(steps, key=lambda step: step == chosen))) is not None:
            if step == chosen != steps[-1]:
                warn(f"taking step {step:,}, as model/ does; the run's last is {store.path(steps[-1])}")
            return cls(str(store.path(step)), step, run)
        if run.model.exists():
            return cls(str(run.model), status.model_step, run)
        raise InputError(
            f"{run.path} has no checkpoint yet", "wait for one, or stop the run, which saves one"
        )


def started_journal(run: RunDirectory) -> Journal:
    """Returns the run's journal. Raises InputError if the run has not started, or has lost its journal."""
    journal = Journal(run)
    journal.check_settings()
    if not journal.started:
        check_journal_not_lost(run, read_stored_status(run))
        raise InputError(f"{run.path} has not got through its start yet", "wait for it, or resume it")
    return journal
