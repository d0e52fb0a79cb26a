"""Gives a run its base model, and has that write the retain set."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lmstream.base import phrases
from lmstream.base.config.resolved import SizedConfig
from lmstream.base.config.schema import Config, DataSettings
from lmstream.base.config.sources import sources_of
from lmstream.base.errors import DoesNotFitError, PassFailedError
from lmstream.base.formats import SeedTag
from lmstream.base.progress import ProgressCallback
from lmstream.data.corpora import Corpus
from lmstream.data.order import seed_for
from lmstream.data.passages import sample_corpora
from lmstream.engine.engine import Engine
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.tasks.passages import passage_task
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.retain import RetainSet, general_passages
from lmstream.training.evaluation.scores import Scores
from lmstream.training.evaluation.standalone import load_engine

# Writing costs more than scoring, so the retain set is a small share of the evaluation set.
_RETAIN_SHARE, _RETAIN_TOKENS, _RETAIN_LENGTHS, _RETAIN_ROWS = 1 / 32, (384, 8192), (24, 64), 16
_NAMED_SHARE, _BYTES_A_TOKEN, _LEAST_NAMED_BYTES = 1 / 16, 4, 4000  # for a corpus in eval.retain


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
        has_template = self.engine.task.spec.tokenizer.pretrained.chat_template
        if source == "auto" and config.model.chats is True and has_template:
            is_other_model = self.base is not self.engine
            return RetainSet.of_replies(self.base, is_other_model, eval_tokens, self.on_progress, self.warn)
        if source != "auto":
            passages = self._named_passages(eval_tokens)
        elif config.data.replay_share:  # the run trains on text like the base model's, which would flatter it
            passages = general_passages()
        else:
            passages = self._written_passages(eval_tokens)
        if not passages or self.base is self.engine:
            return RetainSet(passages) if passages else None
        evaluator = Evaluator(self.base, 1, self.on_progress, lambda _: None)
        return RetainSet(
            passages, Scores.on_passages(evaluator, passages, "scoring the base model").figures()
        )

    def free_base(self) -> None:
        """Frees a model that was loaded beside the run's, or a part of one. In fp16 it refers to itself."""
        vars(self).pop("base", None)
        if self._needs_own_base:
            gc.collect()
            self.engine.device.empty_cache()

    @property
    def _needs_own_base(self) -> bool:
        """After a step, or with other tokens or positions, the base model is loaded beside the run's."""
        spec = self.engine.task.spec
        return bool(self.has_trained or spec.source_vocab or (spec.stretched_from and not spec.from_scratch))

    @cached_property
    def base(self) -> Engine:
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
                    drawn = self.base.write_freely(rows, min(length, self.base.task.block_size), seed, show)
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
        decode = self.base.task.spec.tokenizer.decode
        return [text for row in dist.broadcast(drawn) if (text := decode(row[1:]).strip("\ufffd"))]

    def _named_passages(self, eval_tokens: int) -> list[str]:
        size = max(_LEAST_NAMED_BYTES, int(eval_tokens * _NAMED_SHARE * _BYTES_A_TOKEN))
        return named_passages(self.config, size, self.on_progress, self.warn)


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
