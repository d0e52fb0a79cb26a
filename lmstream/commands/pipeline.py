"""Joins a tokenizer, a task and a corpus into a source of shards."""

from lmstream.commands.corpora import Corpus
from lmstream.config.schema import Config, DataSettings, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.model.blueprint import Blueprint
from lmstream.stream.advice import warnings_for
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.cache import ShardCache
from lmstream.stream.survey import read_opening
from lmstream.tasks.causal import Causal
from lmstream.tasks.task import Task
from lmstream.watch import Watch

_TASKS = {"causal": Causal}


def make_task(config: Config, blueprint: Blueprint) -> Task:
    return _TASKS[config.task](
        blueprint, blueprint.block_size(config.data.block_size), config.data.short_texts
    )


def open_builder(corpus: Corpus, task: Task, data: DataSettings, watch: Watch) -> ShardBuilder:
    return ShardBuilder(corpus.plan, corpus.root, data.text_field, task, ShardCache(data.cache), watch)


def draw_evaluation_set(
    corpus: Corpus, task: Task, config: Config, watch: Watch
) -> tuple[EvaluationSet, list[str]]:
    """From `data.eval` if that is set, else held out of `data.train`; with warnings about its text."""
    with open_builder(corpus, task, config.data, watch) as builder:
        opening = read_opening(builder, config.seed, corpus.name)
    drawn = EvaluationSet.draw(
        opening, settled(config.eval.blocks), config.seed, hold_out=not config.data.eval
    )
    warnings = [*corpus.warnings(), *warnings_for(opening.counts).values()] if config.data.eval else []
    return drawn, [f"data.eval: {warning}" for warning in warnings]
