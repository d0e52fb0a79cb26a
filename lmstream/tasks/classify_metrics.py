"""How well labels and measurements are predicted."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.data.shard import Arrays
from lmstream.tasks.task import Metric

_LARGEST_MATRIX = 100  # labels; every evaluation writes it down


class ClassificationMetric(Metric):
    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = list(labels)
        self._pairs: Counter[tuple[int, int]] = Counter()  # the truth, and the prediction

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        self._pairs.update(zip(blocks["labels"].tolist(), outputs["prediction"].tolist(), strict=True))

    def compute(self) -> dict[str, Any]:
        classes = range(len(self._labels))
        true, predicted, right = np.zeros((3, len(classes)))
        for (truth, guess), number in self._pairs.items():
            true[truth] += number
            predicted[guess] += number
            right[truth] += number * (truth == guess)
        total = true.sum()
        # A class that neither occurs nor is predicted has no F1, and does not lower the mean.
        f1 = {
            self._labels[each]: float(2 * right[each] / (true[each] + predicted[each]))
            for each in classes
            if true[each] + predicted[each]
        }
        spread = math.sqrt((total**2 - predicted @ predicted) * (total**2 - true @ true))
        matthews = (right.sum() * total - true @ predicted) / spread if spread else 0.0
        is_small = len(classes) <= _LARGEST_MATRIX
        return {
            "accuracy": float(right.sum() / total),
            "f1": sum(f1.values()) / len(f1),
            "matthews": float(np.clip(matthews, -1, 1)),
            "f1_per_class": f1,
            "labels": self._labels,
            "confusion": [[self._pairs[row, each] for each in classes] for row in classes]
            if is_small
            else None,
        }


class RegressionMetric(Metric):
    """Ranks need every value, so this one keeps two numbers a record."""

    def __init__(self) -> None:
        self._parts: list[NDArray[np.float64]] = []

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        self._parts.append(np.array([blocks["labels"], outputs["prediction"]], np.float64))

    def compute(self) -> dict[str, Any]:
        truth, guess = np.hstack(self._parts)
        return {"pearson": _correlation(truth, guess), "spearman": _correlation(_ranks(truth), _ranks(guess))}


def _correlation(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) > 0 and np.ptp(other) > 0 else math.nan


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, which, numbers = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(numbers) - (numbers - 1) / 2)[which])
