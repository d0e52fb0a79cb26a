"""Batches, each a function of its position, from a mix of sources. An unmixed corpus is a mix of one."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lmstream.data.counts import PROBLEMS_OF_A_CAUSE, Counts, ProblemSampler
from lmstream.data.shard import Arrays, Shard, gather, tokens_in
from lmstream.data.source import SourceBlocks, SourcePosition, SourceStream


class Position(NamedTuple):
    """Later in the run compares as greater."""

    plan: int = 0  # how many times the corpus has been planned anew
    places: tuple[SourcePosition, ...] = ()  # one a source; empty at a plan's start
    epochs_before: float = 0.0  # under earlier plans

    @classmethod
    def parse(cls, stored: Sequence[Any]) -> "Position":
        return cls(stored[0], tuple(SourcePosition(*place) for place in stored[1]), stored[2])

    @property
    def blocks(self) -> int:
        return sum(place.taken for place in self.places)


@dataclass(frozen=True)
class Batch:
    blocks: Sequence[tuple[Shard, int]]
    start: Position
    end: Position
    epoch: float  # the first source's epoch fraction, once this batch is learned
    epochs: Mapping[str, float]  # each source's, in a mix of several

    @cached_property
    def arrays(self) -> Arrays:
        return gather(self.blocks)

    @property
    def tokens(self) -> int:
        return tokens_in(self.arrays)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.arrays["tokens"].astype("<u4").tobytes()).hexdigest()[:16]


def turns(taken: Sequence[int], weights: Sequence[float], number: int) -> list[int]:
    """The source of each next block: the one that is furthest below its weight."""
    counts, total, order = list(taken), sum(weights), []
    for _ in range(number):
        due = sum(counts) + 1
        order.append(max(range(len(counts)), key=lambda each: weights[each] / total * due - counts[each]))
        counts[order[-1]] += 1
    return order


class DataLoader:
    def __init__(self, sources: Mapping[str, SourceStream], weights: Sequence[float], plan: int = 0) -> None:
        self.plan = plan
        self._sources = sources
        self._weights = weights
        self._examples = ProblemSampler(PROBLEMS_OF_A_CAUSE)

    @property
    def counts(self) -> Counts:
        total = Counts()
        for source in self._sources.values():
            total.add(source.counts)
        return total

    @property
    def texts_read(self) -> int:
        """Cheap to ask, and moves whenever `counts` does."""
        counts = (source.counts for source in self._sources.values())
        return sum(
            each.tokens + each.rejected_texts + each.binary_files + each.binary_bytes + each.doubtful_files
            for each in counts
        )

    def take_problems(self) -> list[str]:
        """Those not taken before, until their cause has had its share of examples."""
        problems = [problem for source in self._sources.values() for problem in source.new_problems]
        for source in self._sources.values():
            source.new_problems.clear()
        return self._examples.take(problems)

    def batch_at(self, start: Position, size: int) -> Batch:
        places, sources = self._places(start), list(self._sources.values())
        if len(sources) == 1:
            parts = [sources[0].take(places[0], size)]
            blocks = parts[0].blocks
        else:
            order = turns([place.taken for place in places], self._weights, size)
            parts = [
                _repeating(source, places[each], order.count(each)) for each, source in enumerate(sources)
            ]
            queues = [iter(part.blocks) for part in parts]
            blocks = [next(queues[each]) for each in order]
        end = start._replace(places=tuple(part.end for part in parts))
        epochs = (
            {name: part.epoch for name, part in zip(self._sources, parts, strict=True)} if sources[1:] else {}
        )
        return Batch(blocks, start, end, start.epochs_before + parts[0].epoch, epochs)

    def blocks_per_epoch(self, position: Position) -> int:
        """From all sources, while the first goes round once."""
        blocks = [
            each.blocks_per_epoch(place)
            for each, place in zip(self._sources.values(), self._places(position), strict=True)
        ]
        return round(blocks[0] * sum(self._weights) / self._weights[0])

    def state_dict(self) -> dict[str, Any]:
        return {"plan": self.plan, "sources": [source.state_dict() for source in self._sources.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["plan"] == self.plan:
            for source, stored in zip(self._sources.values(), state["sources"], strict=True):
                source.load_state_dict(stored)

    def _places(self, position: Position) -> tuple[SourcePosition, ...]:
        return position.places or (SourcePosition(),) * len(self._sources)


def _repeating(source: SourceStream, start: SourcePosition, number: int) -> SourceBlocks:
    """In a mix, a source runs on into its next epoch."""
    taken = source.take(start, number)
    while len(taken.blocks) < number:
        more = source.take(taken.end, number - len(taken.blocks))
        taken = more._replace(blocks=taken.blocks + more.blocks)
    return taken
