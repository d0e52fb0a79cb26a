"""Draws the texts for `eval --recite`: from the batches that a run has trained on, or from a corpus."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.data.block_texts import NamedText, TextNamer
from lmstream.data.corpora import Corpora, Corpus
from lmstream.data.kinds import with_kinds
from lmstream.data.scan import read_first_window
from lmstream.data.shard import Shard, block_at
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.build import resolve_task
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.run.records import RecordFile
from lmstream.training.evaluation.recital import PASSAGE_TOKENS, SHORTEST_TEXT, Probe
from lmstream.training.loop.step_losses import namer_for
from lmstream.training.past_batches import NoSuchBatchError, PastBatches, open_past
from lmstream.training.start.data_pipeline import open_builder

_PLACES = 4  # of a run; each costs the tokenizing of one window
_SPECIAL_TOKENS = 4  # at most so many of a block that one text fills carry no loss, or end it


class _Block(NamedTuple):
    shard: Shard
    row: int
    source: int


class DrawnText(NamedTuple):
    """A text, or the part of it that lies in one block, from that block's `column` on."""

    probe: Probe
    block: _Block
    column: int
    begins: bool  # it is known to have the start of its text


@dataclass(frozen=True)
class Sample:
    """Texts in the tokens of `task`."""

    task: Task
    texts: list[DrawnText]
    namer: TextNamer

    def name(self, text: DrawnText, matched: int) -> NamedText:
        """Names the lines of a text's prompt, and of the `matched` tokens after it."""
        middle = text.column + len(text.probe.prompt)
        named = self.namer.texts_in(*text.block, peak=range(text.column, middle + matched))
        return max(named, key=lambda each: (each.peak, (each.start or 0) <= middle < (each.stop or 0)))


@contextmanager
def sample_run(run: RunDirectory, last_step: int, most: int, console: Console) -> Iterator[Sample]:
    """Leaves out what the run has held out, skipped, replayed, or not reached by `last_step`."""
    with open_past(run, console) as past:
        config = past.journal.config
        blocks = _trained_blocks(past, last_step, -(-2 * most // _PLACES), console)
        texts = _draw(blocks, past.task, most, config.seed)
        yield Sample(past.task, texts, namer_for(past.loader, past.task, config, console.progress))


@contextmanager
def sample_corpus(config: Config, spec: ModelSpec, most: int, console: Console) -> Iterator[Sample]:
    """Draws from the first window of each source, which is spread over the whole of it."""
    corpora = Corpus.find_all("data.train", config.data.train, console.progress, data=config.data)
    config, found = with_kinds(config, Corpora(corpora, []), console.progress)
    task, _ = resolve_task(config, spec, found.train, console.progress)
    with ExitStack() as stack:
        builders = [
            stack.enter_context(
                open_builder(each, task.encoder, config.data, console.progress, unpadded=True)
            )
            for each in found.train
        ]
        blocks, chance = list[_Block](), random.Random(config.seed)
        for source, builder in enumerate(builders):
            shards = read_first_window(builder, config.seed).shards
            own = [_Block(shard, row, source) for shard in shards for row in range(len(shard))]
            blocks += chance.sample(own, min(len(own), 2 * most))
        texts = _draw(blocks, task, most, config.seed)
        yield Sample(
            task, texts, TextNamer(builders, spec.tokenizer, console.progress, in_order=not config.data.fim)
        )


def _trained_blocks(past: PastBatches, last_step: int, each: int, console: Console) -> Iterator[_Block]:
    """Yields about `each` blocks from a few places, which go from the run's first step to `last_step`."""
    first, metrics = past.journal.planned_after + 1, RecordFile(past.run.metrics)
    if last_step < first:
        since = " since `resume --replan`" * (first > 1)
        raise InputError(f"this model has taken no step{since}", "name a later checkpoint")
    length = -(-each // past.journal.config_after(last_step - 1).train.batch_size)
    starts = sorted({round(x) for x in np.linspace(first, max(first, last_step - length + 1), _PLACES)})
    for start, limit in pairwise([*starts, last_step + 1]):
        stop = min(start + length, limit)
        try:
            # Only a logged step can show that the corpus still has the text that the run saw.
            if (logged := metrics.last_logged(stop - 1)) and first <= logged["step"] < start:
                past.batch_of(logged["step"])
            blocks = [
                _Block(*block, source)
                for batch in islice(past.batches_from(start), stop - start)
                for block, source in zip(batch.blocks, batch.sources, strict=True)
                if source < len(past.loader.source_names)
            ]
        except NoSuchBatchError as error:
            console.warn(f"steps {start:,} to {stop - 1:,} are left out: {error.args[0]}")
        else:
            yield from blocks[:each]


def _draw(blocks: Iterable[_Block], task: Task, most: int, seed: int) -> list[DrawnText]:
    """A text counts once, however many epochs have shown it. Its copies elsewhere count too."""
    distinct = {identity: text for block in blocks for identity, text in _texts_in(block, task)}
    if not distinct:
        raise InputError(
            f"--recite found no text with {SHORTEST_TEXT} tokens to learn in a row",
            "it needs longer texts, from files that have not changed since they were trained on",
        )
    return random.Random(seed).sample(list(distinct.values()), min(most, len(distinct)))


def _texts_in(block: _Block, task: Task) -> Iterator[tuple[object, DrawnText]]:
    assert isinstance(task.objective, NextTokenObjective)
    arrays, index = block_at(block.shard.arrays, block.row), block.shard.index
    tokens = arrays["tokens"]
    learned = task.objective.learned({name: each[None] for name, each in arrays.items()})[0]
    learned = learned & ~np.isin(tokens, [*task.objective.stop_ids, task.spec.tokenizer.end_id])
    parts, keys = index.parts(), index.keys()
    # Only a text that is short itself may be halved. A scrap at a block's edge is recited too easily.
    of_a_part = max(SHORTEST_TEXT, min(2 * PASSAGE_TOKENS, len(tokens) - _SPECIAL_TOKENS))
    least = np.where(np.bincount(parts["text"]) > 1, of_a_part, SHORTEST_TEXT)
    own: list[tuple[object, slice, bool, int]] = [
        ((keys[text], offset), slice(column, column + length), not offset, int(least[text]))
        for _, column, length, text, offset in parts[parts["row"] == block.row].tolist()
    ]
    # A shard of an earlier release does not say where its texts lie.
    for identity, columns, begins, size in own or [(tokens.tobytes(), slice(0, None), False, SHORTEST_TEXT)]:
        if probe := Probe.of(tokens[columns], learned[columns], size):
            yield (block.source, identity), DrawnText(probe, block, columns.start, begins)
