"""Has the base model write the retain set and the replay pool, and more of the pool as a run needs it."""

import gc
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lmstream.base import phrases
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config, DataSettings
from lmstream.base.config.sources import sources_of
from lmstream.base.errors import DoesNotFitError, InputError, PassFailedError
from lmstream.base.formats import SeedTag
from lmstream.base.progress import ProgressCallback
from lmstream.data.cache import open_cache
from lmstream.data.corpora import Corpus
from lmstream.data.loader import DataLoader, Position
from lmstream.data.order import seed_for
from lmstream.data.passages import sample_corpora
from lmstream.data.replay import ReplayPool
from lmstream.data.shard import Arrays
from lmstream.data.texts.records import Text
from lmstream.data.tokenizer import hub
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.engine import Engine
from lmstream.engine.model.probe import PROBE_TEXTS
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.packing import tokenizer_dtype
from lmstream.engine.tasks.passages import passage_task
from lmstream.run.checkpoint_store import checksum
from lmstream.run.events import ReplayLimited
from lmstream.run.journal import Journal
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.retain import RetainSet
from lmstream.training.evaluation.scores import Scores
from lmstream.training.evaluation.standalone import load_engine
from lmstream.training.loop import schedule

# Writing costs more than scoring, so the retain set is a small share of the evaluation set.
_RETAIN_SHARE, _RETAIN_TOKENS, _RETAIN_LENGTHS, _RETAIN_ROWS = 1 / 32, (384, 8192), (24, 64), 16
_NAMED_SHARE, _BYTES_A_TOKEN, _LEAST_NAMED_BYTES = 1 / 16, 4, 4000  # for a corpus in eval.retain
_REPLAY_TOKENS = {"cpu": 1 << 16, "gpu": 1 << 19}
_REPLAY_GROWTH, _LARGEST_POOL = 1 / 4, 1 << 27  # every process holds the pool, of up to so many tokens
_NO_REPLAY = "leave data.replay out, and mix in text of your own: see docs/guides/corpus.md"
_NO_MORE = "data.replay repeats its text, as the base model cannot write more now: {}"
_FEWER_ROWS = "out of memory: the base model writes {} texts at a time, which gives data.replay other text"
_REPLAY_LENGTH, _REPLAY_ROWS, _TOKENS_AT_ONCE = 512, 64, 1 << 14


