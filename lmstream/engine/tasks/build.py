"""Builds the task that the settings name. `base/config/registry.py` lists the tasks."""

from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

from lmstream.base.config import dotted
from lmstream.base.config.checks import refuse_settings_of_other_tasks
from lmstream.base.config.dotted import Settings
from lmstream.base.config.registry import TASKS
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import DOCUMENTS
from lmstream.base.errors import InputError
from lmstream.base.progress import ProgressCallback
from lmstream.data.corpora import Corpus
from lmstream.data.scan import TextScanner
from lmstream.data.texts.records import ReadOptions, RecordParser
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.chat.task import as_chat_model
from lmstream.engine.tasks.heads import HeadObjective
from lmstream.engine.tasks.task import Task, TaskKind


def task_kind(name: str) -> TaskKind:
    found: TaskKind = resolve_name(TASKS[name])
    return found


def build_task(config: Config, spec: ModelSpec) -> Task:
    return with_result(_task_of_corpus(config, spec), config)


def with_result(task: Task, config: Config) -> Task:
    """A run on documents that replays conversations trains a chat model."""
    return as_chat_model(task) if config.replays_conversations else task


def _task_of_corpus(config: Config, spec: ModelSpec) -> Task:
    """Every start builds its engine from this, as the first cannot know yet whether the model chats."""
    refuse_settings_of_other_tasks(config)
    return task_kind(config.task).build(spec, block_size_for(config, spec), config.data)


def block_size_for(config: Config, spec: ModelSpec) -> int:
    """Stretched positions are learned only from blocks that reach them, so `model.context` is the default."""
    if wanted := config.data.block_size or config.model.context:
        return spec.block_size(wanted)
    usual = spec.block_size(None)
    return min(usual, task_kind(config.task).default_block_size or usual)


def resolve_task(
    config: Config, spec: ModelSpec, corpora: Sequence[Corpus], on_progress: ProgressCallback
) -> tuple[Task, Settings]:
    """Builds the task, reading `corpora` if it has `auto` settings. Also returns the values that it chose."""
    data = config.data

    def scan(parser: RecordParser, setting: str) -> list[TextScanner]:
        options = ReadOptions(encoding=data.encoding, parser=parser)
        return [
            TextScanner(c.place, c.plan, c.root, c.reading(options, data), setting, on_progress)
            for c in corpora
            if c.source.kind != DOCUMENTS
        ]

    resolved, warnings = task_kind(config.task).resolve_auto(spec, data, config.seed, scan)
    task = _task_of_corpus(dotted.with_changes(config, resolved), spec)
    task = replace(task, encoder=replace(task.encoder, warnings=warnings)) if warnings else task
    return task, resolved | {"data.block_size": task.block_size}


def settings_of_model(spec: ModelSpec, task: str | None = None) -> Settings:
    """The task and settings that a model outside any run was trained with, judged by its head."""
    heads = {name: head for name in TASKS if issubclass(head := task_kind(name).objective, HeadObjective)}
    own = next((name for name, head in heads.items() if head.has_head(spec)), None)
    if task in heads and task != own:
        raise InputError(
            f"{spec.name} has no head for task={task}", "train one first, or name a model that has one"
        )
    return {"task": own, **heads[own].settings_from_head(spec)} if own and task in (own, None) else {}
