"""The one place that knows the tasks by name."""

from collections.abc import Sequence

from lmstream.commands.corpora import Corpus
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.model.blueprint import Blueprint
from lmstream.tasks.causal import Causal
from lmstream.tasks.masked import Masked
from lmstream.tasks.task import Task
from lmstream.watch import Watch


def make_task(config: Config, blueprint: Blueprint) -> Task:
    data, block_size = config.data, blueprint.block_size(config.data.block_size)
    if config.task == "masked":
        return Masked(blueprint, block_size, data.short_texts, data.mask_rate)
    return Causal(blueprint, block_size, data.short_texts)


def settle_task(
    config: Config, blueprint: Blueprint, corpora: Sequence[Corpus], watch: Watch
) -> tuple[Config, Task]:
    """Gives their values to the task's settings that were left open."""
    task = make_task(config, blueprint)
    return dotted.changed(config, {"data.block_size": task.block_size}), task
