"""Exact match and F1, as SQuAD defines them (Rajpurkar et al. 2016 and 2018)."""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lmstream.data.shard import Arrays
from lmstream.tasks.task import Metric

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def match(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Exact match and F1, each against the answer that suits it best. No answer is an empty one."""
    guess, truths = _words(prediction), [words for each in answers if (words := _words(each))] or [[]]
    return float(guess in truths), max(_f1(guess, truth) for truth in truths)


class SquadMetric(Metric):
    def __init__(self, answered: Callable[[Arrays, Arrays], Iterable[tuple[str, Sequence[str]]]]) -> None:
        """`answered` gives the prediction and the true answers of each question among some blocks."""
        self._answered = answered
        self._questions: Counter[bool] = Counter()  # by whether they have an answer
        self._sums = {"exact_match": {True: 0.0, False: 0.0}, "f1": {True: 0.0, False: 0.0}}

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        for prediction, answers in self._answered(blocks, outputs):
            self._questions[bool(answers)] += 1
            for sums, score in zip(self._sums.values(), match(prediction, answers), strict=True):
                sums[bool(answers)] += score

    def compute(self) -> dict[str, Any]:
        number = self._questions.total()
        figures = {name: sum(sums.values()) / number for name, sums in self._sums.items()}
        if len(self._questions) > 1:
            figures["f1_answerable"] = self._sums["f1"][True] / self._questions[True]
            figures["f1_unanswerable"] = self._sums["f1"][False] / self._questions[False]
        return figures | {"questions": number}


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(guess: list[str], truth: list[str]) -> float:
    if not (guess and truth):
        return float(guess == truth)
    return 2 * (Counter(guess) & Counter(truth)).total() / (len(guess) + len(truth))
