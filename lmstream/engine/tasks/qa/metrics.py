"""Exact match and F1, as SQuAD defines them (Rajpurkar et al. 2016 and 2018)."""

import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lmstream.data.documents.scripts import find_words, is_unspaced
from lmstream.data.shard import Arrays, record_ranges
from lmstream.engine.tasks.objective import Metric

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def squad_scores(prediction: str, answers: Sequence[str], question: str = "") -> tuple[float, float]:
    """Returns exact match and F1, each against its best answer. No answers count as one empty answer.

    The question's script decides what a word is, so a Chinese name in an English set is scored as in SQuAD.
    """
    split = _unspaced_words if is_unspaced(question) else _words
    predicted = split(prediction)
    truths = [words for each in answers if (words := split(each))] or [[]]
    return float(predicted in truths), max(_f1(predicted, truth) for truth in truths)


class SquadMetric(Metric):
    """Computes exact match and F1 over the questions of an evaluation."""

    def __init__(self, predict: Callable[[Arrays, Arrays, range], str]) -> None:
        """`predict(blocks, outputs, rows)` returns the predicted answer to the question in those rows."""
        self._predict = predict
        self._questions: Counter[bool] = Counter()  # by whether they have an answer
        self._sums = {"exact_match": {True: 0.0, False: 0.0}, "f1": {True: 0.0, False: 0.0}}

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        for rows in record_ranges(blocks):
            note = json.loads(blocks["notes"][rows[0]])
            answers = note["answers"]
            self._questions[bool(answers)] += 1
            scores = squad_scores(self._predict(blocks, outputs, rows), answers, note["question"])
            for sums, score in zip(self._sums.values(), scores, strict=True):
                sums[bool(answers)] += score

    def compute(self) -> dict[str, Any]:
        count = self._questions.total()
        metrics = {name: sum(sums.values()) / count for name, sums in self._sums.items()}
        if len(self._questions) > 1:
            metrics["f1_answerable"] = self._sums["f1"][True] / self._questions[True]
            metrics["f1_unanswerable"] = self._sums["f1"][False] / self._questions[False]
        return metrics | {"questions": count}


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _unspaced_words(text: str) -> list[str]:
    """These scripts have punctuation of their own, which SQuAD's rule would keep."""
    kept = "".join(each for each in text if unicodedata.category(each)[0] != "P")
    return [word[0] for part in _words(kept) for word in find_words(part)]


def _f1(predicted: list[str], truth: list[str]) -> float:
    if not (predicted and truth):
        return float(predicted == truth)
    return 2 * (Counter(predicted) & Counter(truth)).total() / (len(predicted) + len(truth))
