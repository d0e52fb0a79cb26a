"""Runs the evaluations of a training run, and records them."""

import math
import time
from dataclasses import replace

from lmstream.run.describe import describe_evaluation
from lmstream.run.records import EvalRecord, add_changes, as_record
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import set_weights
from lmstream.training.evaluation.run_score import score_sets
from lmstream.training.loop.cadence import Cadence
from lmstream.training.loop.hook import Hook, HookContext
from lmstream.training.loop.loss_health import spike_margin


class EvalRunner(Hook):
    """Evaluates on the cadence of eval.every, and writes the results to the metrics and the status."""

    def __init__(self, context: HookContext) -> None:
        super().__init__(context)
        self._engine = context.engine
        self._log = context.metrics.metrics_log
        self._reporter = context.live.reporter
        self._eval_set = context.eval_set
        self._retain_set = context.retain_set
        last = context.last_records.get("eval", {})
        self._cadence = Cadence("off", context.engine.dist.clock, last.get("step"), last.get("seconds", 0))
        self._log.recover_from_status(self._reporter.status)
        with self._reporter.updating() as status:
            status.evaluation = self._log.last.get("eval")
            status.first_evaluation = self._log.first_evaluation

    def after_divergence_check(self) -> None:
        self._cadence.every = self.state.config.eval.every if self._eval_set else "off"
        if self._cadence.due(self.state.step, self.state.finished):
            self._cadence.run(self.state.step, self.evaluate)

    def before_time_limit(self) -> None:
        if self._cadence.due(self.state.step, final=True):
            self.evaluate(self.state.step)

    def evaluate(self, step: int) -> None:
        config, reporter = self.state.journal.config, self._reporter
        train_micro_batch = min(config.train.micro_batch, config.train.batch_size)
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
        self.context.report_evaluation(record)

    def _score(self, evaluator: Evaluator, step: int) -> EvalRecord:
        first = self._eval_set
        is_whole = first.scores_whole and self.state.finished
        widest = first.final() if is_whole else first.at(self._windows_reached())
        return score_sets(evaluator, widest, first, step, set_weights(self.state.journal))

    def _windows_reached(self) -> dict[str, float]:
        """By the position and not by what is stored, so that a restart scores the same blocks."""
        position, names = self.state.position, self._eval_set.sizes
        if self.state.plan:
            return {}
        places = zip(names, position.places, strict=False)
        reached = {name: math.inf if place.epoch else place.window for name, place in places}
        return dict.fromkeys(names, 0.0) | reached

    def _keep_micro_batch(self, smaller: int) -> None:
        if not self._engine.held_at_failure():  # if another program was the cause, it may be gone next time
            self.context.oom_retry.change_setting("eval.micro_batch", smaller)

    def _warn_if_worse(self, step: int) -> None:
        """Catches a slow climb. It never rolls back, as the clock decides when evaluations happen."""
        losses = self._log.losses
        loss, best = losses.get(step, 0.0), min(losses.values(), default=0.0)
        or_export = "" if best == losses.get(0) else ", or export --best"  # the base model is no checkpoint
        worse = f"the evaluation loss has risen from {best:.3f} to {loss:.3f}: lower train.lr{or_export}"
        is_worse = loss > best + spike_margin(best)
        self._reporter.set_warning("worse", worse if is_worse else None, alert="worse evaluation")
