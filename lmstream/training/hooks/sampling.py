"""Has the model write text samples during a run, and records them."""

import time
from functools import cached_property, partial

from lmstream.base import phrases
from lmstream.base.errors import PassFailedError
from lmstream.base.key_scan import mask_keys
from lmstream.run.records import SampleRecord, as_record
from lmstream.training.loop.cadence import Cadence
from lmstream.training.loop.hook import Hook, HookContext


class Sampler(Hook):
    """Samples on the cadence of sample.every. A sample that fails is only a warning."""

    def __init__(self, context: HookContext) -> None:
        super().__init__(context)
        self._engine = context.engine
        self._reporter = context.live.reporter
        last = context.last_records.get("sample", {})
        self._cadence = Cadence("off", context.engine.dist.clock, last.get("step"))

    def after_divergence_check(self) -> None:
        self._cadence.every = self.state.config.sample.every
        if self._cadence.due(self.state.step, self.state.finished):
            self._cadence.run(self.state.step, self.sample)

    def sample(self, step: int) -> None:
        started = time.monotonic()
        prompts = self.state.journal.config.sample.prompts or self._own_prompts
        try:
            with self._reporter.timing("samples"), self._engine.dist.sync_errors():
                texts = self._generate(prompts)
        except PassFailedError as error:
            self._engine.parallel.zero_grad()
            self._reporter.warn(f"no text sample at step {step:,}: {error}", topic="sample")
        else:
            # Prompts come from the corpus, and a model may recite it.
            record = SampleRecord(step, [*map(mask_keys, prompts)], [*map(mask_keys, texts)], time.time())
            self.context.metrics.metrics_log.add(as_record(record))
            self._reporter.info(f"step {step:,}: wrote {phrases.count(len(texts), 'sample')} to sample.txt")
        self.context.live.time_limit.sample_seconds = time.monotonic() - started

    @cached_property
    def _own_prompts(self) -> list[str]:
        eval_set = self.context.eval_set
        return self._engine.task.presenter.prompts(eval_set.arrays if eval_set else None)

    def _generate(self, prompts: list[str]) -> list[str]:
        engine, config = self._engine, self.state.journal.config
        if not (engine.dist.is_main or engine.parallel.shards > 1):
            return []
        try:
            show = partial(self._reporter.progress, "sampling")
            return engine.generate(prompts, config.sample.tokens, config.seed, show)
        except Exception as error:  # `generate` has many ways to fail, and none of them should end a run
            if engine.dist.raised_on_all_ranks(error):
                raise
            raise PassFailedError(phrases.first_line(error)) from None
