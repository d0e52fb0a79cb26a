"""Which labels a classifier has, and which of them a record's label is."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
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
_RECURRING = 5  # records of a label, on average
_STRAYS_A_FILE = 2  # a row of units, and a total
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LIST = re.compile(r"\d+(,\d+){2,}")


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


def decimal_commas(labels: Collection[str]) -> dict[str, str]:
    """Those that are numbers with a decimal comma, each with its usual spelling.

    None is, if each could as well be a number of thousands (1,250), or if some label is a list (1,2,5).
    """
    with_comma = [label for label in labels if "," in label]
    numbers = [label for label in with_comma if _DECIMAL_COMMA.fullmatch(label)]
    if all(map(_THOUSANDS.fullmatch, numbers)) or any(map(_LIST.fullmatch, with_comma)):
        return {}
    return {label: spelling_of(label.replace(",", ".")) for label in numbers}


def may_be_thousands(label: str) -> bool:
    return bool(_THOUSANDS.fullmatch(label))


def are_measurements(seen: Counter[str], files: int = 1) -> bool:
    """Whether they are numbers with fractions, and any words among them are mistakes to be told of."""
    numbers = _numbers_among(seen)
    words = seen.total() - sum(seen[label] for label in numbers)
    if all(number.is_integer() for number in numbers.values()) or 2 * words >= seen.total():
        return False
    few = words < (1 - _NEARLY_ALL) * seen.total() or words <= _STRAYS_A_FILE * min(files, len(numbers) // 2)
    # Codes such as 2.1 recur, and may have a class "other" beside them.
    return few or len(numbers) > max(_FEW_LABELS, (seen.total() - words) // _RECURRING)


def words_among_fractions(labels: Sequence[str]) -> list[str]:
    """Where there are so many numbers that the classes may be measurements, and the words gaps in them."""
    numbers = _numbers_among(labels)
    if len(numbers) <= _FEW_LABELS or all(number.is_integer() for number in numbers.values()):
        return []
    return [label for label in labels if label not in numbers]


def _numbers_among(labels: Iterable[str]) -> dict[str, float]:
    return {label: number for label in labels if (number := as_number(label)) is not None}


def choose_labels(
    records: Counter[str] | Sequence[str], head: Labels | None, corpus: str, files: int = 1
) -> Labels:
    """The model's own if they cover those of the `records`; otherwise those, for a new head."""
    seen = Counter(records)
    # Of spellings that differ only in case, the commonest.
    distinct = list({label.casefold(): label for label, _ in reversed(seen.most_common())}.values())
    numbers = _numbers_among(distinct)
    if head and head != REGRESSION and _suits(head, distinct):
        return head
    if are_measurements(seen, files):
        return REGRESSION
    if sum(seen[label] for label in numbers) > _NEARLY_ALL * seen.total():
        if head == REGRESSION:
            return REGRESSION
        distinct = list(numbers)  # a stray word is a mistake to be told of, and no class
    labels = sorted(distinct, key=lambda label: (label not in numbers, numbers.get(label, 0), label))
    shown = ", ".join(label[:40] for label in phrases.first_few(labels))
    if len(labels) < 2:
        raise InputError(
            f"every one of {phrases.count(seen.total(), 'record')} read from {corpus} has the label {shown}",
            "check data.label_field; if the file is sorted by label, shuffle it and list them in data.labels",
        )
    if len(labels) > max(_FEW_LABELS, seen.total() // 2):
        raise InputError(
            f"{seen.total():,} records of {corpus} have {len(labels):,} different labels: {shown}",
            "check data.label_field; set data.labels=regression for measurements, or list the labels there",
        )
    return labels


def _suits(head: list[str], labels: Sequence[str]) -> bool:
    """Places must reach both its ends: the 1 of a file of 0 and 1 is not the "neutral" of three labels."""
    places = set(map(LabelIds(head), labels))
    by_place = all(as_number(name) is None for name in head) and all(map(str.isdecimal, labels))
    return None not in places and (not by_place or {0, len(head) - 1} <= places)
