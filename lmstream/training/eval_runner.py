"""Runs the evaluations and text samples of a training run, and records them."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from lmstream import phrases
from lmstream.config.schema import resolved_int
from lmstream.engine.engine import Engine
from lmstream.errors import PassFailedError
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.evaluation.evaluator import Evaluator
from lmstream.evaluation.mix import set_weights
from lmstream.evaluation.retain import RetainSet
from lmstream.evaluation.run_score import score_sets
from lmstream.run.describe import describe_evaluation
from lmstream.run.live import LiveRun
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import EvalRecord, SampleRecord, add_changes, as_record
from lmstream.training.loss_health import spike_margin
from lmstream.training.oom_retry import OomRetry
from lmstream.training.state import TrainState


class EvalRunner:
    """Evaluates and samples from the model between steps, and writes the results to metrics and status."""

    def __init__(
        self,
        engine: Engine,
        eval_set: EvaluationSet,
        retain_set: RetainSet | None,
        state: TrainState,
        oom_retry: OomRetry,
        metrics_log: MetricsLog,
        live: LiveRun,
    ) -> None:
        self._engine, self._oom_retry, self._log = engine, oom_retry, metrics_log
        self._reporter, self._time_limit = live.reporter, live.time_limit
        self._state, self._journal = state, state.journal
        self._eval_set = eval_set
        self._retain_set = retain_set
        self._own_prompts = cache(partial(engine.task.prompts, eval_set.arrays if eval_set else None))
        metrics_log.recover_from_status(live.reporter.status)
        with live.reporter.updating() as status:
            status.evaluation = self._log.last.get("eval")
            status.first_evaluation = self._log.first_evaluation

    @property
    def losses(self) -> Mapping[int, float]:
        """The evaluation losses so far, by step."""
        return self._log.losses

    def evaluate(self, step: int) -> None:
        config, reporter = self._journal.config, self._reporter
        train_micro_batch = min(resolved_int(config.train.micro_batch), resolved_int(config.train.batch_size))
        micro_batch = config.eval.micro_batch or train_micro_batch
        with reporter.in_state("evaluating", "evaluation"):
            evaluator = Evaluator(self._engine, micro_batch, reporter.progress, self._keep_micro_batch)
            started, result = time.monotonic(), self._score(evaluator, step)
            retain = (
                self._retain_set.score(evaluator, self._log.first_evaluation) if self._retain_set else None
            )
            record = as_record(replace(result, retain=retain, seconds=time.monotonic() - started))
            add_changes(record, self._log.first_evaluation or record)
            self._log.add(record)
            with reporter.updating() as status:
                status.evaluation = record
                status.first_evaluation = self._log.first_evaluation
        reporter.info(f"step {step:,}: evaluation {describe_evaluation(record)}")
        self._warn_if_worse(step)
        if self._retain_set:
            first, vocabulary = self._log.first_evaluation or record, self._engine.task.spec.tokenizer.size
            reporter.set_warning("forgetting", self._retain_set.warning(record, first, vocabulary))

    def sample(self, step: int) -> None:
        started, prompts = time.monotonic(), self._journal.config.sample.prompts or self._own_prompts()
        try:
            with self._reporter.timing("samples"), self._engine.dist.sync_errors():
                texts = self._generate(prompts)
        except PassFailedError as error:
            self._engine.parallel.zero_grad()
            self._reporter.warn(f"no text sample at step {step:,}: {error}", topic="sample")
        else:
            self._log.add(as_record(SampleRecord(step, prompts, texts, time.time())))
            self._reporter.info(f"step {step:,}: wrote {phrases.count(len(texts), 'sample')} to sample.txt")
        self._time_limit.sample_seconds = time.monotonic() - started

    def _score(self, evaluator: Evaluator, step: int) -> EvalRecord:
        first = self._eval_set
        is_whole = first.scores_whole and self._state.finished
        widest = first.final() if is_whole else first.at(self._windows_reached())
        return score_sets(evaluator, widest, first, step, set_weights(self._journal))

    def _windows_reached(self) -> dict[str, float]:
        """By the position and not by what is stored, so that a restart scores the same blocks."""
        position, names = self._state.position, self._eval_set.sizes
        if self._state.plan:
            return {}
        places = zip(names, position.places, strict=False)
        reached = {name: math.inf if place.epoch else place.window for name, place in places}
        return dict.fromkeys(names, 0.0) | reached

    def _keep_micro_batch(self, smaller: int) -> None:
        if not self._engine.held_at_failure():  # if another program was the cause, it may be gone next time
            self._oom_retry.change_setting("eval.micro_batch", smaller)

    def _generate(self, prompts: list[str]) -> list[str]:
        engine, config = self._engine, self._journal.config
        if not (engine.dist.is_main or engine.parallel.shards > 1):
            return []
        try:
            show = partial(self._reporter.progress, "sampling")
            return engine.generate(prompts, config.sample.tokens, config.seed, show)
        except Exception as error:  # `generate` has many ways to fail, and none of them should end a run
            if engine.dist.raised_on_all_ranks(error):
                raise
            raise PassFailedError(phrases.first_line(error)) from None

    def _warn_if_worse(self, step: int) -> None:
        """Catches a slow climb. It never rolls back, as the clock decides when evaluations happen."""
        losses = self._log.losses
        loss, best = losses.get(step, 0.0), min(losses.values(), default=0.0)
        or_export = "" if best == losses.get(0) else ", or export --best"  # the base model is no checkpoint
        worse = f"the evaluation loss has risen from {best:.3f} to {loss:.3f}: lower train.lr{or_export}"
        is_worse = loss > best + spike_margin(best)
        self._reporter.set_warning("worse", worse if is_worse else None, alert="worse evaluation")
