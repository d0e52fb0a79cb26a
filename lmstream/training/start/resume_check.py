"""Proves that a resumed run has the tokens that it had: by a sample of its text, and by its last batch."""

from dataclasses import dataclass, replace
from functools import partial

from lmstream.base import migrations
from lmstream.base.errors import InputError
from lmstream.data.loader import DataLoader
from lmstream.data.rules import reading_rules
from lmstream.data.shard import Arrays, all_tokens
from lmstream.data.tokenizer.load import load_as_configured
from lmstream.data.tokenizer.run_class import base_model_type
from lmstream.data.tokenizer.sample import DamagedSampleError, TokenSample
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.encoder import Encoder
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.loop.state import TrainState
from lmstream.training.start.context import RunContext
from lmstream.training.start.rule_change import last_batch_differs, other_batch_error
from lmstream.training.start.stored_plan import check_tokenizer
from lmstream.training.start.token_sample import conversation_digest, take_token_sample

_REMEDY = (
    "restore the model's files and the versions of transformers, tokenizers and jinja2,"
    " or start a new `run` with one of this run's checkpoints as model.name"
)


@dataclass
class ResumeCheck:
    """Every process calls these methods, in this order. Only the last one writes to the run."""

    context: RunContext
    renders_otherwise: bool = False  # new reading rules give a conversation other tokens or targets
    _sample: TokenSample | None = None

    def check_tokenizer(self, spec: ModelSpec, from_checkpoint: bool) -> ModelSpec:
        """Returns `spec` with the tokenizer that the run began with, or raises InputError."""
        run, journal = self.context.run, self.context.journal
        if not journal.started:
            return spec
        try:
            self._sample = TokenSample.read(run.token_sample)
        except DamagedSampleError:
            self._warn(f"{run.token_sample} is damaged: the run is checked without it, and takes a new one")
        if from_checkpoint and not self._sample:
            spec = self._with_first_tokenizer(spec)
        check_tokenizer(run, spec.tokenizer.fingerprint)
        if not self._sample:
            return spec
        difference = self._sample.first_difference(spec.tokenizer.plain_ids)
        if not difference and self._sample.pipeline != spec.tokenizer.fingerprint.pipeline:
            difference = "its normalizer or its pre-tokenizer has changed"
        if difference:
            cause = f"the tokenizer of {spec.name} is not the one that {run.path} began with"
            raise InputError(cause, difference, _REMEDY)
        return spec

    def check_template(self, encoder: Encoder) -> None:
        conversations = self._sample.conversations if self._sample else ()
        self.renders_otherwise = any(
            each.digest != conversation_digest(each, encoder) for each in conversations
        )
        if self.renders_otherwise and not self._sample_has_other_rules():
            cause = f"the chat template no longer renders conversations as it did in {self.context.run.path}"
            raise InputError(cause, _REMEDY)

    def check_last_batch(self, state: TrainState, loader: DataLoader) -> None:
        """Forms the checkpoint's last batch again, unless that means tokenizing text for it alone."""
        if any(state.step <= each.step for each in self.context.journal.readings):
            return  # it was formed under other rules
        with self.context.dist.sync_errors():
            if last_batch_differs(state, loader):
                raise other_batch_error(state.step)

    def store_sample(
        self, encoder: Encoder, loader: DataLoader, state: TrainState, eval_blocks: Arrays
    ) -> None:
        """Takes a sample if the run has none, or has a new plan or new rules, which may give other texts."""
        context = self.context
        is_current = self._sample and context.corpora.is_stored and not self._sample_has_other_rules()
        if is_current or not context.dist.is_main:
            return
        sample = take_token_sample(encoder, loader, state.next_position, eval_blocks)
        sample = replace(sample, rules=reading_rules())
        context.journal.persist(partial(sample.write, context.run.token_sample))

    def _sample_has_other_rules(self) -> bool:
        return self._sample is not None and self._sample.rules != reading_rules()

    def _with_first_tokenizer(self, spec: ModelSpec) -> ModelSpec:
        """For a checkpoint of a model's text part, which may have begun with the whole model's tokenizer."""
        run, saved_type = self.context.run, spec.config.model_type
        if not (whole_type := migrations.whole_model_type(saved_type)):
            return spec
        as_part = load_as_configured(spec.name)
        as_whole = as_part.beside(whole_type)
        if type(as_part.pretrained) is type(as_whole.pretrained):
            return spec
        part, whole = (Tokenizer(each.pretrained, spec.tokenizer.end_id) for each in (as_part, as_whole))
        tokens = all_tokens(EvaluationSet.read(run.evaluation_set).arrays).tolist()
        was_whole = migrations.began_as_whole(tokens, part, whole, base_model_type(run) == saved_type)
        loaded, tokenizer = (as_whole, whole) if was_whole else (as_part, part)
        side_files = spec.side_files | loaded.files_for_model_type(saved_type)
        return replace(spec, tokenizer=tokenizer, side_files=side_files)

    def _warn(self, text: str) -> None:
        self.context.live.reporter.warn(text)
