"""Looks at the model during a run: evaluations and text samples."""

import time
from collections.abc import Mapping

from lmstream import phrases
from lmstream.config.schema import resolved_int
from lmstream.engine.engine import Engine
from lmstream.errors import PassFailedError
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.evaluation.evaluator import Evaluator
from lmstream.evaluation.samples import generate_samples
from lmstream.run.journal import Journal
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import SampleRecord, add_changes, as_record
from lmstream.run.report import describe_evaluation
from lmstream.run.reporter import StatusReporter
from lmstream.training.loss_health import spike_margin
from lmstream.training.oom_retry import OomRetry


class EvalRunner:
    def __init__(
        self,
        engine: Engine,
        evaluation_set: EvaluationSet,
        journal: Journal,
        shrinker: OomRetry,
        metrics_log: MetricsLog,
        reporter: StatusReporter,
    ) -> None:
        self._engine = engine
        self._sets = evaluation_set.named()
        self._journal = journal
        self._shrinker = shrinker
        self._metrics_log = metrics_log
        self._reporter = reporter
        self._prompts = journal.config.sample.prompts or engine.task.prompts(
            evaluation_set.arrays if evaluation_set else None
        )
        metrics_log.recall(reporter.status)
        reporter.update(
            evaluation=metrics_log.last.get("eval"), first_evaluation=metrics_log.first_evaluation
        )

    @property
    def losses(self) -> Mapping[int, float]:
        """Of the evaluations so far, by step."""
        return self._metrics_log.losses

    def evaluate(self, step: int) -> None:
        config = self._journal.config
        micro_batch = config.eval.micro_batch or min(
            resolved_int(config.train.micro_batch), config.train.batch_size
        )
        with self._reporter.in_state("evaluating", "evaluation"):
            evaluator = Evaluator(self._engine, micro_batch, self._reporter.progress, self._shrunk)
            record = as_record(evaluator.evaluate(self._sets, step))
            add_changes(record, self._metrics_log.first_evaluation or record)
            self._metrics_log.add(record)
            self._reporter.update(evaluation=record, first_evaluation=self._metrics_log.first_evaluation)
        self._reporter.info(f"step {step:,}: evaluation {describe_evaluation(record)}")
        self._compare(step)

    def sample(self, step: int) -> None:
        started = time.monotonic()
        try:
            with self._reporter.timing("samples"), self._engine.dist.sync_errors():
                texts = self._write_samples()
        except PassFailedError as error:
            self._engine.parallel.zero_grad()
            self._reporter.warn(f"no text sample at step {step:,}: {error}", topic="sample")
        else:
            self._metrics_log.add(as_record(SampleRecord(step, self._prompts, texts, time.time())))
            self._reporter.info(f"step {step:,}: wrote {phrases.count(len(texts), 'sample')} to sample.txt")
        self._reporter.time_limit.sample_seconds = time.monotonic() - started

    def _shrunk(self, micro_batch: int) -> None:
        if not self._engine.held_at_failure():  # otherwise the next evaluation may well have room again
            self._shrinker.remember("eval.micro_batch", micro_batch)

    def _write_samples(self) -> list[str]:
        engine, config = self._engine, self._journal.config
        if not (engine.dist.is_main or engine.parallel.shards > 1):
            return []
        try:
            return generate_samples(
                engine, self._prompts, config.sample.tokens, config.seed, self._reporter.progress
            )
        except Exception as error:  # `generate` has many ways to fail, and none is worth a run
            if engine.dist.raised_on_all_ranks(error):
                raise
            raise PassFailedError(phrases.first_line(error)) from None

    def _compare(self, step: int) -> None:
        """Catches a slow climb, which the losses of steps do not show. It only warns: the clock led here."""
        losses = self._metrics_log.losses
        loss, best = losses.get(step, 0.0), min(losses.values(), default=0.0)
        or_export = "" if best == losses.get(0) else ", or export --best"  # the base model is no checkpoint
        worse = f"the evaluation loss has risen from {best:.3f} to {loss:.3f}: lower train.lr{or_export}"
        self._reporter.set_warning(
            "worse", worse if loss > best + spike_margin(best) else None, "worse evaluation"
        )
