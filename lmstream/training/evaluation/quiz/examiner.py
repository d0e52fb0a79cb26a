"""Has a model answer the everyday questions and a quiz, and sums its answers up."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.base.formats import SeedTag, to_json
from lmstream.base.progress import ProgressCallback
from lmstream.data.order import seed_for
from lmstream.data.texts.records import BadRecordError
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.generation import max_context
from lmstream.engine.tasks.prompter import Prompter, Reply, without_thought
from lmstream.run.records import Record
from lmstream.training.evaluation.quiz.everyday import SHORT_QUESTIONS
from lmstream.training.evaluation.quiz.matching import judge
from lmstream.training.evaluation.quiz.questions import Question

REPLY_TOKENS = 64
_MOST_REPLY_TOKENS = 256  # for a quiz with long references
# A question costs about as much as scoring so many tokens, so a sample takes as long as the evaluation set.
_TOKENS_A_QUESTION, _LEAST_SAMPLE = 512, 16
_WARN_FROM_DROP = 0.3  # in the share of replies that end; three of eight are no chance


@dataclass(frozen=True)
class Answer:
    """A model's reply beside the references. An everyday question has none, and is not judged."""

    question: str
    answer: str
    references: list[str]
    ended: bool
    correct: bool | None = None
    mentioned: bool | None = None

    @classmethod
    def of(cls, question: Question, reply: Reply) -> "Answer":
        if not question.references:
            return cls(question.text, reply.text.strip(), [], reply.ended)
        verdict = judge(question.text, without_thought(reply.text), reply.ended, question.references)
        return cls(question.text, reply.text.strip(), question.references, reply.ended, *verdict)


@dataclass(frozen=True)
class Exam:
    """All the answers that a model gave at one time."""

    everyday: list[Answer]
    quiz: list[Answer]  # in the file's order
    sample: list[Answer]  # those of the quiz that every evaluation asks
    total: int  # the number of questions in the file

    def answers(self) -> list[Record]:
        return list(map(asdict, [*self.quiz, *self.everyday]))

    def figures(self, base: Record | None = None) -> Record:
        """The `quiz` field of an evaluation record. `base` is that of the base model.

        Without a quiz, its figures are those of the everyday questions.
        """
        known = [each for each in (base, base and base["everyday"], base and base["sample"]) if each]
        summary = partial(_summary, known=known)
        return summary(self.quiz or self.everyday) | {
            "total": self.total,
            "sample": summary(self.sample) if len(self.sample) < len(self.quiz) else None,
            "everyday": summary(self.everyday) if self.everyday else None,
        }


