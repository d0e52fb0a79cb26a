"""Connects a task to its corpora, to make shards, the evaluation set and the data loader."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Self

from lmstream.config.schema import Config, DataSettings, resolved_int
from lmstream.corpus.watcher import Changes
from lmstream.data.builder import ShardBuilder
from lmstream.data.cache import Warn, open_cache
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.loader import DataLoader
from lmstream.data.order import seed_for, windows_of
from lmstream.data.report import no_blocks_error, warnings_for
from lmstream.data.scan import FirstWindow, read_first_window
from lmstream.data.shard import Shard
from lmstream.data.source import Boundary, HeldOut, SourcePosition, SourceStream, trainable_blocks
from lmstream.evaluation.eval_set import EvaluationSet, Leakage
from lmstream.formats import SeedTag
from lmstream.progress import ProgressCallback
from lmstream.run.journal import Journal
from lmstream.tasks.task import Task


def open_builder(
    corpus: Corpus,
    task: Task,
    data: DataSettings,
    on_progress: ProgressCallback,
    warn: Warn | None = None,
    unpadded: bool = False,
) -> ShardBuilder:
    options, cache = corpus.reading(task.read_options(data), data), open_cache(data, warn)
    return ShardBuilder(corpus.place, corpus.plan, corpus.root, options, task, cache, on_progress, unpadded)


def draw_evaluation_set(
    corpora: Sequence[Corpus], task: Task, config: Config, on_progress: ProgressCallback
) -> EvaluationSet:
    windows = []
    for corpus in corpora:
        with open_builder(corpus, task, config.data, on_progress, lambda *_: None, unpadded=True) as builder:
            windows.append(read_first_window(builder, config.seed))
    return _draw_from(corpora, windows, config)


def _draw_from(corpora: Sequence[Corpus], windows: Sequence[FirstWindow], config: Config) -> EvaluationSet:
    """Draws blocks from each source of `data.eval`, or if that is not set, holds them out of `data.train`."""
    parts, warnings, size, hold_out = {}, [], resolved_int(config.eval.blocks), not config.data.eval
    for corpus, window in zip(corpora, windows, strict=True):
        parts[corpus.source.name] = EvaluationSet.draw(window, size, config.seed, hold_out)
        warnings += [] if hold_out else [*corpus.warnings(), *warnings_for(window.counts).values()]
    return EvaluationSet.join(parts, [f"data.eval: {warning}" for warning in warnings])


@dataclass
class DataPipeline:
    """Builds a run's evaluation set and data loader. Within `with`, its threads tokenize the corpus."""

    corpora: Corpora
    task: Task
    config: Config
    on_progress: ProgressCallback
    warn: Warn | None = None

    def __enter__(self) -> Self:
        plan, seed = self.corpora.number, self.config.seed
        self.seed = seed_for(SeedTag.PLAN, seed, plan) if plan else seed
        options = (self.task, self.config.data, self.on_progress, self.warn)
        with ExitStack() as stack:
            opened = (open_builder(corpus, *options, unpadded=True) for corpus in self.corpora.train)
            self.builders = list(map(stack.enter_context, opened))
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def prefetch_first_window(self) -> None:
        for builder in self.builders:
            builder.request(windows_of(builder.plan, self.seed, 0)[0])

    def read_first_windows(self) -> list[FirstWindow]:
        """Reads the first window of each source. Raises InputError if one has no block to learn from."""
        windows = [read_first_window(builder, self.seed) for builder in self.builders]
        for builder, window in zip(self.builders, windows, strict=True):
            if all(len(self.task.eval_only_rows(shard.arrays)) == len(shard) for shard in window.shards):
                read, size = builder.plan.size_of(window.pieces), builder.plan.size
                raise no_blocks_error(builder.corpus, window.counts, self.task.block_size, read, size)
        return windows

    def first_evaluation_set(self) -> EvaluationSet:
        corpora, windows = self.corpora, self.read_first_windows()
        if corpora.eval:
            drawn = draw_evaluation_set(corpora.eval, self.task, self.config, self.on_progress)
        else:
            drawn = _draw_from(corpora.train, windows, self.config)
        pairs = product(corpora.eval, corpora.train) if corpora.eval else combinations(corpora.train, 2)
        warnings = [*drawn.warnings, *self.task.warnings]
        if any(not one.real_paths.isdisjoint(other.real_paths) for one, other in pairs):
            sharing = "data.eval shares files with data.train" if corpora.eval else "two sources share files"
            warnings.append(f"{sharing}, so evaluation is on text that is trained on")
        if not self.warn:  # `check` has no `warn`; a run reports leaks as it reads each window
            for window, leakage in zip(windows, self._leakages(drawn), strict=True):
                trainable_blocks(window.pieces, window.shards, leakage)
                warnings += leakage.warnings().values()
        return replace(drawn, warnings=warnings)

    def loader(self, eval_set: EvaluationSet, journal: Journal | None = None) -> DataLoader:
        """`journal` has the files that the run has gained and lost, and where new rules moved its place."""
        sources, bad = {}, self.config.data.max_bad_fraction
        leakages = self._leakages(eval_set)
        for corpus, builder, leakage in zip(self.corpora.train, self.builders, leakages, strict=True):
            on_window = partial(self._warn_of_window, leakage)
            sources[corpus.source.name] = SourceStream(
                builder, self.seed, leakage, bad, on_window, self.config.data.follow
            )
        for index, source in enumerate(sources.values()):
            for entry in journal.file_changes(self.corpora.number, index) if journal else ():
                source.apply(Changes.parse(entry), Boundary(*entry["at"]))
        for entry in journal.readings if journal else ():
            for plan, index, position, offset in entry["offsets"]:
                if plan == self.corpora.number:
                    list(sources.values())[index].redirect(SourcePosition(*position), offset)
        weights = [corpus.source.weight for corpus in self.corpora.train]
        return DataLoader(sources, weights, self.corpora.number)

    def _leakages(self, eval_set: EvaluationSet) -> list[Leakage]:
        find = self.task.copy_finder(eval_set.arrays)
        return [
            Leakage(corpus.place, eval_set, find, self._held_out(eval_set, corpus))
            for corpus in self.corpora.train
        ]

    def _held_out(self, eval_set: EvaluationSet, corpus: Corpus) -> HeldOut:
        name, replanned = corpus.source.name, self.corpora.number  # a new plan moves the blocks' edges
        drawn = eval_set.held_out_by_content() if replanned else eval_set.held_out_by_position(name)
        return lambda piece, shard: [*drawn(piece, shard), *self.task.eval_only_rows(shard.arrays)]

    def _warn_of_window(self, leakage: Leakage, shards: Sequence[Shard]) -> None:
        if self.warn:
            for topic, warning in leakage.warnings().items():
                self.warn(topic, warning)
