"""Asks a trained model the questions outside training, as its run's last evaluation did."""

from dataclasses import dataclass
from typing import Self

from lmstream.base import phrases
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import CONVERSATIONS, kinds_in
from lmstream.base.errors import InputError, PassFailedError
from lmstream.base.run_directory import RunDirectory
from lmstream.data.shard import tokens_in
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.prompter import Prompter
from lmstream.run.console import Console
from lmstream.run.records import Record, RecordFile
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.quiz.examiner import Exam, Examiner, base_figures
from lmstream.training.evaluation.quiz.questions import Question, open_quiz
from lmstream.training.evaluation.retain import RetainSet


@dataclass(frozen=True)
class RunQuestions:
    """A quiz, with what a run knows of its base model. All but the quiz are empty outside a run."""

    quiz: list[Question]
    seed: int
    eval_tokens: int | None = None
    retain_set: RetainSet | None = None
    first_evaluation: Record | None = None

    @classmethod
    def of(cls, config: Config, run: RunDirectory | None, console: Console) -> Self:
        quiz = open_quiz(config.eval.quiz, run, console.warn)
        if not run:
            return cls(quiz, config.seed)
        first = next((each for each in RecordFile(run.metrics).up_to(0) if each["kind"] == "eval"), None)
        eval_tokens = tokens_in(EvaluationSet.read(run.evaluation_set).arrays)
        return cls(quiz, config.seed, eval_tokens, RetainSet.read(run.retain_set), first)

    def examine(self, engine: Engine, prompter: Prompter, console: Console) -> Exam | None:
        """Returns None if there is nothing to ask. A model that cannot write fails only a quiz."""
        if not (engine.objective.stop_ids and (prompter.template or self.quiz)):
            return None
        examiner = Examiner(prompter, self.quiz, self.seed, self.eval_tokens)
        if warning := examiner.warning():
            console.warn(warning)
        try:
            return examiner.examine(engine, console.progress)
        except PassFailedError as error:
            if self.quiz:
                raise InputError(
                    f"the model cannot answer eval.quiz: {error}", "set eval.quiz=null"
                ) from None
            console.warn(f"the replies are not tested: {error}")
            return None

    def figures(self, exam: Exam) -> Record:
        return exam.figures(base_figures(self.first_evaluation))

    def forgetting(self, evaluator: Evaluator, prompter: Prompter) -> Record | None:
        """Needs the base model's own score, which the run's first evaluation has."""
        first = self.first_evaluation
        if not (self.retain_set and first and first.get("retain") and evaluator.engine.objective.stop_ids):
            return None
        return self.retain_set.score(evaluator, prompter, first)


def prompter_for(objective: Objective, config: Config, console: Console) -> Prompter:
    """A model that has not been probed is taken to chat if it has a template that works."""
    chats = CONVERSATIONS in kinds_in(config.task, config.data.train) or config.model.chats is not False
    try:
        return Prompter.of(objective, chats and bool(objective.stop_ids))
    except InputError as error:
        console.warn(f"the model is asked without its chat template: {phrases.first_line(error)}")
        return Prompter.of(objective, chats=False)
