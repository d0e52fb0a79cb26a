"""Resolves `data.labels=auto`: reads the labels of a corpus, and warns of those that look like mistakes."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from lmstream.base import phrases
from lmstream.base.errors import InputError
from lmstream.data.scan import TextScanner
from lmstream.data.texts.fields import as_number
from lmstream.engine.tasks.classify import labels as classify_labels
from lmstream.engine.tasks.classify.labels import (
    REGRESSION,
    Labels,
    are_measurements,
    choose_labels,
    decimal_commas,
)

_MAX_CLASSES = 100_000  # a column with more values is not a label, so reading stops to save memory
_USUAL_CLASS = 5  # records; a class of one record is suspicious beside classes of this size
_RARE_SHARE = 0.05  # a label this much rarer than a similar spelling is probably a typo
_SORTED_RUN = 100  # a file is sorted if runs of one label average this many records
_MIN_SUMMED = 4  # records above a last row that may be their total
_NOT_A_LETTER = re.compile(r"[\W_]+")


@dataclass
class _FileLabels:
    """The labels read from one file, in the order of reading."""

    labels: Counter[str] = field(default_factory=Counter)
    runs: int = 0  # the number of runs of equal labels
    last: Any = None  # the last record read

    @property
    def is_sorted(self) -> bool:
        return self.runs == len(self.labels) and self.labels.total() >= _SORTED_RUN * self.runs


@dataclass
class _LabelCounts:
    """The label counts of all files read so far."""

    files: dict[tuple[str, str], _FileLabels] = field(default_factory=dict)  # by corpus and name
    places: dict[str, str] = field(default_factory=dict)  # the file and line where each label first occurs

    def add(self, corpus: str, records: Iterable[Any]) -> None:
        name, file = None, _FileLabels()
        for record in records:
            if record.file != name:
                name, file = record.file, self.files.setdefault((corpus, record.file), _FileLabels())
            if file.last is None or record.label != file.last.label:
                file.runs += 1
                self.places.setdefault(record.label, record.place)
            file.labels[record.label] += 1
            file.last = record

    def seen(self, respelt: dict[str, str]) -> Counter[str]:
        seen = Counter[str]()
        for file in self.files.values():
            for label, number in file.labels.items():
                seen[respelt.get(label, label)] += number
        return seen


def infer_labels(scanners: Sequence[TextScanner], seed: int, head: Labels | None) -> tuple[Labels, list[str]]:
    """Reads a sample of each corpus. Returns the labels to train on, and warnings about them."""
    counts = _LabelCounts()

    def respelt() -> dict[str, str]:
        is_known = isinstance(head, list) and any("," in name for name in head)
        return {} if is_known else decimal_commas(counts.places)

    for scanner in scanners:
        counts.add(scanner.corpus, scanner.first_texts(seed))
    sorted_files: list[str] = []
    if len(counts.places) <= _MAX_CLASSES and not are_measurements(counts.seen(respelt()), len(counts.files)):
        for scanner in scanners:
            counts.add(scanner.corpus, scanner.remaining_texts())
            sorted_files += _read_sorted_files(scanner, counts)
    if sorted_files:
        raise InputError(
            f"{phrases.listing(sorted_files)} is sorted by label, and too long for training to mix",
            "shuffle its records, or store them as uncompressed JSON Lines, which are read in any order",
        )
    commas = respelt()
    seen = counts.seen(commas)
    labels = choose_labels(seen, head, scanners[0].corpus, len(counts.files))
    warnings = list(_comma_warnings(counts.places, commas, labels))
    if labels == REGRESSION:
        if totals := phrases.first_few(list(_totals(counts, commas))):
            remedy = "remove that row, or set data.labels=regression if it is an example"
            raise InputError("a label looks like a spreadsheet's total", *totals, remedy)
        return labels, warnings
    if labels != head:
        places = {commas.get(label, label): place for label, place in reversed(counts.places.items())}
        remedy = "correct the file and start a new run, or list the labels in data.labels if they are meant"
        warnings += _warning("a rare label has become a class", _rare_labels(seen, labels, places), remedy)
        strays = classify_labels.words_among_fractions(labels)
        words = (f'{places[word]}: "{phrases.excerpt(word)}"' for word in strays)
        remedy = "for a regression, remove those records and start a new run"
        warnings += _warning("numbers are learned as classes, since some labels are words", words, remedy)
        warnings += filter(None, map(_partial_read_warning, scanners))
    return labels, warnings


def _read_sorted_files(scanner: TextScanner, counts: _LabelCounts) -> Iterator[str]:
    """Reads files sorted by label to their end, to see every label. Yields those too long to shuffle."""
    for pieces in scanner.plan.sequential_files():
        name = scanner.plan.piece(pieces[0])[0].file.name
        file = counts.files.get((scanner.corpus, name))
        # A file for each label is usual, and needs no more reading.
        if file and file.is_sorted and (file.runs > 1 or len(counts.places) == 1):
            counts.add(scanner.corpus, scanner.texts_of(pieces))
            if file.is_sorted and file.runs > 1 and len(pieces) > scanner.plan.window_pieces:
                yield name


def _comma_warnings(places: dict[str, str], commas: dict[str, str], labels: Labels) -> Iterator[str]:
    if label := next(iter(commas), None):
        yield (
            f'{places[label]}: the label "{label}" is read as the number {commas[label]}, and others like it'
            " too; if they are names of classes, list them in data.labels"
        )
    elif labels != REGRESSION and (label := next(filter(classify_labels.may_be_thousands, labels), None)):
        yield (
            f'{places[label]}: the label "{label}" has become a class, as its comma may mark decimals or'
            " thousands; for a regression, write the numbers without commas"
        )


def _partial_read_warning(scanner: TextScanner) -> str | None:
    if scanner.bytes_read == scanner.plan.size:
        return None
    return (
        f"the labels are those in {phrases.size(scanner.bytes_read)} of the {phrases.size(scanner.plan.size)}"
        f" of {scanner.corpus}, and a record with another will be skipped: `lmstream prepare` checks them"
        " all, and data.labels takes a full list"
    )


def _rare_labels(seen: Counter[str], labels: Sequence[str], places: dict[str, str]) -> Iterator[str]:
    records = Counter[str]()
    for label, number in seen.items():
        records[label.casefold()] += number
    sizes = {label: records[label.casefold()] for label in labels}
    commonest = {_letters(label): label for label in sorted(labels, key=sizes.__getitem__)}
    # With few classes, most may be mistakes, so the median would be too small.
    usual = statistics.median_high(sizes.values()) if len(labels) > 2 * _USUAL_CLASS else max(sizes.values())
    for label, size in sizes.items():
        found = f'{places[label]}: "{phrases.excerpt(label)}" is the label of {phrases.count(size, "record")}'
        like = commonest[_letters(label)]
        if sizes[like] > size and size <= max(1, _RARE_SHARE * sizes[like]) and as_number(label) is None:
            yield f'{found}, and "{phrases.excerpt(like)}" of {sizes[like]:,}'
        elif size == 1 and usual >= _USUAL_CLASS:
            yield found


def _totals(counts: _LabelCounts, commas: dict[str, str]) -> Iterator[str]:
    """Yields a finding for each file whose last label is the sum of the others, as in a spreadsheet."""
    for file in counts.files.values():
        values = {label: as_number(commas.get(label, label)) or 0.0 for label in file.labels}
        last = values[file.last.label]
        others = math.fsum(values[label] * number for label, number in file.labels.items()) - last
        if last and file.labels.total() > _MIN_SUMMED and math.isclose(last, others, rel_tol=1e-3):
            yield f'{file.last.place}: "{file.last.label}" is the sum of the labels above it'


def _warning(heading: str, findings: Iterable[str], remedy: str) -> list[str]:
    lines = phrases.first_few(list(findings))
    return ["\n  ".join([f"{heading}:", *lines, remedy])] if lines else []


def _letters(label: str) -> str:
    return _NOT_A_LETTER.sub("", label.casefold())
