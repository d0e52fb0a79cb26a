"""Chooses a classifier's labels, and maps the label of a record to its class id."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from transformers import PreTrainedConfig

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.texts.fields import as_number
from lmstream.data.texts.labelled import normalise_label

Labels = list[str] | Literal["regression"]

REGRESSION: Literal["regression"] = "regression"
_FEW_LABELS = 20
_NEARLY_ALL = 0.95
_RECURRING = 5  # records for each label, on average, at which numbers count as class codes
_FILE_STRAYS = 2  # non-numeric labels that a spreadsheet may have: a row of units, and a total
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LIST = re.compile(r"\d+(,\d+){2,}")


class LabelIds:
    """Looks up a class id by its name in any letter case or, if all names are words, by its index."""

    def __init__(self, names: Sequence[str]) -> None:
        are_words = all(as_number(name) is None for name in names)
        self._ids = {str(index): index for index in range(len(names)) if are_words}
        self._ids |= {normalise_label(name).casefold(): index for index, name in enumerate(names)}
        self._ids |= {name: index for index, name in enumerate(names)}

    def __call__(self, label: str) -> int | None:
        return self._ids.get(label, self._ids.get(label.casefold()))


def labels_of_head(config: PreTrainedConfig) -> Labels:
    if getattr(config, "problem_type", None) == "multi_label_classification":
        raise InputError(
            "this model gives each text several labels, and task=classify gives it one",
            "set data.labels to train a new head",
        )
    names = [str(config.id2label[number]) for number in sorted(config.id2label)]
    return names if len(names) > 1 else REGRESSION


def decimal_commas(labels: Collection[str]) -> dict[str, str]:
    """Maps each label that is a number with a decimal comma to its spelling with a point.

    Returns nothing if every such comma could mark thousands (1,250), or if any label is a list (1,2,5).
    """
    with_comma = [label for label in labels if "," in label]
    numbers = [label for label in with_comma if _DECIMAL_COMMA.fullmatch(label)]
    if all(map(_THOUSANDS.fullmatch, numbers)) or any(map(_LIST.fullmatch, with_comma)):
        return {}
    return {label: normalise_label(label.replace(",", ".")) for label in numbers}


def may_be_thousands(label: str) -> bool:
    return bool(_THOUSANDS.fullmatch(label))


def are_measurements(seen: Counter[str], files: int = 1) -> bool:
    """Whether the labels are regression targets: fractional numbers, with at most some stray words."""
    numbers = _numbers_among(seen)
    words = seen.total() - sum(seen[label] for label in numbers)
    if all(number.is_integer() for number in numbers.values()) or 2 * words >= seen.total():
        return False
    few = words < (1 - _NEARLY_ALL) * seen.total() or words <= _FILE_STRAYS * min(files, len(numbers) // 2)
    # Codes such as 2.1 recur, and may have a class "other" beside them.
    return few or len(numbers) > max(_FEW_LABELS, (seen.total() - words) // _RECURRING)


def words_among_fractions(labels: Sequence[str]) -> list[str]:
    """Returns the non-numeric labels, if so many others are numbers that these may be missing values."""
    numbers = _numbers_among(labels)
    if len(numbers) <= _FEW_LABELS or all(number.is_integer() for number in numbers.values()):
        return []
    return [label for label in labels if label not in numbers]


def _numbers_among(labels: Iterable[str]) -> dict[str, float]:
    return {label: number for label in labels if (number := as_number(label)) is not None}


def choose_labels(
    records: Counter[str] | Sequence[str], head: Labels | None, corpus: str, files: int = 1
) -> Labels:
    """Returns the labels of the model's `head` if they cover the records, and otherwise the records' own."""
    seen = Counter(records)
    # Of spellings that differ only in case, keep the most common.
    distinct = list({label.casefold(): label for label, _ in reversed(seen.most_common())}.values())
    numbers = _numbers_among(distinct)
    if head and head != REGRESSION and _head_covers(head, distinct):
        return head
    if are_measurements(seen, files):
        return REGRESSION
    if sum(seen[label] for label in numbers) > _NEARLY_ALL * seen.total():
        if head == REGRESSION:
            return REGRESSION
        distinct = list(numbers)  # a stray word is reported as a mistake, not made a class
    labels = sorted(distinct, key=lambda label: (label not in numbers, numbers.get(label, 0), label))
    shown = ", ".join(phrases.excerpt(label) for label in phrases.first_few(labels))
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


def _head_covers(head: list[str], labels: Sequence[str]) -> bool:
    """Indices must include the head's first and last: in a file of 0 and 1, 1 is not "neutral" of three."""
    ids = set(map(LabelIds(head), labels))
    by_index = all(as_number(name) is None for name in head) and all(map(str.isdecimal, labels))
    return None not in ids and (not by_index or {0, len(head) - 1} <= ids)
