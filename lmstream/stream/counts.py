"""The account of every text: kept, or rejected with a reason."""

from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

SHORT = "shorter than a block"
EMPTY = "empty"
_PROBLEMS_KEPT = 5


@dataclass
class Counts:
    texts: int = 0
    text_bytes: int = 0
    tokens: int = 0  # of the kept texts, with their special tokens
    blocks: int = 0
    leftover_tokens: int = 0  # the tails of pieces, each under one block
    rejected: dict[str, int] = field(default_factory=dict)  # texts, by reason
    rejected_bytes: dict[str, int] = field(default_factory=dict)
    short_lengths: dict[str, int] = field(default_factory=dict)  # short texts, by their number of tokens
    problems: list[str] = field(default_factory=list)  # where the first unreadable texts are

    @property
    def rejected_texts(self) -> int:
        return sum(self.rejected.values())

    @property
    def rejected_share(self) -> float:
        """By bytes: a thousand rejected headlines matter less than one rejected book."""
        rejected = sum(self.rejected_bytes.values())
        return rejected / (rejected + self.text_bytes) if rejected else 0.0

    def reject(self, reason: str, size: int, problem: str | None = None) -> None:
        self.rejected[reason] = self.rejected.get(reason, 0) + 1
        self.rejected_bytes[reason] = self.rejected_bytes.get(reason, 0) + size
        if problem and problem not in self.problems and len(self.problems) < _PROBLEMS_KEPT:
            self.problems.append(problem)

    def reject_short(self, size: int, tokens: int) -> None:
        self.reject(SHORT, size)
        self.short_lengths[str(tokens)] = self.short_lengths.get(str(tokens), 0) + 1

    def add(self, other: Self) -> None:
        for name in (each.name for each in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            setattr(
                self, name, dict(Counter(mine) + Counter(theirs)) if isinstance(mine, dict) else mine + theirs
            )
        self.problems = list(dict.fromkeys(self.problems))[:_PROBLEMS_KEPT]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)
