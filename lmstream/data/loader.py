"""Forms batches from a weighted mix of one or more sources. A batch is a function of its position."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from lmstream.data.counts import PROBLEMS_PER_CAUSE, Counts, ProblemSampler
from lmstream.data.files.storage import FileLostError
from lmstream.data.replay import ReplayPool
from lmstream.data.report import warnings_for
from lmstream.data.shard import Arrays, Shard, gather, tokens_in
from lmstream.data.source import SourceBlocks, SourcePosition, SourceStream


class Position(NamedTuple):
    """A run's position in its data. A later position compares as greater. Checkpoints store it as a list."""

    plan: int = 0  # how many times the run has replanned
    places: tuple[SourcePosition, ...] = ()  # of each source, then of data.replay; empty at a plan's start
    epochs_before: float = 0.0  # epochs trained under earlier plans

    @classmethod
    def parse(cls, stored: Sequence[Any]) -> "Position":
        return cls(stored[0], tuple(SourcePosition(*place) for place in stored[1]), stored[2])

    @property
    def blocks(self) -> int:
        return sum(place.taken for place in self.places)


@dataclass(frozen=True)
class Batch:
    """The blocks of one step, as (shard, row), and the positions before and after them."""

    blocks: Sequence[tuple[Shard, int]]
    start: Position
    end: Position
    epoch: float  # the first source's epoch fraction, after this batch
    epochs: Mapping[str, float]  # the epoch fraction of each source; empty if there is only one
    sources: Sequence[int]  # of each block, by number; data.replay's comes after the corpora's

    @cached_property
    def arrays(self) -> Arrays:
        return gather(self.blocks)

    @property
    def tokens(self) -> int:
        return tokens_in(self.arrays)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.arrays["tokens"].astype("<u4").tobytes()).hexdigest()[:16]


def pick_sources(taken: Sequence[int], weights: Sequence[float], number: int) -> list[int]:
    """Picks the source of each of the next `number` blocks: the one that is furthest below its weight."""
    counts, total, order = list(taken), sum(weights), []
    for _ in range(number):
        due = sum(counts) + 1
        order.append(max(range(len(counts)), key=lambda each: weights[each] / total * due - counts[each]))
        counts[order[-1]] += 1
    return order


class _Mix(NamedTuple):
    """Weights, and the blocks that each source had given when they were set."""

    weights: Sequence[float]
    since: Sequence[int]


def warnings_by_source(counts: Mapping[str, Counts]) -> dict[str, str]:
    """Warnings by topic. Each source is judged alone, or a large one would hide what a small one loses."""
    found: dict[str, list[str]] = {}
    for name, own in counts.items():
        for topic, warning in warnings_for(own).items():
            found.setdefault(topic, []).append(f"{name}: {warning}" if len(counts) > 1 else warning)
    return {topic: "\n  ".join(warnings) for topic, warnings in found.items()}


