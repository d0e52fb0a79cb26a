"""Joins a tokenizer, a task and corpora into shards, an evaluation set and batches."""

import resource
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import combinations, product

from lmstream.commands.cache import open_cache
from lmstream.commands.corpora import Corpora, Corpus
from lmstream.config.schema import Config, DataSettings, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.stream.advice import warnings_for
from lmstream.stream.batches import BatchStream
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.cache import Warn
from lmstream.stream.order import seed_for, windows_of
from lmstream.stream.source import SourceStream
from lmstream.stream.survey import Opening, read_opening
from lmstream.tasks.task import Task
from lmstream.watch import Watch

_FILES_A_SOURCE = 128  # each mapped shard holds one, and a few windows may be mapped at once


def open_builder(
    corpus: Corpus, task: Task, data: DataSettings, watch: Watch, warn: Warn | None = None
) -> ShardBuilder:
    reading = task.reading(data)
    return ShardBuilder(corpus.place, corpus.plan, corpus.root, reading, task, open_cache(data, warn), watch)


def draw_evaluation_set(corpora: Sequence[Corpus], task: Task, config: Config, watch: Watch) -> EvaluationSet:
    openings = []
    for corpus in corpora:
        with open_builder(corpus, task, config.data, watch, warn=lambda *_: None) as builder:
            openings.append(read_opening(builder, config.seed))
    return _draw_from(corpora, openings, config)


def _draw_from(corpora: Sequence[Corpus], openings: Sequence[Opening], config: Config) -> EvaluationSet:
    """From `data.eval` if that is set, else held out of `data.train`: a part from each of their sources."""
    parts, warnings, hold_out = {}, [], not config.data.eval
    for corpus, opening in zip(corpora, openings, strict=True):
        parts[corpus.source.name] = EvaluationSet.draw(
            opening, settled(config.eval.blocks), config.seed, hold_out
        )
        warnings += [] if hold_out else [*corpus.warnings(), *warnings_for(opening.counts).values()]
    return EvaluationSet.join(parts, [f"data.eval: {warning}" for warning in warnings])


@dataclass(frozen=True)
class Pipeline:
    """The training corpora, with their builders running."""

    corpora: Corpora
    builders: Sequence[ShardBuilder]
    task: Task
    config: Config
    watch: Watch

    @classmethod
    @contextmanager
    def open(
        cls, corpora: Corpora, task: Task, config: Config, watch: Watch, warn: Warn | None = None
    ) -> Iterator["Pipeline"]:
        _allow_open_files(_FILES_A_SOURCE * len(corpora.train))
        with ExitStack() as stack:
            builders = [
                stack.enter_context(open_builder(each, task, config.data, watch, warn))
                for each in corpora.train
            ]
            yield cls(corpora, builders, task, config, watch)

    @property
    def seed(self) -> int:
        return (
            seed_for("plan", self.config.seed, self.corpora.number)
            if self.corpora.number
            else self.config.seed
        )

    def start_on_the_opening(self) -> None:
        for builder in self.builders:
            builder.request(windows_of(builder.plan, self.seed, 0)[0])

    def read_openings(self) -> list[Opening]:
        """Refuses a corpus that gives no block."""
        return [read_opening(builder, self.seed) for builder in self.builders]

    def first_evaluation_set(self) -> EvaluationSet:
        corpora, openings = self.corpora, self.read_openings()
        if corpora.eval:
            drawn = draw_evaluation_set(corpora.eval, self.task, self.config, self.watch)
        else:
            drawn = _draw_from(corpora.train, openings, self.config)
        pairs = [
            *product(corpora.eval, corpora.train),
            *([] if corpora.eval else combinations(corpora.train, 2)),
        ]
        if any(not one.resolved.isdisjoint(other.resolved) for one, other in pairs):
            sharing = "data.eval shares files with data.train" if corpora.eval else "two sources share files"
            return replace(
                drawn, warnings=[*drawn.warnings, f"{sharing}, so evaluation is on text that is trained on"]
            )
        return drawn

    def batches(self, evaluation_set: EvaluationSet) -> BatchStream:
        sources, bad = {}, self.config.data.max_bad_fraction
        for corpus, builder in zip(self.corpora.train, self.builders, strict=True):
            name = corpus.source.name
            held_out = evaluation_set.by_content() if self.corpora.number else evaluation_set.by_place(name)
            sources[name] = SourceStream(builder, self.seed, held_out, bad)
        return BatchStream(
            sources, [corpus.source.weight for corpus in self.corpora.train], self.corpora.number
        )


def _allow_open_files(extra: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = extra + _FILES_A_SOURCE
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
