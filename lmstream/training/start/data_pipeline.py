"""Connects an encoder to the corpora, to make shards, the evaluation set and the data loader."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, combinations
from typing import Self

from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config, DataSettings
from lmstream.base.formats import SeedTag
from lmstream.base.progress import ProgressCallback
from lmstream.data.builder import ShardBuilder
from lmstream.data.cache import Warn, open_cache
from lmstream.data.copies import CopyFinder, SameGroup
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.files.storage import is_remote, locate
from lmstream.data.kinds import check_one_kind, with_kinds
from lmstream.data.loader import DataLoader
from lmstream.data.order import seed_for, windows_of
from lmstream.data.report import no_blocks_error, warnings_for
from lmstream.data.scan import FirstWindow, read_first_window
from lmstream.data.shard import Arrays, Shard, concatenate, laid_out_like
from lmstream.data.source import HeldOut, SourcePosition, SourceStream, trainable_blocks
from lmstream.engine.device.device import Device
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.sizing import device_settings
from lmstream.engine.tasks.build import resolve_task
from lmstream.engine.tasks.encoder import Encoder
from lmstream.engine.tasks.mixed_encoder import encoder_of
from lmstream.engine.tasks.task import Task
from lmstream.run.journal import Journal
from lmstream.training.evaluation.coverage import Coverage
from lmstream.training.evaluation.eval_set import EvaluationSet, Leakage
from lmstream.training.loop.selector import reselect

_SMALL_TOKENS, _SMALL_BLOCKS = 1 << 21, 1 << 14  # up to this size, a run stores all of a source of data.eval
# The share of a source that must remain, once the text of data.eval or the copies of held-out text are out.
_LEFT_BY_DATA_EVAL, _LEFT_BY_COPIES = 0.1, 0.5


def open_builder(
    corpus: Corpus,
    encoder: Encoder,
    data: DataSettings,
    on_progress: ProgressCallback,
    warn: Warn | None = None,
    unpadded: bool = False,
) -> ShardBuilder:
    encoder = encoder_of(corpus.source, encoder)
    options, cache = corpus.reading(encoder.read_options(data), data), open_cache(data, warn)
    return ShardBuilder(
        corpus.place, corpus.plan, corpus.root, options, encoder, cache, on_progress, unpadded
    )


def draw_evaluation_set(
    corpora: Sequence[Corpus],
    encoder: Encoder,
    config: SizedConfig,
    on_progress: ProgressCallback,
    is_auto: bool = False,
) -> EvaluationSet:
    """`is_auto` says that the user has left eval.blocks to lmstream."""
    windows = _first_windows(corpora, encoder, config, on_progress)
    drawn = _draw_from(corpora, windows, encoder, config, hold_out=not config.data.eval)
    return _with_whole(drawn, corpora, windows, encoder, is_auto) if config.data.eval else drawn


def _first_windows(
    corpora: Sequence[Corpus], encoder: Encoder, config: SizedConfig, on_progress: ProgressCallback
) -> list[FirstWindow]:
    windows = []
    for corpus in corpora:
        with open_builder(
            corpus, encoder, config.data, on_progress, lambda *_: None, unpadded=True
        ) as builder:
            windows.append(_first_window(corpus, builder, config, config.seed))
    return windows


def _first_window(corpus: Corpus, builder: ShardBuilder, config: Config, seed: int) -> FirstWindow:
    check = partial(check_one_kind, corpus, config, on_progress=builder.on_progress)
    return read_first_window(builder, seed, check)


def _draw_from(
    corpora: Sequence[Corpus],
    windows: Sequence[FirstWindow],
    encoder: Encoder,
    config: SizedConfig,
    hold_out: bool,
) -> EvaluationSet:
    """Draws blocks from each source of `data.eval`, or holds them out of `data.train`."""
    parts, coverage, warnings = {}, {}, []
    for corpus, window in zip(corpora, windows, strict=True):
        part = EvaluationSet.draw(window, config.eval.blocks, config.seed, hold_out, encoder.group_keys)
        # The rest of a later block's group may have been trained on already.
        follows = hold_out and not encoder.group_keys
        parts[corpus.source.name] = part
        coverage[corpus.source.name] = Coverage.plan(
            corpus.plan, config.seed, window.pieces, len(part) if follows else 0
        )
        if not hold_out:
            warnings += [*corpus.warnings(), *window.warnings, *warnings_for(window.counts).values()]
    drawn = EvaluationSet.join(parts, [f"data.eval: {warning}" for warning in warnings])
    return replace(drawn, coverage=coverage)


def _with_whole(
    drawn: EvaluationSet,
    corpora: Sequence[Corpus],
    windows: Sequence[FirstWindow],
    encoder: Encoder,
    is_auto: bool,
) -> EvaluationSet:
    """Adds every block of each small source of data.eval. Of a large one, the sample has to do."""
    parts, are_small = drawn.parts(), []
    for corpus, window in zip(corpora, windows, strict=True):
        fits = window.counts.tokens <= _SMALL_TOKENS and window.counts.blocks <= _SMALL_BLOCKS
        are_small.append(fits and len(window.pieces) == len(corpus.plan))
        if are_small[-1]:
            parts[corpus.source.name] = concatenate([shard.arrays for shard in window.shards])
    whole = EvaluationSet.of(parts)
    if not 0 < len(drawn) < len(whole):
        return drawn
    scores_whole = is_auto and all(are_small) and len(whole) <= encoder.final_eval_scale * len(drawn)
    return replace(drawn, whole=whole, scores_whole=scores_whole)


def _shared_files(corpus: Corpus, others: Sequence[Corpus]) -> list[str]:
    """The names of the corpus's files that one of the `others` has too."""
    shared = set[str]().union(*(corpus.real_paths & other.real_paths for other in others))
    if not shared:
        return []
    located = {file.name: locate(corpus.root, file.name) for file in corpus.plan.files}
    return [name for name, at in located.items() if (at if is_remote(at) else os.path.realpath(at)) in shared]


