"""Runs the evaluations of a training run, and records them."""

import math
import time
from dataclasses import asdict, replace

from lmstream.base.config.sources import DOCUMENTS, kinds_in
from lmstream.base.errors import PassFailedError
from lmstream.data.shard import tokens_in
from lmstream.engine.tasks.prompter import Prompter
from lmstream.run.describe import describe_evaluation
from lmstream.run.records import AnswersRecord, EvalRecord, Record, add_changes, as_record
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.mix import set_weights
from lmstream.training.evaluation.quiz.everyday import SHORT_QUESTIONS
from lmstream.training.evaluation.quiz.examiner import Exam, Examiner, base_figures, describe_endless_replies
from lmstream.training.evaluation.quiz.questions import Question, stored_quiz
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
        config = self.state.journal.config
        self._prompter = Prompter.of(self._engine.objective, config.model.chats is True)
        quiz = self._read_quiz() if config.eval.quiz and self._engine.objective.stop_ids else []
        self._examiner = Examiner(self._prompter, quiz, config.seed, tokens_in(self._eval_set.arrays))
        if warning := self._examiner.warning():
            self._reporter.warn(warning)
        if quiz and not self._eval_set and config.eval.blocks:
            self._reporter.warn("the run has no text to evaluate on, so only `lmstream eval` asks eval.quiz")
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
            first = self._log.first_evaluation
            retain = self._retain_set.score(evaluator, self._prompter, first) if self._retain_set else None
            exam = self._examine(step)
            quiz = exam.figures(base_figures(first) if step else exam.figures()) if exam else None
            record = as_record(replace(result, retain=retain, quiz=quiz, seconds=time.monotonic() - started))
            add_changes(record, self._log.first_evaluation or record)
            if exam and exam.quiz:
                self._log.add(as_record(AnswersRecord(step, exam.answers(), time.time())))
            self._log.add(record)
            with reporter.updating() as status:
                status.evaluation = record
                status.first_evaluation = self._log.first_evaluation
        reporter.info(f"step {step:,}: evaluation {describe_evaluation(record)}")
        self._warn_if_worse(step)
        if quiz:
            self._warn_if_endless(quiz)
        if self._retain_set and retain:
            first, vocabulary = self._log.first_evaluation or record, self._engine.task.spec.tokenizer.size
            reporter.set_warning("forgetting", self._retain_set.warning(record, first, vocabulary))
        self.context.report_evaluation(record)

    def _read_quiz(self) -> list[Question]:
        run, dist = self.context.live.directory, self._engine.dist
        with dist.sync_errors():
            stored = list(map(asdict, stored_quiz(run))) if dist.is_main else []
        return [Question(**each) for each in dist.broadcast(stored)]

    def _examine(self, step: int) -> Exam | None:
        """A model that cannot write is only a warning."""
        if not self._examiner:
            return None
        retained = self._retain_set
        is_base = not step and retained and retained.questions and not retained.base
        known = retained.replies[: len(SHORT_QUESTIONS)] if retained and is_base else None
        try:
            return self._examiner.examine(self._engine, self._reporter.progress, self.state.finished, known)
        except PassFailedError as error:
            self._reporter.warn(f"the replies are not tested at step {step:,}: {error}", topic="quiz")
            return None

    def _warn_if_endless(self, quiz: Record) -> None:
        config = self.state.journal.config
        if DOCUMENTS not in kinds_in(config.task, config.data.train):
            remedy = "unless it is meant to reply at length, lower train.lr"
        elif config.has_conversations:  # data.replay would add running text
            remedy = "train again with more weight on the conversations, or a lower train.lr"
        elif config.data.replay:
            remedy = "train again with more data.replay, or a lower train.lr"
        else:
            remedy = "to keep it a chat model, train again with data.replay=auto"
        endless = describe_endless_replies(quiz)
        self._reporter.set_warning("endless", endless and f"{endless}; {remedy}", alert="endless replies")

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
