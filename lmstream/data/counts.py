"""The account of every text: kept, or rejected with a reason."""
# MERGED: """Groups bad texts by their cause, so that thousands of one kind take a few lines."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lmstream.corpus.records import BAD_REASONS, BINARY, DOUBTFUL, UNKNOWN_LABEL, BadText, Text

SHORT = "shorter than a block"
EMPTY = "empty"
MISPLACED = "with an answer that cannot be placed"
NO_REPLY = "with no reply within a block"
# Of texts that are kept.
TRUNCATED = "truncated"
REPAIRED = "with a repaired answer offset"
UNCOVERED = "with an answer that no window holds whole"
PROBLEMS_OF_A_CAUSE = 10  # that a piece names
_CAUSES = 20
_FILES_NAMED = 5
_PARTICULARS = re.compile(r"""\d[\d,.]*|"[^"]*"|'[^']*'""")
_LONGEST_CAUSE = 60
_EXAMPLES_SHOWN = 3
_CAUSES_SHOWN = 4


@dataclass
class Counts:
    texts: int = 0
    later_parts: int = 0  # of texts that span pieces
    text_bytes: int = 0
    tokens: int = 0  # of the kept texts, with their special tokens
    blocks: int = 0
    leftover_tokens: int = 0  # the tails of pieces, each under one block
    truncated_tokens: int = 0
    binary_files: int = 0
    binary_bytes: int = 0
    doubtful_files: int = 0  # whose texts are kept, but perhaps misread
    stored_bytes: int = 0  # of the pieces read
    lost_stored_bytes: int = 0  # of those, the compressed ones that gave no text
    noted: dict[str, int] = field(default_factory=dict)  # kept texts, by what there is to say of them
    targets: dict[str, int] = field(default_factory=dict)  # text that should carry loss, by what became of it
    rejected: dict[str, int] = field(default_factory=dict)  # texts, by reason
    rejected_bytes: dict[str, int] = field(default_factory=dict)
    short_lengths: dict[str, int] = field(default_factory=dict)  # short texts, by their number of tokens
    texts_by_length: dict[str, int] = field(default_factory=dict)  # kept or not, by the power of two reached
    tokens_by_length: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # where the first bad texts are
    causes: dict[str, int] = field(default_factory=dict)  # bad texts, by what their messages have in common
    binaries: list[str] = field(default_factory=list)  # a piece names all of its own
    doubts: list[str] = field(default_factory=list)
    stray_labels: list[str] = field(default_factory=list)  # where the first ones outside the head are

    @property
    def rejected_texts(self) -> int:
        return sum(self.rejected.values())

    @property
    def bad_texts(self) -> int:
        return sum(self.rejected.get(reason, 0) for reason in BAD_REASONS)

    @property
    def bad_share(self) -> float:
        """By texts or by bytes, whichever is more: one damaged file may hold most of a corpus."""
        bad_bytes = sum(self.rejected_bytes.get(reason, 0) for reason in BAD_REASONS)
        by_bytes = bad_bytes / max(1, self.text_bytes + sum(self.rejected_bytes.values()))
        by_texts = self.bad_texts / max(1, self.texts + self.later_parts + self.rejected_texts)
        return max(by_bytes, by_texts, self._lost_stored_share)

    @property
    def rejected_share(self) -> float:
        """By bytes: a thousand rejected headlines matter less than one rejected book."""
        rejected = sum(self.rejected_bytes.values())
        return max(rejected / max(1, rejected + self.text_bytes), self._lost_stored_share)

    @property
    def binary_share(self) -> float:
        read = self.binary_bytes + self.text_bytes + sum(self.rejected_bytes.values())
        return self.binary_bytes / max(1, read)

    @property
    def _lost_stored_share(self) -> float:
        """A compressed file that is damaged at its start shows nothing of how much text it held."""
        return min(1.0, self.lost_stored_bytes / self.stored_bytes) if self.stored_bytes else 0.0

    def reject(self, reason: str, number: int, size: int) -> None:
        if number:
            self.rejected[reason] = self.rejected.get(reason, 0) + number
            self.rejected_bytes[reason] = self.rejected_bytes.get(reason, 0) + size

    def reject_bad(self, bad: BadText) -> None:
        if bad.reason == BINARY:
            self.binary_files += bad.number
            self.binary_bytes += bad.size
            self.binaries.append(bad.problem)
            return
        if bad.reason == DOUBTFUL:
            if bad.problem not in self.doubts:
                self.doubtful_files += 1
                self.doubts = [*self.doubts, bad.problem][:_FILES_NAMED]
            return
        self.reject(bad.reason, bad.number, bad.size)
        self.lost_stored_bytes += bad.stored
        if (cause := cause_of(bad.problem)) in self.causes or len(self.causes) < _CAUSES:
            before = self.causes.get(cause, 0)
            self.causes[cause] = before + bad.number
            self.problems += [bad.problem] * (before < PROBLEMS_OF_A_CAUSE)
        if bad.reason == UNKNOWN_LABEL and not self.stray_labels:
            self.stray_labels.append(bad.problem)

    def note(self, remark: str, number: int) -> None:
        if number:
            self.noted[remark] = self.noted.get(remark, 0) + number

    def keep_whole(self, texts: Sequence[Text], lengths: NDArray[np.int64], lost: NDArray[np.int64]) -> None:
        """For records that are never joined to others. Truncation has `lost` some of their `lengths`."""
        self.texts, self.text_bytes = len(texts), sum(len(text.content.encode()) for text in texts)
        self.truncated_tokens = int(lost.sum())
        self.note(TRUNCATED, int(np.count_nonzero(lost)))
        self.measure(lengths, np.ones(len(texts), bool), np.zeros(len(texts), bool))

    def measure(
        self, lengths: NDArray[np.int64], begins: NDArray[np.bool_], short: NDArray[np.bool_]
    ) -> None:
        powers = 2 ** np.log2(np.maximum(lengths, 1)).astype(np.int64)
        for power in np.unique(powers).tolist():
            self.texts_by_length[str(power)] = int(begins[powers == power].sum())
            self.tokens_by_length[str(power)] = int(lengths[powers == power].sum())
        self.short_lengths = {
            str(length): number for length, number in Counter(lengths[short].tolist()).items()
        }

    def add(self, other: Self) -> None:
        """Keeps only a few examples of each kind, so that counts do not grow with the corpus."""
        for name in (each.name for each in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, dict):
                for key, number in theirs.items():
                    if name != "causes" or key in mine or len(mine) < _CAUSES:
                        mine[key] = mine.get(key, 0) + number
            elif name == "problems":
                self.problems = ProblemSampler(causes=_CAUSES).take(mine + theirs) if theirs else mine
            elif isinstance(mine, list):
                setattr(self, name, list(dict.fromkeys(mine + theirs))[:_FILES_NAMED])
            else:
                setattr(self, name, mine + theirs)

    def trimmed(self) -> Self:
        """A copy that keeps only the first few problems of each cause, for showing to the user."""
        copy = type(self)()
        copy.add(self)
        return copy

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


