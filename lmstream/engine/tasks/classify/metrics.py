"""The metrics of classification and regression."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.data.shard import Arrays
from lmstream.engine.tasks.objective import Metric

_MAX_CONFUSION_LABELS = 100  # labels; the confusion matrix is logged at every evaluation


class ClassificationMetric(Metric):
    """Computes accuracy, macro F1, Matthews correlation and the confusion matrix."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = list(labels)
        self._pairs: Counter[tuple[int, int]] = Counter()  # counts of (true, predicted) labels

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        self._pairs.update(zip(blocks["labels"].tolist(), outputs["prediction"].tolist(), strict=True))

    def compute(self) -> dict[str, Any]:
        classes = range(len(self._labels))
        true, predicted, correct = np.zeros((3, len(classes)))
        for (truth, prediction), count in self._pairs.items():
            true[truth] += count
            predicted[prediction] += count
            correct[truth] += count * (truth == prediction)
        total = true.sum()
        # A class that neither occurs nor is predicted has no F1, and does not lower the mean.
        f1 = {
            self._labels[each]: float(2 * correct[each] / (true[each] + predicted[each]))
            for each in classes
            if true[each] + predicted[each]
        }
        denominator = math.sqrt((total**2 - predicted @ predicted) * (total**2 - true @ true))
        matthews = (correct.sum() * total - true @ predicted) / denominator if denominator else 0.0
        is_small = len(classes) <= _MAX_CONFUSION_LABELS
        confusion = [[self._pairs[row, each] for each in classes] for row in classes] if is_small else None
        return {
            "accuracy": float(correct.sum() / total),
            "f1": sum(f1.values()) / len(f1),
            "matthews": float(np.clip(matthews, -1, 1)),
            "f1_per_class": f1,
            "labels": self._labels,
            "confusion": confusion,
        }


class RegressionMetric(Metric):
    """Computes Pearson and Spearman correlation. Ranking needs every value, so all of them are kept."""

    def __init__(self) -> None:
        self._parts: list[NDArray[np.float64]] = []

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        self._parts.append(np.array([blocks["labels"], outputs["prediction"]], np.float64))

    def compute(self) -> dict[str, Any]:
        true, pred = np.hstack(self._parts)
        return {"pearson": _correlation(true, pred), "spearman": _correlation(_ranks(true), _ranks(pred))}


def _correlation(one: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) > 0 and np.ptp(other) > 0 else math.nan


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns the rank of each value. Equal values share the mean of their ranks."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[which])
