"""Proves that a resumed run has the tokens that it had: by a sample of its text, and by its last batch."""

from dataclasses import dataclass, replace
from functools import partial

from lmstream.data.corpora import check_tokenizer
from lmstream.data.loader import DataLoader
from lmstream.data.shard import Arrays
from lmstream.errors import InputError
from lmstream.model.spec import ModelSpec
from lmstream.tasks.task import Task
from lmstream.tokenizer.sample import DamagedSampleError, TokenSample
from lmstream.training.context import RunContext
from lmstream.training.first_tokenizer import with_first_tokenizer
from lmstream.training.state import TrainState
from lmstream.training.token_sample import conversation_digest, take_token_sample

_REMEDY = (
    "restore the model's files and the versions of transformers, tokenizers and jinja2,"
    " or start a new `run` with one of this run's checkpoints as model.name"
)


@dataclass
class ResumeCheck:
    """Every process calls these methods, in this order. Only the last one writes to the run."""

    context: RunContext
    _sample: TokenSample | None = None
    _is_tokenizer_restored: bool = False  # the checkpoint, by itself, loads another than the run began with
    _mixed_through: int = 0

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
            spec, self._is_tokenizer_restored = with_first_tokenizer(spec, run)
        check_tokenizer(run, spec.tokenizer.fingerprint)
        if not self._sample:
            return spec
        self._mixed_through = self._sample.mixed_through
        difference = self._sample.first_difference(spec.tokenizer.plain_ids)
        if not difference and self._sample.pipeline != spec.tokenizer.fingerprint.pipeline:
            difference = "its normalizer or its pre-tokenizer has changed"
        if difference:
            cause = f"the tokenizer of {spec.name} is not the one that {run.path} began with"
            raise InputError(cause, difference, _REMEDY)
        return spec

    def check_template(self, task: Task) -> None:
        conversations = self._sample.conversations if self._sample else ()
        if any(each.digest != conversation_digest(each, task) for each in conversations):
            cause = f"the chat template no longer renders conversations as it did in {self.context.run.path}"
            raise InputError(cause, _REMEDY)

    def check_last_batch(self, state: TrainState, loader: DataLoader) -> None:
        """Forms the checkpoint's last batch again, unless that means tokenizing text for it alone."""
        dist = self.context.dist
        was_resumed = self.context.live.reporter.status.restarts > 1
        if dist.broadcast(self._is_tokenizer_restored and was_resumed):
            self._mixed_through = state.step
        if not (state.last and state.last_request):
            return
        with dist.sync_errors():
            batch = loader.batch_if_at_hand(*state.last_request, state.position, state.next_position)
            if not batch or batch.digest == state.last.batch:
                return
            cause = f"the batch of step {state.step:,} no longer has the tokens that the run trained on"
            if state.step <= self._mixed_through:
                self._warn(f"{cause}: an earlier resume changed the tokenizer, and this one changes it back")
            elif state.config.data.version < 2:  # version 1 goes on over a rewritten corpus
                self._warn(f"{cause}; a run with data.version=1 goes on, and a new run would stop")
            else:
                raise InputError(
                    cause,
                    "the corpus's text has changed, or the libraries that read and tokenize it have",
                    "put them back, or go on over the corpus as it is now with `lmstream resume --replan`",
                )

    def store_sample(self, task: Task, loader: DataLoader, state: TrainState, eval_blocks: Arrays) -> None:
        """Takes a sample if the run has none, or if it begins a new plan, whose corpus may be another."""
        context = self.context
        if not context.dist.is_main or (self._sample and context.corpora.is_stored):
            return
        sample = take_token_sample(task, loader, state.next_position, eval_blocks)
        sample = replace(sample, mixed_through=self._mixed_through)
        context.journal.persist(partial(sample.write, context.run.token_sample))
        if self._is_tokenizer_restored:
            context.live.reporter.info(f"going on with {sample.tokenizer_class}, which the run began with")

    def _warn(self, text: str) -> None:
        self.context.live.reporter.warn(text)
