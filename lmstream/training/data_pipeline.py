"""Joins a tokenizer, a task and corpora into shards, an evaluation set and batches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product

from lmstream.config.schema import Config, DataSettings, resolved_int
from lmstream.data.builder import ShardBuilder
from lmstream.data.cache import Warn, open_cache
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.counts import MISPLACED
from lmstream.data.loader import DataLoader
from lmstream.data.order import seed_for, windows_of
from lmstream.data.report import no_blocks_error, warnings_for
from lmstream.data.scan import FirstWindow, read_first_window
from lmstream.data.shard import Shard
from lmstream.data.source import HeldOut, SourceStream, trainable_blocks
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.evaluation.leakage import Leakage
from lmstream.formats import SeedTag
from lmstream.progress import ProgressCallback
from lmstream.tasks.task import Task

_UNSCORED = (
    "questions whose answer cannot be placed are left out of evaluation, which lifts the scores: this run"
    " has data.version=1, and a new run scores them"
)


def open_builder(
    corpus: Corpus,
    task: Task,
    data: DataSettings,
    on_progress: ProgressCallback,
    warn: Warn | None = None,
    unpadded: bool = False,
) -> ShardBuilder:
    reading, cache = task.read_options(data), open_cache(data, warn)
    return ShardBuilder(corpus.place, corpus.plan, corpus.root, reading, task, cache, on_progress, unpadded)


def draw_evaluation_set(
    corpora: Sequence[Corpus], task: Task, config: Config, on_progress: ProgressCallback
) -> EvaluationSet:
    openings = []
    for corpus in corpora:
        with open_builder(
            corpus, task, config.data, on_progress, warn=lambda *_: None, unpadded=True
        ) as builder:
            openings.append(read_first_window(builder, config.seed))
    return _draw_from(corpora, openings, config)


def _draw_from(corpora: Sequence[Corpus], openings: Sequence[FirstWindow], config: Config) -> EvaluationSet:
    """From `data.eval` if that is set, else held out of `data.train`: a part from each of their sources."""
    parts, warnings, hold_out = {}, [], not config.data.eval
    for corpus, opening in zip(corpora, openings, strict=True):
        parts[corpus.source.name] = EvaluationSet.draw(
            opening, resolved_int(config.eval.blocks), config.seed, hold_out
        )
        warnings += [] if hold_out else [*corpus.warnings(), *warnings_for(opening.counts).values()]
    return EvaluationSet.join(parts, [f"data.eval: {warning}" for warning in warnings])


@dataclass(frozen=True)
class DataPipeline:
    """The training corpora, with their builders running."""

    corpora: Corpora
    builders: Sequence[ShardBuilder]
    task: Task
    config: Config
    on_progress: ProgressCallback
    warn: Warn | None = None

    @classmethod
    @contextmanager
    def open(
        cls,
        corpora: Corpora,
        task: Task,
        config: Config,
        on_progress: ProgressCallback,
        warn: Warn | None = None,
    ) -> Iterator["DataPipeline"]:
        with ExitStack() as stack:
            builders = [
                stack.enter_context(open_builder(each, task, config.data, on_progress, warn, unpadded=True))
                for each in corpora.train
            ]
            yield cls(corpora, builders, task, config, on_progress, warn)

    @property
    def seed(self) -> int:
        return (
            seed_for(SeedTag.PLAN, self.config.seed, self.corpora.number)
            if self.corpora.number
            else self.config.seed
        )

    def prefetch_first_window(self) -> None:
        for builder in self.builders:
            builder.request(windows_of(builder.plan, self.seed, 0)[0])

    def read_first_windows(self) -> list[FirstWindow]:
        """Refuses a corpus that gives no block to learn from."""
        openings = [read_first_window(builder, self.seed) for builder in self.builders]
        for builder, opening in zip(self.builders, openings, strict=True):
            if all(len(self.task.eval_only_rows(shard.arrays)) == len(shard) for shard in opening.shards):
                read, size = builder.plan.size_of(opening.pieces), builder.plan.size
                raise no_blocks_error(builder.corpus, opening.counts, self.task.block_size, read, size)
        return openings

    def first_evaluation_set(self) -> EvaluationSet:
        corpora, openings = self.corpora, self.read_first_windows()
        if corpora.eval:
            drawn = draw_evaluation_set(corpora.eval, self.task, self.config, self.on_progress)
        else:
            drawn = _draw_from(corpora.train, openings, self.config)
        pairs = [
            *product(corpora.eval, corpora.train),
            *([] if corpora.eval else combinations(corpora.train, 2)),
        ]
        warnings = [*drawn.warnings, *self.task.warnings]
        if any(not one.real_paths.isdisjoint(other.real_paths) for one, other in pairs):
            sharing = "data.eval shares files with data.train" if corpora.eval else "two sources share files"
            warnings.append(f"{sharing}, so evaluation is on text that is trained on")
        if not self.warn:  # a run says this itself, as it reads on
            for opening, leakage in zip(openings, self._leakages(drawn), strict=True):
                trainable_blocks(opening.pieces, opening.shards, leakage)
                warnings += leakage.warnings().values()
        return replace(drawn, warnings=warnings)

    def loader(self, evaluation_set: EvaluationSet) -> DataLoader:
        sources, bad = {}, self.config.data.max_bad_fraction
        leakages = self._leakages(evaluation_set)
        for corpus, builder, leakage in zip(self.corpora.train, self.builders, leakages, strict=True):
            on_window = partial(self._warn_of_window, evaluation_set, leakage)
            sources[corpus.source.name] = SourceStream(builder, self.seed, leakage, bad, on_window)
        return DataLoader(
            sources, [corpus.source.weight for corpus in self.corpora.train], self.corpora.number
        )

    def _leakages(self, evaluation_set: EvaluationSet) -> list[Leakage]:
        find, version = self.task.copy_finder(evaluation_set.arrays), self.config.data.version
        return [
            Leakage(corpus.place, evaluation_set, find, self._held_out(evaluation_set, corpus), version)
            for corpus in self.corpora.train
        ]

    def _held_out(self, evaluation_set: EvaluationSet, corpus: Corpus) -> HeldOut:
        drawn = (
            evaluation_set.held_out_by_content()
            if self.corpora.number
            else evaluation_set.held_out_by_position(corpus.source.name)
        )
        return lambda piece, shard: [*drawn(piece, shard), *self.task.eval_only_rows(shard.arrays)]

    def _warn_of_window(self, evaluated: EvaluationSet, leakage: Leakage, shards: Sequence[Shard]) -> None:
        if not self.warn:
            return
        warnings = leakage.warnings()
        if self.config.data.version < 2:
            warnings |= {each: each for each in self.task.warnings if each not in evaluated.warnings}
            held = evaluated.held_out and any(MISPLACED in shard.counts.rejected for shard in shards)
            if held or any(': its answer "' in each for each in evaluated.warnings):
                warnings["unscored"] = _UNSCORED
        for topic, warning in warnings.items():
            self.warn(topic, warning)
