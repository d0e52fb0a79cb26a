"""Counts the texts that are kept or rejected, and groups bad texts by cause so that reports stay short."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lmstream.data.documents import kinds
from lmstream.data.files.left_out import NOT_SOURCE
from lmstream.data.texts.records import BadText, Reason, Text

# Reasons to reject a text, besides those of the readers.
SHORT = "shorter than a block"
EMPTY = "empty"
MISPLACED = "with an answer that cannot be placed"
TOO_LONG = "longer than a block"
KEPT = "kept"
# Remarks about texts that are kept.
TRUNCATED = "truncated"
REPAIRED = "with a repaired answer offset"
UNCOVERED = "with an answer that no window holds whole"

PROBLEMS_PER_CAUSE = 10  # messages that one piece keeps for each cause
_MAX_CAUSES = 20
_FILES_NAMED = 5
_NUMBERS_AND_QUOTES = re.compile(r"""\d[\d,.]*|"[^"]*"|'[^']*'""")
_LONGEST_CAUSE = 60
_EXAMPLES_SHOWN = 3
_CAUSES_SHOWN = 4


@dataclass
class Counts:
    """What became of the texts of one or more pieces.

    The field names are stored in shards and checkpoints, so they must not be renamed.
    """

    texts: int = 0
    later_parts: int = 0  # continuations of texts that began in an earlier piece
    text_bytes: int = 0
    tokens: int = 0  # of the kept texts, with their special tokens
    blocks: int = 0
    leftover_tokens: int = 0  # the tails of pieces, each under one block
    truncated_tokens: int = 0
    left_out_characters: int = 0  # of documents: their menus, running headers and the like
    binary_files: int = 0
    binary_bytes: int = 0
    doubtful_files: int = 0  # files whose texts are kept, but perhaps misread
    stored_bytes: int = 0  # the size on disk of the pieces read
    lost_stored_bytes: int = 0  # compressed bytes among those that gave no text
    noted: dict[str, int] = field(default_factory=dict)  # kept texts, by remark
    targets: dict[str, int] = field(default_factory=dict)  # text that should carry loss, by outcome
    rejected: dict[str, int] = field(default_factory=dict)  # texts, by reason
    rejected_bytes: dict[str, int] = field(default_factory=dict)
    short_lengths: dict[str, int] = field(default_factory=dict)  # short texts, by their number of tokens
    texts_by_length: dict[str, int] = field(default_factory=dict)  # all texts, in power-of-two buckets
    tokens_by_length: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # messages that locate the first bad texts
    causes: dict[str, int] = field(default_factory=dict)  # bad texts, by `cause_of` their message
    binaries: list[str] = field(default_factory=list)  # messages about binary files; a piece keeps all
    doubts: list[str] = field(default_factory=list)  # messages about the first doubtful files
    stray_labels: list[str] = field(default_factory=list)  # messages locating labels outside the head
    stored_by_outcome: dict[str, int] = field(default_factory=dict)  # `stored_bytes`, as KEPT or by reason
    documents: list[str] = field(default_factory=list)  # messages about unreadable ones; a piece keeps all
    not_source: list[str] = field(default_factory=list)  # messages about the first generated files and such
    text_hashes: list[int] = field(default_factory=list)  # of a sample of a piece's texts, to count copies

    @property
    def rejected_texts(self) -> int:
        return sum(self.rejected.values())

    @property
    def bad_texts(self) -> int:
        return sum(self.rejected.get(reason, 0) for reason in Reason.BAD)

    @property
    def skipped_texts(self) -> int:
        """The number of texts that `problems` gives examples of. Short and empty texts get no message."""
        unexplained = (SHORT, EMPTY, *Reason.CHOSEN)
        by_reason = sum(number for reason, number in self.rejected.items() if reason not in unexplained)
        return max(by_reason, sum(self.causes.values()), len(self.problems))

    @property
    def bad_share(self) -> float:
        """The bad share by texts or by bytes, whichever is more: one damaged file may hold most text."""
        bad_bytes = sum(self.rejected_bytes.get(reason, 0) for reason in Reason.BAD)
        by_bytes = bad_bytes / max(1, self.text_bytes + sum(self.rejected_bytes.values()))
        by_texts = self.bad_texts / max(1, self.texts + self.later_parts + self.rejected_texts)
        return max(by_bytes, by_texts, self._lost_stored_share)

    @property
    def rejected_share(self) -> float:
        """The rejected share by bytes, as a thousand headlines matter less than one book."""
        rejected = sum(self.rejected_bytes.values())
        return max(rejected / max(1, rejected + self.text_bytes), self._lost_stored_share)

    @property
    def lost_bytes(self) -> dict[str, int]:
        """The rejected bytes by reason, apart from those that the user chose to leave out."""
        return {reason: size for reason, size in self.rejected_bytes.items() if reason not in Reason.CHOSEN}

    @property
    def lost_share(self) -> float:
        lost = sum(self.lost_bytes.values())
        return max(
            lost / max(1, sum(self.rejected_bytes.values()) + self.text_bytes), self._lost_stored_share
        )

    @property
    def binary_share(self) -> float:
        read = self.binary_bytes + self.text_bytes + sum(self.rejected_bytes.values())
        return self.binary_bytes / max(1, read)

    @property
    def _lost_stored_share(self) -> float:
        """The lost share of stored bytes. A compressed file damaged at its start gives no other measure."""
        return min(1.0, self.lost_stored_bytes / self.stored_bytes) if self.stored_bytes else 0.0

    def reject(self, reason: str, number: int, size: int) -> None:
        if number:
            self.rejected[reason] = self.rejected.get(reason, 0) + number
            self.rejected_bytes[reason] = self.rejected_bytes.get(reason, 0) + size

    def reject_bad(self, bad: BadText) -> None:
        """Counts a bad text, binary file or doubtful file, and keeps its message as an example."""
        if bad.reason == Reason.BINARY:
            self.binary_files += bad.number
            self.binary_bytes += bad.size
            self.binaries.append(bad.problem)
            return
        if bad.reason == Reason.MAYBE_MISREAD:
            if bad.problem not in self.doubts:
                self.doubtful_files += 1
                self.doubts = [*self.doubts, bad.problem][:_FILES_NAMED]
            return
        self.reject(bad.reason, bad.number, bad.size)
        if bad.reason in NOT_SOURCE and bad.number:
            self.not_source = [*self.not_source, bad.problem][:_FILES_NAMED]
        if bad.reason in Reason.CHOSEN:
            return
        self.documents += [bad.problem] * (bad.reason in kinds.REASONS)
        self.lost_stored_bytes += bad.stored
        if (cause := cause_of(bad.problem)) in self.causes or len(self.causes) < _MAX_CAUSES:
            before = self.causes.get(cause, 0)
            self.causes[cause] = before + bad.number
            self.problems += [bad.problem] * (before < PROBLEMS_PER_CAUSE)
        if bad.reason == Reason.UNKNOWN_LABEL and not self.stray_labels:
            self.stray_labels.append(bad.problem)

    def note(self, remark: str, number: int) -> None:
        if number:
            self.noted[remark] = self.noted.get(remark, 0) + number

    def count_records(
        self, texts: Sequence[Text], lengths: NDArray[np.int64], lost: NDArray[np.int64]
    ) -> None:
        """Counts kept records that are never joined. `lost` has the tokens that each lost to truncation."""
        self.texts, self.text_bytes = len(texts), sum(len(text.content.encode()) for text in texts)
        self.truncated_tokens = int(lost.sum())
        self.note(TRUNCATED, int(np.count_nonzero(lost)))
        self.measure(lengths, np.ones(len(texts), bool), np.zeros(len(texts), bool))

    def measure(
        self, lengths: NDArray[np.int64], begins: NDArray[np.bool_], short: NDArray[np.bool_]
    ) -> None:
        """Fills the length histograms. `begins` marks the start of a text, and `short` a short text."""
        powers = 2 ** np.log2(np.maximum(lengths, 1)).astype(np.int64)
        for power in np.unique(powers).tolist():
            self.texts_by_length[str(power)] = int(begins[powers == power].sum())
            self.tokens_by_length[str(power)] = int(lengths[powers == power].sum())
        self.short_lengths = dict(Counter(map(str, lengths[short].tolist())))

    def add(self, other: Self) -> None:
        """Adds `other` to these counts. Keeps few examples, so that counts do not grow with the corpus."""
        for name in (each.name for each in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, dict):
                for key, number in theirs.items():
                    if name != "causes" or key in mine or len(mine) < _MAX_CAUSES:
                        mine[key] = mine.get(key, 0) + number
            elif name == "problems":
                self.problems = ProblemSampler().take(mine + theirs) if theirs else mine
            elif isinstance(mine, list):
                setattr(self, name, list(dict.fromkeys(mine + theirs))[:_FILES_NAMED])
            else:
                setattr(self, name, mine + theirs)

    def trimmed(self) -> Self:
        """A copy that keeps only the first few problems of each cause, for showing to the user."""
        copy = type(self)()
        copy.add(self)
        return copy


def cause_of(problem: str) -> str:
    """Strips a message of its location, numbers, quoted values and remedy, so that similar ones match."""
    return _NUMBERS_AND_QUOTES.sub("", problem.partition(": ")[2]).partition(";")[0][:_LONGEST_CAUSE]


class ProblemSampler:
    """Filters messages about bad texts, passing only the first few of each cause."""

    def __init__(self, of_each: int = _EXAMPLES_SHOWN, causes: int = _MAX_CAUSES) -> None:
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
    """Lists examples of the commonest causes. `numbers` counts texts by cause, and `total` all of them."""
    examples: dict[str, list[str]] = {}
    for problem in ProblemSampler().take(problems):
        examples.setdefault(cause_of(problem), []).append(problem)
    lines = []
    for cause in sorted(examples, key=lambda each: -numbers.get(each, 0))[:_CAUSES_SHOWN]:
        hidden = max(0, numbers.get(cause, 0) - len(examples[cause]))
        lines += examples[cause] + [f"and {hidden:,} more with that cause"] * bool(hidden)
        total -= hidden + len(examples[cause])
    return lines + [f"and {total:,} others"] * (total > 0)