def _search_for(eval_set: EvaluationSet, encoder: Encoder) -> tuple[Arrays, CopyFinder, str]:
    """The evaluation blocks that this encoder's shards may hold, the search, and their name in messages."""
    searched = laid_out_like((eval_set.whole or eval_set).arrays, encoder.encode([]).arrays)
    if not eval_set.held_out:
        return searched, encoder.copy_finder(searched), "text of data.eval"
    if keys_of := encoder.group_keys:
        return searched, SameGroup(searched, keys_of), "other questions on held-out passages"
    return searched, encoder.copy_finder(searched), "copies of held-out text"


@dataclass
class DataPipeline:
    """Builds a run's evaluation set and data loader. Within `with`, its threads tokenize the corpus."""

    corpora: Corpora
    encoder: Encoder
    config: SizedConfig
    on_progress: ProgressCallback
    warn: Warn | None = None
    on_draw: Callable[[EvaluationSet], None] = lambda eval_set: None  # the set has gained later blocks

    def __enter__(self) -> Self:
        plan, seed = self.corpora.number, self.config.seed
        self.seed = seed_for(SeedTag.PLAN, seed, plan) if plan else seed
        options = (self.encoder, self.config.data, self.on_progress, self.warn)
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
        sources = zip(self.corpora.train, self.builders, strict=True)
        windows = [_first_window(corpus, builder, self.config, self.seed) for corpus, builder in sources]
        for builder, window in zip(self.builders, windows, strict=True):
            if all(len(self.encoder.eval_only_rows(shard.arrays)) == len(shard) for shard in window.shards):
                read, size = builder.plan.size_of(window.pieces), builder.plan.size
                raise no_blocks_error(builder.corpus, window.counts, self.encoder.block_size, read, size)
        return windows

    def first_evaluation_set(self, is_auto: bool = False) -> EvaluationSet:
        """`is_auto` says that the user has left eval.blocks to lmstream."""
        corpora, windows, warnings = self.corpora, self.read_first_windows(), list(self.encoder.warnings)
        warnings += [each for window in windows for each in window.warnings]
        drawn = None
        if corpora.eval:
            drawn = draw_evaluation_set(corpora.eval, self.encoder, self.config, self.on_progress, is_auto)
            shared = {each.source.name: _shared_files(each, corpora.eval) for each in corpora.train}
            drawn = replace(drawn, most_left_out=1.0, shared_files=shared if drawn else {})
            if emptied := self._emptied_source(drawn, windows, _LEFT_BY_DATA_EVAL):
                drawn = None
                warnings.append(
                    f"data.eval holds nearly all the text of {emptied}, so it is not used:"
                    " the run holds blocks out of data.train instead"
                )
        if drawn is None:
            drawn = _draw_from(corpora.train, windows, self.encoder, self.config, hold_out=True)
            if not self._emptied_source(
                strict := replace(drawn, most_left_out=1.0), windows, _LEFT_BY_COPIES
            ):
                drawn = strict
        if any(_shared_files(one, [other]) for one, other in combinations(corpora.train, 2)):
            warnings.append("two sources share files, whose text is trained on through both")
        if not self.warn:  # `check` has no `warn`; a run reports leaks as it reads each window
            for window, leakage in zip(windows, self._leakages(drawn), strict=True):
                trainable_blocks(window.pieces, window.shards, leakage)
                warnings += leakage.warnings().values()
        return replace(drawn, warnings=[*drawn.warnings, *warnings])

    def loader(self, eval_set: EvaluationSet, journal: Journal | None = None) -> DataLoader:
        """`journal` says where the choice of text has changed, and new reading rules have moved the place."""
        sources, bad = {}, self.config.data.max_bad_fraction
        leakages, self._stored_draws = self._leakages(eval_set), len(eval_set.later_draws)
        for corpus, builder, leakage in zip(self.corpora.train, self.builders, leakages, strict=True):
            on_window = partial(self._after_window, eval_set, leakage)
            sources[corpus.source.name] = SourceStream(
                builder,
                self.seed,
                leakage,
                bad,
                on_window,
                self.config.data.follow,
                corpus.history,
                corpus.missing,
                self.warn or (lambda topic, text: None),
            )
        streams = list(sources.values())
        for reading in journal.readings if journal else ():
            for plan, index, position, offset in reading.offsets:
                if plan == self.corpora.number:
                    streams[index].redirect(SourcePosition(*position), offset)
        loader = DataLoader(sources, self.corpora.weights, self.corpora.number)
        if journal:
            for event in journal.selections_of(loader.plan):
                reselect(loader, self.corpora, journal, event)
        return loader

    def _emptied_source(
        self, eval_set: EvaluationSet, windows: Sequence[FirstWindow], least: float
    ) -> str | None:
        """Names a source that would have no more than the share `least` of its blocks left to train on."""
        for window, leakage in zip(windows, self._leakages(eval_set), strict=True):
            shards = zip(window.pieces, window.shards, strict=True)
            kept = accumulate(len(shard) - len(leakage(piece, shard)) for piece, shard in shards)
            eval_only = sum(len(self.encoder.eval_only_rows(x.arrays)) for x in window.shards)
            own = window.counts.blocks - eval_only
            if not any(number > least * own for number in kept):
                return leakage.corpus
        return None

    def _leakages(self, eval_set: EvaluationSet) -> list[Leakage]:
        # Under the first plan, which later blocks are known depends on how far the run has come.
        known = eval_set.with_later_draws() if self.corpora.number else eval_set
        encoders = {each.source.kind: encoder_of(each.source, self.encoder) for each in self.corpora.train}
        searches = {kind: _search_for(known, encoder) for kind, encoder in encoders.items()}
        return [
            Leakage(
                corpus.place,
                searched,
                find,
                self._held_out(eval_set, corpus),
                what,
                "more block" if eval_set.held_out else "block",
                eval_set.most_left_out,
                set(eval_set.shared_files.get(corpus.source.name, ())),
            )
            for corpus in self.corpora.train
            for searched, find, what in [searches[corpus.source.kind]]
        ]

    def _held_out(self, eval_set: EvaluationSet, corpus: Corpus) -> HeldOut:
        if self.corpora.number:  # a new plan moves the blocks' edges
            drawn = eval_set.held_out_by_content()
        else:
            drawn = eval_set.held_out_by_position(corpus.source.name, self.seed)
        return lambda piece, shard: [*drawn(piece, shard), *self.encoder.eval_only_rows(shard.arrays)]

    def _after_window(self, eval_set: EvaluationSet, leakage: Leakage, shards: Sequence[Shard]) -> None:
        if (draws := len(eval_set.later_draws)) > self._stored_draws:
            self.on_draw(eval_set)
            self._stored_draws = draws
        if self.warn:
            for topic, warning in leakage.warnings().items():
                self.warn(topic, warning)


def build_data(
    config: Config, device: Device, spec: ModelSpec, corpora: Corpora, on_progress: ProgressCallback
) -> tuple[Task, DataPipeline]:
    """Picks the `auto` settings that the device and the task decide. The pipeline's `config` has them."""
    config, corpora = with_kinds(config, corpora, on_progress)
    sized = SizedConfig.of(config, device_settings(config, device))
    task, picked = resolve_task(sized, spec, corpora.train, on_progress)
    return task, DataPipeline(corpora, task.encoder, SizedConfig.of(sized, picked), on_progress)
