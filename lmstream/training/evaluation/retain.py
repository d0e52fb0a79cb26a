"""The retain set, on which every evaluation measures what the model has forgotten.

It is a little general text or, for a chat model, the base model's own replies. Text without a template says
nothing of chatting: a model that has unlearned to end a reply may score on it as well as before.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from lmstream.base import atomic
from lmstream.base.errors import PassFailedError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.progress import ProgressCallback
from lmstream.engine.engine import Engine
from lmstream.engine.tasks.prompter import Prompter, Reply
from lmstream.run.records import Record
from lmstream.training.evaluation.evaluator import Evaluator
from lmstream.training.evaluation.quiz.everyday import OPEN_QUESTIONS, SHORT_QUESTIONS
from lmstream.training.evaluation.quiz.examiner import ask, context_of
from lmstream.training.evaluation.quiz.questions import Question
from lmstream.training.evaluation.scores import Scores

WARN_FROM_RISE = 0.10
# A model finds its own greedy replies very likely, so a small change is a large share of their loss.
# After six facts, SmolLM2-135M-Instruct had lost 0.11 a token with replay, and 0.37 without.
_WARN_FROM_NATS = 0.25
_TOKENS_AN_OPEN_QUESTION = 4096  # of the evaluation set, as writing costs more than scoring
_NOISE = 0.97  # of the loss of a uniform guess; a model that is no better has nothing to forget


def general_passages() -> list[str]:
    """English of many kinds, which comes with lmstream. It is model-written, but not by the base model."""
    return Path(__file__).with_name("general_text.txt").read_text("utf-8").strip().split("\n\n")


@dataclass(frozen=True)
class RetainSet:
    """The passages, and the base model's figures if a new vocabulary or context has changed it."""

    passages: Sequence[str]
    base: Record | None = None
    questions: Sequence[str] = ()  # if the passages are replies, what each replies to
    ended: Sequence[bool] = ()  # and whether it ended

    @classmethod
    def of_replies(
        cls,
        base: Engine,
        is_other_model: bool,
        eval_tokens: int,
        on_progress: ProgressCallback,
        warn: Callable[[str], None],
    ) -> Self | None:
        """Has the base model reply. With `is_other_model`, the run does not begin with the same model."""
        prompter = Prompter.of(base.objective, chats=True)
        further = OPEN_QUESTIONS[: eval_tokens // _TOKENS_AN_OPEN_QUESTION]
        show, replies = partial(on_progress, "writing the retain set"), list[Reply]()
        try:
            for texts in (SHORT_QUESTIONS, further):  # the first in the batch that evaluations ask them in
                replies += ask(base, prompter, list(map(Question.of, texts)), show)
        except PassFailedError as error:
            warn(f"forgetting is not measured, as the base model cannot write ({error}): see eval.retain")
            return None
        passages, ended = [each.text for each in replies], [each.ended for each in replies]
        made = cls(passages, None, [*SHORT_QUESTIONS, *further], ended)
        if not is_other_model:
            return made
        evaluator = Evaluator(base, 1, on_progress, lambda _: None)
        return replace(made, base=made.scores(evaluator, prompter).figures())

    @property
    def replies(self) -> list[Reply]:
        return list(map(Reply, self.passages, self.ended))

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.exists():
            return None
        stored = read_document(path, RUN_FORMAT)
        return cls(stored["passages"], stored["base"], stored.get("questions", ()), stored.get("ended", ()))

    def write(self, path: Path) -> None:
        atomic.write_file(path, to_json({"format": RUN_FORMAT, **asdict(self)}, indent=2) + "\n")

    def scores(self, evaluator: Evaluator, prompter: Prompter) -> Scores:
        """A reply is scored after its question, and with its end token, which counts as one byte."""
        if not self.questions:
            return Scores.on_passages(evaluator, self.passages, "measuring forgetting")
        contexts = [context_of(prompter, Question.of(each)) for each in self.questions]
        blocks = prompter.blocks(contexts, self.replies)
        sizes = [len(each.text.encode()) + each.ended for each in self.replies]
        return Scores.on_rows(evaluator, blocks, np.arange(len(sizes)), sizes, "measuring forgetting")

    def score(
        self, evaluator: Evaluator, prompter: Prompter, first_evaluation: Record | None
    ) -> Record | None:
        """The `retain` field of an evaluation record. Replies cannot be scored without a chat template."""
        if self.questions and not prompter.template:
            return None
        now = self.scores(evaluator, prompter).figures()
        first = (first_evaluation or {}).get("retain") or now
        base = (self.base or first)["bits_per_byte"]
        return now | {
            "change": None if first["loss"] is None else now["loss"] - first["loss"],
            "base_bits_per_byte": base,
            "rise": now["bits_per_byte"] / base - 1 if base else None,
            "replies": bool(self.questions),
        }

    def warning(self, evaluation: Record, first_evaluation: Record, vocabulary: int) -> str | None:
        rise, base = evaluation["retain"]["rise"], self.base or first_evaluation.get("retain") or {}
        if (rise or 0) < WARN_FROM_RISE or (base.get("loss") or 0) > _NOISE * math.log(vocabulary):
            return None
        if self.questions and evaluation["retain"]["loss"] * rise / (1 + rise) < _WARN_FROM_NATS:
            return None
        text = "the replies that it used to give" if self.questions else "general text"
        worse = f"bits per byte on {text} are {rise:.0%} above the base model's"
        if not evaluation["step"]:
            return (
                f"before any training, {worse}: model.context does that, and so does a new vocabulary,"
                " unless it is from `tokenizer train --extend`"
            )
        return f"the model is forgetting: its {worse}; if that matters, lower train.lr, or see data.replay"