def cause_of(problem: str) -> str:
    """A message without its place, its numbers, its quoted values and its remedy."""
    return _PARTICULARS.sub("", problem.partition(": ")[2]).partition(";")[0][:_LONGEST_CAUSE]


class ProblemSampler:
    """Lets through the first few problems of each cause."""

    def __init__(self, of_each: int = _EXAMPLES_SHOWN, causes: int = 20) -> None:
        self._of_each, self._causes = of_each, causes
        self._taken = Counter[str]()

    def take(self, problems: Iterable[str]) -> list[str]:
        found = []
        for problem in dict.fromkeys(problems):
            taken = self._taken[cause := cause_of(problem)]
            if taken < self._of_each and (taken or len(self._taken) < self._causes):
                self._taken[cause] += 1
                found.append(problem)
        return found


def describe_problems(problems: Sequence[str], numbers: Mapping[str, int], total: int) -> list[str]:
    """Examples of the commonest causes. `numbers` has the texts of each cause, and `total` those of all."""
    examples: dict[str, list[str]] = {}
    for problem in ProblemSampler().take(problems):
        examples.setdefault(cause_of(problem), []).append(problem)
    lines = []
    for cause in sorted(examples, key=lambda each: -numbers.get(each, 0))[:_CAUSES_SHOWN]:
        hidden = max(0, numbers.get(cause, 0) - len(examples[cause]))
        lines += examples[cause] + [f"and {hidden:,} more with that cause"] * bool(hidden)
        total -= hidden + len(examples[cause])
    return lines + [f"and {total:,} others"] * (total > 0)
