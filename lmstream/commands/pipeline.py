"""Joins a tokenizer, a task and a corpus into a source of shards."""

from dataclasses import replace

from lmstream.commands.corpora import Corpora, Corpus
from lmstream.config.schema import Config, DataSettings, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.model.blueprint import Blueprint
from lmstream.stream.advice import warnings_for
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.cache import ShardCache, Warn
from lmstream.stream.survey import read_opening
from lmstream.tasks.causal import Causal
from lmstream.tasks.task import Task
from lmstream.watch import Watch

_TASKS = {"causal": Causal}


def make_task(config: Config, blueprint: Blueprint) -> Task:
    return _TASKS[config.task](
        blueprint, blueprint.block_size(config.data.block_size), config.data.short_texts
    )


def open_builder(
    corpus: Corpus, task: Task, data: DataSettings, watch: Watch, warn: Warn | None = None
) -> ShardBuilder:
    return ShardBuilder(corpus.plan, corpus.root, data.text_field, task, ShardCache(data.cache, warn), watch)


def draw_evaluation_set(corpus: Corpus, task: Task, config: Config, watch: Watch) -> EvaluationSet:
    """From `data.eval` if that is set, else held out of `data.train`."""
    with open_builder(corpus, task, config.data, watch, warn=lambda *_: None) as builder:
        opening = read_opening(builder, config.seed, corpus.name)
    drawn = EvaluationSet.draw(
        opening, settled(config.eval.blocks), config.seed, hold_out=not config.data.eval
    )
    warnings = [*corpus.warnings(), *warnings_for(opening.counts).values()] if config.data.eval else []
    return replace(drawn, warnings=[f"data.eval: {warning}" for warning in warnings])


def first_evaluation_set(
    corpora: Corpora, builder: ShardBuilder, task: Task, config: Config, watch: Watch
) -> EvaluationSet:
    """For a new run, whose corpus is refused here if it gives no block."""
    read_opening(builder, config.seed, corpora.train.name)
    drawn = draw_evaluation_set(corpora.eval or corpora.train, task, config, watch)
    if corpora.eval and corpora.eval.shares_files_with(corpora.train):
        leak = "data.eval shares files with data.train, so evaluation is on text that is trained on"
        return replace(drawn, warnings=[*drawn.warnings, leak])
    return drawn