@dataclass
class BaseText:
    """Writes with the model that a run starts from."""

    config: SizedConfig
    engine: Engine
    on_progress: ProgressCallback
    warn: Callable[[str], None]
    has_trained: bool = False  # `engine` may no longer hold the base model

    def retain_set(self, eval_tokens: int) -> RetainSet | None:
        """Returns None if the run measures no forgetting."""
        config, source = self.config, self.config.eval.retain
        is_evaluated = eval_tokens and config.eval.every != "off" and self.engine.objective.stop_ids
        if not is_evaluated or source == "off" or (source == "auto" and config.model.from_scratch):
            return None
        passages = (
            self._written_passages(eval_tokens) if source == "auto" else self._named_passages(eval_tokens)
        )
        if not passages or self._base is self.engine:
            return RetainSet(passages) if passages else None
        evaluator = Evaluator(self._base, 1, self.on_progress, lambda _: None)
        return RetainSet(
            passages, Scores.on_passages(evaluator, passages, "scoring the base model").figures()
        )

    def replay_pool(self, loader: DataLoader) -> ReplayPool:
        config, task, data = self.config, self.engine.task, self.config.data
        most = self._stage_tokens
        epoch_blocks = round(loader.blocks_per_epoch(Position()) / (1 - data.replay))
        steps = schedule.expected_steps(config, epoch_blocks, task.block_size)
        needed = data.replay * steps * config.train.batch_size * task.block_size if steps else most
        tokens = min(most, max(most // 8, needed)) if data.replay_tokens == "auto" else data.replay_tokens
        blocks, rows = self._replay_blocks(tokens, (), self._planned_rows)
        if blocks is None:
            raise InputError("out of memory while writing the text of data.replay", _NO_REPLAY)
        if rows < self._planned_rows:
            self.warn(_FEWER_ROWS.format(rows))
        base = self._weights_digest() if data.replay_tokens == "auto" else ""
        return ReplayPool.of(blocks, data.replay, config.seed, base)

    def more_replay(self, pool: ReplayPool, journal: Journal, step: int) -> Arrays | None:
        """The blocks of the pool's next stage. The base model is loaded for them, and freed again.

        A stage that cannot be written as planned is an intervention: it is journaled, and a restart follows.
        """
        stage, pooled = len(pool.stages), len(pool.shard) * self.engine.task.block_size
        limit = journal.replay_limits.get(stage)
        if pooled >= _LARGEST_POOL or (limit and not limit.rows):
            return None
        writer, reason = replace(self, has_trained=True), "out of memory"
        try:
            with self.engine.dist.sync_errors():
                writer._load_base(pool.base)
            planned = limit.rows if limit else writer._planned_rows
            tokens = max(self._stage_tokens, pooled * _REPLAY_GROWTH)
            blocks, rows = writer._replay_blocks(tokens, [stage], planned)
            is_limited = rows < planned
        except PassFailedError as error:
            blocks, rows, reason, is_limited = None, 0, str(error), True
        writer.free_base()
        if is_limited:
            if journal.started:  # until then, a restart writes the whole pool anew
                journal.append(ReplayLimited(step=step, stage=stage, rows=rows, reason=reason))
            self.warn(_FEWER_ROWS.format(rows) if rows else _NO_MORE.format(reason))
        return blocks

    def free_base(self) -> None:
        """Frees a model that was loaded beside the run's, or a part of one. In fp16 it refers to itself."""
        vars(self).pop("_base", None)
        if self._needs_own_base:
            gc.collect()
            self.engine.device.empty_cache()

    def _load_base(self, digest: str) -> None:
        self.engine.device.empty_cache()
        self.on_progress("loading the base model for data.replay", 0)
        try:
            _ = self._model_digest
        except InputError as error:  # such as a model that is gone, or that does not fit beside the run's
            raise PassFailedError(phrases.first_line(error)) from None
        if self._weights_digest() != digest:
            raise PassFailedError(f"{self.config.model.name} has other weights than when the run began")

    def _weights_digest(self) -> str:
        """Unlike `_model_digest`, it is the same on all hardware."""
        spec, digest = self._base.task.spec, hashlib.sha256()
        files = hub.weight_files(spec.name)
        if spec.adapter and (folder := hub.folder_of(spec.adapter)):
            files += sorted(folder.glob("adapter_model.*"))
        for number, path in enumerate(files):
            self.on_progress("reading the base model for data.replay", number / len(files))
            digest.update(checksum(path).encode())
        return digest.hexdigest()

    @property
    def _stage_tokens(self) -> int:
        return _REPLAY_TOKENS["cpu" if self.engine.device.is_cpu else "gpu"]

    @property
    def _replay_length(self) -> int:
        return min(_REPLAY_LENGTH, self._base.task.block_size)

    @property
    def _planned_rows(self) -> int:
        return min(_REPLAY_ROWS, _TOKENS_AT_ONCE // self._replay_length)

    def _replay_blocks(self, tokens: float, stage: Sequence[int], rows: int) -> tuple[Arrays | None, int]:
        """Returns the blocks, and how many texts were written at once. That is 0 if not even one fits.

        `stage` is empty for the first blocks of a pool.
        """
        task, dist, length = self.engine.task, self.engine.dist, self._replay_length
        blocks = int(-(-tokens // task.block_size))
        number, wanted, ids = 0, blocks * task.block_size, list[int]()
        while len(ids) < wanted:
            show = partial(self._show_writing, len(ids) / wanted, dist.world_size * rows * length / wanted)
            seed = seed_for(SeedTag.REPLAY, self.config.seed, *stage, number + dist.rank)
            if (batches := self._replay_batches(seed, rows, length, show)) is None:
                # From the beginning, so that one number says which text the stage has.
                return self._replay_blocks(tokens, stage, rows // 2) if rows > 1 else (None, 0)
            for batch in batches:
                ids += self._in_run_vocabulary(batch)
                number += 1
        array = np.array(ids[:wanted], tokenizer_dtype(task.spec.tokenizer)).reshape(blocks, -1)
        return task.encoder.text_blocks(array), rows

    @property
    def _needs_own_base(self) -> bool:
        """After a step, or with other tokens or positions, the base model is loaded beside the run's."""
        spec = self.engine.task.spec
        return bool(self.has_trained or spec.source_vocab or (spec.stretched_from and not spec.from_scratch))

    @cached_property
    def _base(self) -> Engine:
        engine = self.engine
        if not self._needs_own_base:
            return engine
        if self.has_trained or engine.task.spec.source_vocab:
            return self._load_beside()
        base = None
        with suppress(DoesNotFitError):
            base = self._load_beside()
        if not engine.dist.any(base is None) and base:
            return base
        self.warn("the base model does not fit beside the run's, so the stretched one stands in for it")
        return engine

    def _load_beside(self) -> Engine:
        engine, config = self.engine, self.config
        if self.has_trained and engine.device.precision == "bf16":  # in half of the memory
            config = SizedConfig.of(config, {"train.weights": "bf16"})
        spec, size = load_model_spec(config.model.name), engine.task.block_size
        task = passage_task(spec, min(size, spec.positions or size))
        return load_engine(task, engine.device, config, lambda _: None)

    def _written_passages(self, eval_tokens: int) -> list[str]:
        tokens = int(np.clip(eval_tokens * _RETAIN_SHARE, *_RETAIN_TOKENS))
        length = int(np.clip(tokens // _RETAIN_ROWS, *_RETAIN_LENGTHS))
        rows, dist = tokens // length, self.engine.dist
        # The seed is the same in every run, so that runs from one base model can be compared.
        seed, show = seed_for(SeedTag.RETAIN), partial(self.on_progress, "writing the retain set")
        try:
            with dist.sync_errors():
                try:
                    drawn = self._base.write_freely(rows, min(length, self._base.task.block_size), seed, show)
                except Exception as error:  # `generate` has many ways to fail, and none should end a run
                    if dist.raised_on_all_ranks(error):
                        raise
                    raise PassFailedError(phrases.first_line(error)) from None
        except PassFailedError as error:
            self.engine.parallel.zero_grad()
            self.warn(
                f"forgetting is not measured, as the base model cannot write ({error}): see eval.retain"
            )
            return []
        decode = self._base.task.spec.tokenizer.decode
        return [text for row in dist.broadcast(drawn) if (text := decode(row[1:]).strip("\ufffd"))]

    def _named_passages(self, eval_tokens: int) -> list[str]:
        size = max(_LEAST_NAMED_BYTES, int(eval_tokens * _NAMED_SHARE * _BYTES_A_TOKEN))
        return named_passages(self.config, size, self.on_progress, self.warn)

    def _replay_batches(
        self, seed: int, rows: int, length: int, show: Callable[[float], None]
    ) -> list[list[list[int]]] | None:
        """The next batch of each process, or None if memory ran out. The cache keeps them through a kill."""
        dist, cache = self.engine.dist, open_cache(self.config.data)
        key = hashlib.sha256(repr((self._model_digest, seed, rows, length)).encode()).hexdigest()
        with dist.sync_errors():
            stored = cache.find_text(key)
        if not dist.any(not stored):  # under FSDP, all processes must write if one does
            return dist.all_gather(json.loads(stored or b""), "the replay pool")

        def write() -> list[list[int]]:
            try:
                drawn = self._base.write_freely(rows, length, seed, show)
            except Exception as error:  # `generate` has many ways to fail
                if is_out_of_memory(error) or dist.raised_on_all_ranks(error):
                    raise
                cause = f"the base model cannot write the text of data.replay: {phrases.first_line(error)}"
                raise InputError(cause, _NO_REPLAY) from error
            cache.store_text(key, json.dumps(drawn).encode())
            return drawn

        return self.engine.gather_unless_oom(write)

    @cached_property
    def _model_digest(self) -> str:
        """Tells models apart by their losses on a few texts, which needs no pass over their files."""
        spec, evaluator = self._base.task.spec, Evaluator(self._base, 1, self.on_progress, lambda _: None)
        nats = Scores.on_passages(evaluator, PROBE_TEXTS, "scoring the base model").nats
        return repr((spec.name, spec.tokenizer.fingerprint, nats.tolist()))

    def _in_run_vocabulary(self, rows: list[list[int]]) -> list[int]:
        own, base = self.engine.task.spec.tokenizer, self._base.task.spec.tokenizer
        if own.fingerprint == base.fingerprint:
            return [each for row in rows for each in row]
        ids, lengths = own.encode([Text("", base.decode(row[1:])) for row in rows])
        parts = np.split(ids, np.cumsum(lengths)[:-1])
        return [each for part in parts for each in [*own.encode_prompt(""), *part.tolist()]]

    def _show_writing(self, done: float, share: float, fraction: float) -> None:
        self.on_progress("writing text for data.replay", min(1, done + share * fraction))


def named_passages(
    config: Config, size: int, on_progress: ProgressCallback, warn: Callable[[str], None]
) -> list[str]:
    """Samples the corpus in eval.retain. The settings that choose among the training texts do not apply."""
    data, warnings = config.data, list[str]()
    plain = DataSettings(train=data.train, cache=data.cache, cache_size=data.cache_size)
    corpora = Corpus.find_all("eval.retain", config.eval.retain, on_progress, data=plain)
    passages = sample_corpora(corpora, plain, 0, size, warnings, on_progress)
    trained = [Path(each) for source in sources_of(data.train) for each in source.locations]
    if any(Path(own).is_relative_to(each) for own in corpora[0].source.locations for each in trained):
        warnings.append("it lies within data.train, so it cannot show what is forgotten")
    for warning in warnings:
        warn(f"eval.retain: {warning}")
    return passages