class Examiner:
    """Asks a model with a chat template the everyday questions, and any model the quiz."""

    def __init__(
        self, prompter: Prompter, quiz: Sequence[Question], seed: int = 0, eval_tokens: int | None = None
    ) -> None:
        """The sample of the quiz grows with `eval_tokens`, the size of the run's evaluation set."""
        self._prompter = prompter
        self._quiz = quiz
        self._contexts = [context_of(prompter, each) for each in quiz]
        size = None if eval_tokens is None else max(_LEAST_SAMPLE, eval_tokens // _TOKENS_A_QUESTION)
        order = sorted(range(len(quiz)), key=lambda row: seed_for(SeedTag.EVAL_SET, seed, quiz[row].text))
        self._sample = sorted(order[:size])
        shortest = (min(each.references, key=len) for each in quiz)
        needed = 2 * max((len(prompter.spec.tokenizer.plain_ids(each)) for each in shortest), default=0)
        self._tokens = max(REPLY_TOKENS, min(needed, _MOST_REPLY_TOKENS))

    def __bool__(self) -> bool:
        return bool(self._prompter.template or self._quiz)

    def warning(self) -> str | None:
        positions = self._prompter.spec.positions
        room = max_context(self._tokens, positions) if positions else math.inf
        if not (number := sum(len(each) > room for each in self._contexts)):
            return None
        questions = phrases.count(number, "question")
        return (
            f"eval.quiz: the model sees only the last {room:,} tokens of {questions}, to have room to reply"
        )

    def examine(
        self,
        engine: Engine,
        on_progress: ProgressCallback,
        whole: bool = True,
        everyday: Sequence[Reply] | None = None,
    ) -> Exam:
        """Raises PassFailedError if the model cannot write. `everyday` are its replies, if they are known."""
        questions = list(map(Question.of, SHORT_QUESTIONS)) if self._prompter.template else []
        if everyday is None:
            everyday = ask(engine, self._prompter, questions, partial(on_progress, "testing the replies"))
        others = sorted(set(range(len(self._quiz))) - set(self._sample)) if whole else []
        answers: dict[int, Answer] = {}
        for rows in (self._sample, others):  # apart, as the rows of a batch round each other in bf16
            contexts, show = [self._contexts[row] for row in rows], partial(on_progress, "asking the quiz")
            written = engine.reply(contexts, self._tokens, self._prompter.stop_ids, show)
            for row, ids in zip(rows, written, strict=True):
                answers[row] = Answer.of(self._quiz[row], self._prompter.reply(ids))
        return Exam(
            list(map(Answer.of, questions, everyday)),
            [answers[row] for row in sorted(answers)],
            [answers[row] for row in self._sample],
            len(self._quiz),
        )


def ask(
    engine: Engine, prompter: Prompter, questions: Sequence[Question], show: Callable[[float], None]
) -> list[Reply]:
    contexts = [context_of(prompter, each) for each in questions]
    return list(map(prompter.reply, engine.reply(contexts, REPLY_TOKENS, prompter.stop_ids, show)))


def context_of(prompter: Prompter, question: Question) -> list[int]:
    try:
        return prompter.context(question.messages)
    except BadRecordError as error:
        raise InputError(
            f'the question "{phrases.beginning(question.text, 60)}" cannot be asked: {error.advice}',
            "change it in eval.quiz",
        ) from None


def base_figures(first_evaluation: Record | None) -> Record | None:
    """The `quiz` field of a run's first evaluation, if that was of the base model."""
    return first_evaluation.get("quiz") if first_evaluation and not first_evaluation["step"] else None


def describe_endless_replies(figures: Record) -> str | None:
    """Says so if far fewer replies end than the base model's did, to either kind of question."""
    for part in filter(None, (figures["everyday"], figures["everyday"] and (figures["sample"] or figures))):
        if part["base_ended"] is not None and part["base_ended"] - part["ended"] >= _WARN_FROM_DROP:
            now, before = (round(part[name] * part["questions"]) for name in ("ended", "base_ended"))
            return (
                f"the model no longer stops talking: {now:,} of {part['questions']:,} replies end,"
                f" and {before:,} of the base model's did"
            )
    return None


def chance_of_difference(pairs: Sequence[tuple[bool, bool]]) -> float:
    """How often two equally good models would differ as much on the same questions: McNemar's exact test."""
    gained = sum(second > first for first, second in pairs)
    lost = sum(second < first for first, second in pairs)
    ways = sum(math.comb(gained + lost, number) for number in range(min(gained, lost) + 1))
    return min(1.0, 2 * ways / (1 << (gained + lost)))


def _summary(answers: Sequence[Answer], known: Sequence[Record]) -> Record:
    """The base model's figures are taken from the one of `known` that is on the same questions."""
    digest = hashlib.sha256(to_json([(each.question, each.references) for each in answers]).encode())
    figures: Record = {"questions": len(answers), "digest": digest.hexdigest()[:16]}
    for name in ("correct", "mentioned", "ended"):
        values = [getattr(each, name) for each in answers]
        figures[name] = None if None in values else sum(values) / len(values)
    base = next((each for each in known if each["digest"] == figures["digest"]), {})
    return figures | {"base_correct": base.get("correct"), "base_ended": base.get("ended")}
