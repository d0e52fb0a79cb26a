"""Has the base model write the pool of data.replay: its first stage, and more as a run needs it."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from lmstream.base import phrases
from lmstream.base.errors import InputError, PassFailedError
from lmstream.base.formats import SeedTag
from lmstream.data.cache import open_cache
from lmstream.data.loader import DataLoader, Position
from lmstream.data.order import seed_for
from lmstream.data.replay import ReplayPool
from lmstream.data.shard import Arrays, tokens_in
from lmstream.data.tokenizer import hub
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.model.probe import PROBE_TEXTS
from lmstream.engine.tasks.self_chat import Turns
from lmstream.run.checkpoint_store import checksum
from lmstream.run.events import ReplayLimited
from lmstream.run.journal import Journal
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.scores import Scores
from lmstream.training.loop import schedule
from lmstream.training.start.base_text import BaseText
from lmstream.training.start.replay_text import Conversations, ReplayText, RunningText

_LARGEST_POOL = 1 << 27  # every process holds the pool, of up to so many tokens
_MOST_FRUITLESS_BATCHES = 4  # in a row
_NO_REPLAY = "set data.replay=0, and mix in text of your own: see docs/guides/corpus.md"
_NO_MORE = "data.replay repeats its text, as the base model cannot write more now: {}"
_FEWER_ROWS = "out of memory: the base model writes {} texts at a time, which gives data.replay other text"


@dataclass
class ReplayWriter:
    """Writes one stage of a pool. Every process calls it."""

    writer: BaseText
    writes_conversations: bool

    def first_stage(self, loader: DataLoader) -> ReplayPool:
        config, block_size = self.writer.config, self.writer.engine.task.block_size
        data, text = config.data, self._text
        epoch_blocks = round(loader.blocks_per_epoch(Position()) / (1 - data.replay_share))
        steps = schedule.expected_steps(config, epoch_blocks, block_size)
        needed = steps and data.replay_share * steps * config.train.batch_size * block_size
        tokens = text.stage_tokens(0, needed) if data.replay_tokens == "auto" else data.replay_tokens
        blocks, rows = self._blocks(tokens, (), text.rows)
        if blocks is None:
            raise InputError("out of memory while writing the text of data.replay", _NO_REPLAY)
        if rows < text.rows:
            self.writer.warn(_FEWER_ROWS.format(rows))
        base = self._weights_digest() if data.replay_tokens == "auto" else ""
        return ReplayPool.of(blocks, data.replay_share, config.seed, base, text.turns)

    @classmethod
    def next_stage(cls, writer: BaseText, pool: ReplayPool, journal: Journal, step: int) -> Arrays | None:
        """The blocks of the pool's next stage. The base model is loaded for them, and freed again.

        A stage that cannot be written as planned is an intervention: it is journaled, and a restart follows.
        """
        stage, pooled = len(pool.stages), tokens_in(pool.shard.arrays)
        limit = journal.replay_limits.get(stage)
        if pooled >= _LARGEST_POOL or (limit and not limit.rows):
            return None
        # The pool keeps its kind, even if a new plan has given the run conversations of its own.
        is_chat = Conversations.are_in(pool.shard.arrays)
        self, reason = cls(replace(writer, has_trained=True), is_chat), "out of memory"
        try:
            with writer.engine.dist.sync_errors():
                self._load_base(pool.base)
            planned = limit.rows if limit else self._text.rows
            blocks, rows = self._blocks(self._text.stage_tokens(pooled, None), [stage], planned)
            is_limited = rows < planned
        except (PassFailedError, InputError) as error:
            blocks, rows, reason, is_limited = None, 0, phrases.first_line(error), True
        self.writer.free_base()
        if is_limited:
            if journal.started:  # until then, a restart writes the whole pool anew
                journal.append(ReplayLimited(step=step, stage=stage, rows=rows, reason=reason))
            writer.warn(_FEWER_ROWS.format(rows) if rows else _NO_MORE.format(reason))
        return blocks

    @property
    def _text(self) -> ReplayText:
        writer = self.writer
        kind = Conversations if self.writes_conversations else RunningText
        is_first = not writer.has_trained and writer.config.data.replay_tokens == "auto"
        return kind(writer.base, writer.engine, is_first)

    def _load_base(self, digest: str) -> None:
        writer = self.writer
        writer.engine.device.empty_cache()
        writer.on_progress("loading the base model for data.replay", 0)
        try:
            _ = self._model_digest
        except InputError as error:  # such as a model that is gone, or that does not fit beside the run's
            raise PassFailedError(phrases.first_line(error)) from None
        if self._weights_digest() != digest:
            raise PassFailedError(f"{writer.config.model.name} has other weights than when the run began")

    def _weights_digest(self) -> str:
        """Unlike `_model_digest`, it is the same on all hardware."""
        spec, digest = self.writer.base.task.spec, hashlib.sha256()
        files = hub.weight_files(spec.name)
        if spec.adapter and (folder := hub.folder_of(spec.adapter)):
            files += sorted(folder.glob("adapter_model.*"))
        for number, path in enumerate(files):
            self.writer.on_progress("reading the base model for data.replay", number / len(files))
            digest.update(checksum(path).encode())
        return digest.hexdigest()

    @cached_property
    def _model_digest(self) -> str:
        """Tells models apart by their losses on a few texts, which needs no pass over their files."""
        spec = self.writer.base.task.spec
        evaluator = Evaluator(self.writer.base, 1, self.writer.on_progress, lambda _: None)
        nats = Scores.on_passages(evaluator, PROBE_TEXTS, "scoring the base model").nats.tolist()
        return repr((spec.name, spec.tokenizer.fingerprint, spec.tokenizer.pretrained.chat_template, nats))

    def _blocks(self, tokens: int, stage: Sequence[int], rows: int) -> tuple[Arrays | None, int]:
        """Returns the blocks, and how many texts were written at once. That is 0 if not even one fits.

        `stage` is empty for the first blocks of a pool.
        """
        text, dist = self._text, self.writer.engine.dist
        is_translated = text.run.task.spec.tokenizer.fingerprint != text.base.task.spec.tokenizer.fingerprint
        wanted, kept = text.rounded(tokens), list[Turns]()
        number = written = fruitless = 0
        while written < wanted:
            share = min(1, dist.world_size * rows * text.length / wanted)
            show = partial(self._show_writing, written / wanted, share)
            seed = seed_for(SeedTag.REPLAY, self.writer.config.seed, *stage, number + dist.rank)
            if (batches := self._batches(text, seed, rows, show)) is None:
                # From the beginning, so that one number says which text the stage has.
                return self._blocks(tokens, stage, rows // 2) if rows > 1 else (None, 0)
            number += len(batches)
            for batch in batches:
                if written >= wanted:  # or the stage would depend on the number of processes
                    break
                fruitless = 0 if batch else fruitless + 1
                if fruitless == _MOST_FRUITLESS_BATCHES:
                    raise _cannot_write(f"it has no reply worth learning within {text.length:,} tokens")
                new = text.translated(batch) if batch and is_translated else batch
                written += sum(len(turn) for row in new for turn in row)
                kept += new
        return text.blocks(kept, wanted), rows

    def _batches(
        self, text: ReplayText, seed: int, rows: int, show: Callable[[float], None]
    ) -> list[list[Turns]] | None:
        """The next batch of each process, or None if memory ran out. The cache keeps them through a kill."""
        engine, cache = self.writer.engine, open_cache(self.writer.config.data)
        identity = (self._model_digest, type(text).__name__, seed, rows, text.length)
        key = hashlib.sha256(repr(identity).encode()).hexdigest()
        with engine.dist.sync_errors():
            stored = cache.find_text(key)
        if not engine.dist.any(not stored):  # under FSDP, all processes must write if one does
            return engine.dist.all_gather(json.loads(stored or b""), "the replay pool")

        def write() -> list[Turns]:
            try:
                drawn = text.write(rows, seed, show)
            except Exception as error:  # `generate` has many ways to fail
                if is_out_of_memory(error) or engine.dist.raised_on_all_ranks(error):
                    raise
                raise _cannot_write(phrases.first_line(error)) from error
            cache.store_text(key, json.dumps(drawn).encode())
            return drawn

        return engine.gather_unless_oom(write)

    def _show_writing(self, done: float, share: float, fraction: float) -> None:
        self.writer.on_progress("writing text for data.replay", min(1, done + share * fraction))


def _cannot_write(cause: str) -> InputError:
    return InputError(f"the base model cannot write the text of data.replay: {cause}", _NO_REPLAY)
