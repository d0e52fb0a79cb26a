"""Which labels a classifier has, and which of them a record's label is."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

from lmstream import phrases
from lmstream.corpus.fields import as_number
from lmstream.corpus.labelled import spelling_of
from lmstream.errors import InputError

Labels = list[str] | Literal["regression"]

REGRESSION: Literal["regression"] = "regression"
_FEW_LABELS = 20
_NEARLY_ALL = 0.95


class LabelIds:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def __call__(self, label: str) -> int | None:
        return self._ids.get(label, self._ids.get(label.casefold()))

    @cached_property
    def _ids(self) -> dict[str, int]:
        """A label is a name, in any case; or, where the names are words, the place of one."""
        numbered = list(enumerate(self._names))
        are_words = all(as_number(name) is None for name in self._names)
        return (
            {str(number): number for number, _ in numbered if are_words}
            | {spelling_of(name).casefold(): number for number, name in numbered}
            | {name: number for number, name in numbered}
        )


def labels_of_head(config: Any) -> Labels:
    if getattr(config, "problem_type", None) == "multi_label_classification":
        raise InputError(
            "this model gives each text several labels, and task=classify gives it one",
            "set data.labels to train a new head",
        )
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    return names if len(names) > 1 else REGRESSION


def choose_labels(seen: Sequence[str], head: Labels | None, corpus: str) -> Labels:
    """The model's own if they cover those `seen` in the records; otherwise those, for a new head."""
    # Of spellings that differ only in case, the commonest.
    distinct = list({label.casefold(): label for label, _ in reversed(Counter(seen).most_common())}.values())
    numbers = {label: number for label in distinct if (number := as_number(label)) is not None}
    if head and head != REGRESSION and _suits(head, distinct):
        return head
    if sum(label in numbers for label in seen) > _NEARLY_ALL * len(seen):
        if head == REGRESSION or not all(number.is_integer() for number in numbers.values()):
            return REGRESSION
        distinct = list(numbers)  # a stray word is a mistake to be told of, and no class
    labels = sorted(distinct, key=lambda label: (label not in numbers, numbers.get(label, 0), label))
    shown = ", ".join(label[:40] for label in phrases.first_few(labels))
    if len(labels) < 2:
        raise InputError(
            f"every one of {phrases.count(len(seen), 'record')} read from {corpus} has the label {shown}",
            "check data.label_field; if the file is sorted by label, shuffle it and list them in data.labels",
        )
    if len(labels) > max(_FEW_LABELS, len(seen) // 2):
        raise InputError(
            f"{len(seen):,} records of {corpus} have {len(labels):,} different labels: {shown}",
            "check data.label_field; set data.labels=regression for measurements, or list the labels there",
        )
    return labels


def _suits(head: list[str], labels: Sequence[str]) -> bool:
    """Places must reach both its ends: the 1 of a file of 0 and 1 is not the "neutral" of three labels."""
    places = set(map(LabelIds(head), labels))
    by_place = all(as_number(name) is None for name in head) and all(map(str.isdecimal, labels))
    return None not in places and (not by_place or {0, len(head) - 1} <= places)