class DataLoader:
    """Returns the batch at any position, mixing the blocks of its sources by weight."""

    def __init__(self, sources: Mapping[str, SourceStream], weights: Sequence[float], plan: int = 0) -> None:
        self.plan = plan
        self.replay: ReplayPool | None = None
        self._sources = sources
        self._mixes = [_Mix(weights, [0] * len(sources))]
        self._problem_sampler = ProblemSampler(PROBLEMS_PER_CAUSE)

    @property
    def source_names(self) -> list[str]:
        return list(self._sources)

    @property
    def counts(self) -> Counts:
        total = Counts()
        for source in self._sources.values():
            total.add(source.counts)
        return total

    @property
    def counts_version(self) -> int:
        """A cheap number that changes whenever `counts` does. It is not an exact count of texts."""
        counts = (source.counts for source in self._sources.values())
        return sum(
            each.tokens + each.rejected_texts + each.binary_files + each.binary_bytes + each.doubtful_files
            for each in counts
        )

    def warnings(self) -> dict[str, str]:
        return warnings_by_source({name: source.counts for name, source in self._sources.items()})

    def take_problems(self) -> list[str]:
        """Returns the messages about bad texts that are new since the last call, up to a limit per cause."""
        problems = []
        for source in self._sources.values():
            problems += source.new_problems
            source.new_problems.clear()
        return self._problem_sampler.take(problems)

    def batch_at(self, start: Position, size: int) -> Batch:
        if not self.replay:
            return self._corpus_batch(start, size)
        replayed = start.places[-1].taken if start.places else 0
        number = self.replay.due(start.blocks, replayed, size)
        # First, as all processes must grow the pool together, even if one then finds a file lost.
        pooled = self.replay.take(replayed, number)
        batch = self._corpus_batch(start, size - number)
        end = batch.end._replace(places=(*batch.end.places, SourcePosition(taken=replayed + number)))
        sources = [*batch.sources, *[len(self._sources)] * number]
        return replace(batch, blocks=[*batch.blocks, *pooled], end=end, sources=sources)

    def reweigh(self, position: Position, weights: Sequence[float]) -> None:
        """From `position` on, mixes by these weights, without making up for the blocks before it."""
        since = [place.taken for place in self._source_positions(position)]
        self._mixes[1:] = [mix for mix in self._mixes[1:] if sum(mix.since) < sum(since)]
        if list(weights) != list(self._mixes[-1].weights):
            self._mixes.append(_Mix(weights, since))

    def _pick_sources(self, taken: Sequence[int], number: int) -> list[int]:
        counts, order = list(taken), list[int]()
        ends = [sum(mix.since) for mix in self._mixes[1:]] + [sum(taken) + number]
        for mix, end in zip(self._mixes, ends, strict=True):
            since = [count - before for count, before in zip(counts, mix.since, strict=True)]
            for source in pick_sources(since, mix.weights, min(number - len(order), end - sum(counts))):
                order.append(source)
                counts[source] += 1
        return order

    def batch_if_at_hand(self, start: Position, size: int, end: Position, ahead: Position) -> Batch | None:
        """Forms an earlier batch again, if that needs no tokenizing beyond what the batch at `ahead` does."""
        if start.plan != self.plan:
            return None
        places = zip(self._sources.values(), *map(self._source_positions, (start, end, ahead)), strict=True)
        try:
            if all(source.is_at_hand(*own) for source, *own in places):
                return self.batch_at(start, size)
        except FileLostError:
            pass  # the run journals that when it next needs the file
        return None

    def _corpus_batch(self, start: Position, size: int) -> Batch:
        places, sources = self._source_positions(start), list(self._sources.values())
        if len(sources) == 1:
            parts = [sources[0].take(places[0], size)]
            blocks = parts[0].blocks
            order = [0] * len(blocks)
        else:
            order = self._pick_sources([place.taken for place in places], size)
            parts = [_take_across_epochs(each, places[i], order.count(i)) for i, each in enumerate(sources)]
            queues = [iter(part.blocks) for part in parts]
            blocks = [next(queues[i]) for i in order]
        end = start._replace(places=tuple(part.end for part in parts))
        epochs = {name: part.epoch for name, part in zip(self._sources, parts, strict=True) if len(parts) > 1}
        return Batch(blocks, start, end, start.epochs_before + parts[0].epoch, epochs, order)

    def passes_done(self, position: Position) -> int:
        """The epochs done at `position` if the last has no text left, or else 0. A mix never runs out."""
        [place, *others], source = self._source_positions(position), next(iter(self._sources.values()))
        return place.epoch + 1 if not others and source.is_used_up(place) else 0

    def source_at(self, index: int, position: Position) -> tuple[SourceStream, SourcePosition]:
        return self.sources_at(position)[index]

    def sources_at(self, position: Position) -> list[tuple[SourceStream, SourcePosition]]:
        return list(zip(self._sources.values(), self._source_positions(position), strict=True))

    def blocks_per_epoch(self, position: Position) -> int:
        """Estimates the blocks taken from all sources during one epoch of the first source."""
        blocks = [source.blocks_per_epoch(place) for source, place in self.sources_at(position)]
        from_corpus = 1 - self.replay.share if self.replay else 1
        weights = self._mixes[-1].weights
        return round(blocks[0] * sum(weights) / weights[0] / from_corpus)

    def state_dict(self) -> dict[str, Any]:
        return {"plan": self.plan, "sources": [source.state_dict() for source in self._sources.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["plan"] == self.plan:
            for source, stored in zip(self._sources.values(), state["sources"], strict=True):
                source.load_state_dict(stored)

    def _source_positions(self, position: Position) -> tuple[SourcePosition, ...]:
        return position.places[: len(self._sources)] or (SourcePosition(),) * len(self._sources)


def _take_across_epochs(source: SourceStream, start: SourcePosition, number: int) -> SourceBlocks:
    """Takes exactly `number` blocks, running on into the source's next epoch, as a mix requires."""
    taken = source.take(start, number)
    while len(taken.blocks) < number:
        more = source.take(taken.end, number - len(taken.blocks))
        taken = more._replace(blocks=taken.blocks + more.blocks)
    return taken
