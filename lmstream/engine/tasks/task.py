"""A task is an encoder, an objective and a presenter. CONTRIBUTING.md says how to add one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from lmstream.base.config.dotted import Settings
from lmstream.base.config.schema import DataSettings
from lmstream.data.scan import TextScanner
from lmstream.data.texts.records import RecordParser
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.encoder import Encoder
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.presenter import Presenter

# Opens a scanner on each training corpus, given a parser and the name of the setting that is being resolved.
Scan = Callable[[RecordParser, str], list[TextScanner]]
AutoValues = tuple[Settings, list[str]]  # the values chosen for `auto` settings, and any warnings


@dataclass(frozen=True)
class Task:
    """The three parts of a task, built for one model and one block size."""

    encoder: Encoder
    objective: Objective
    presenter: Presenter

    @property
    def spec(self) -> ModelSpec:
        return self.objective.spec

    @property
    def block_size(self) -> int:
        return self.encoder.block_size

    def with_weights(self, spec: ModelSpec) -> Self:
        """Returns the task that loads its model from `spec`, which must have the same tokenizer."""
        return replace(self, objective=replace(self.objective, spec=spec))


@dataclass(frozen=True)
class TaskKind:
    """A value of the `task` setting: what `TASKS` in base/config/registry.py names."""

    build: Callable[[ModelSpec, int, DataSettings], Task]  # the number is the block size
    objective: type[Objective]
    # Chooses values for the task's `auto` settings by reading the corpus. The number is the seed.
    resolve_auto: Callable[[ModelSpec, DataSettings, int, Scan], AutoValues] = lambda *_: ({}, [])
    default_block_size: int | None = None  # set if it is smaller than a language model's
