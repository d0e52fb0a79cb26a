"""The blocks with the highest loss: which of them a `train` record keeps, and the search through records.

A record holds a fixed number at most. As they lie in metrics.jsonl, they follow it through a restart, a
rollback, a fork and a mirror.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from typing import Any, NamedTuple

from lmstream.base import phrases
from lmstream.run.records import RecordFile

KEPT = 5  # a record has the worst so many blocks of its interval
_STEPS_KEPT = 10  # and the worst block of so many steps: of every one, at the usual log.every
WORST_BLOCKS = "worst_blocks"  # the field of a record


class WorstBlock(NamedTuple):
    """One block of a step. Records and checkpoints store it as a list."""

    step: int
    block: int  # its place in the batch, from 1
    loss: float | None  # the mean over its targets; None if it was not finite
    checksum: int  # of its tokens, which tells whether the corpus still gives this block
    peak: Sequence[Any] | None  # the start, the stop and the loss of the tokens that stand out most

    @property
    def rank(self) -> tuple[float, int, int]:
        """Sorts the worst first."""
        return -math.inf if self.loss is None else -self.loss, self.step, self.block


def describe_loss(loss: float | None) -> str:
    return "not finite" if loss is None else phrases.decimal(loss, 2)


def parse_blocks(stored: Iterable[Sequence[Any]]) -> tuple[WorstBlock, ...]:
    return tuple(WorstBlock(*each) for each in stored)


def worst_of(blocks: Iterable[WorstBlock], number: int) -> list[WorstBlock]:
    return nsmallest(number, blocks, key=lambda block: block.rank)


def blocks_to_keep(blocks: Iterable[WorstBlock]) -> tuple[WorstBlock, ...]:
    """Those that a record keeps, the worst first. It is the same if they are chosen after each step."""
    kept, steps = [], set[int]()
    for place, block in enumerate(sorted(blocks, key=lambda each: each.rank)):
        if place < KEPT or (block.step not in steps and len(steps) < _STEPS_KEPT):
            kept.append(block)
            steps.add(block.step)
    return tuple(kept)


@dataclass(frozen=True)
class Search:
    """The worst blocks that the records have of some steps."""

    blocks: list[WorstBlock]
    is_exact: bool  # no block that the records leave out can be worse than one of these
    searched: range  # those of the steps whose records have blocks


def find_worst(metrics: RecordFile, steps: range, number: int) -> Search:
    """It reads only the records of `steps`, and holds hardly more blocks than it returns."""
    found: list[WorstBlock] = []
    first = last = 0
    left_out = math.inf  # the rank of the worst block that a record may have left out
    previous = steps.start - 1
    for record in (each for each in metrics.after(previous) if each["kind"] == "train"):
        if blocks := parse_blocks(record.get(WORST_BLOCKS, ())):
            first = first or previous + 1
            last = min(record["step"], steps[-1])
            # A stop writes a record in mid-interval, and the next record has its blocks again.
            new = [block for block in blocks if previous < block.step <= last]
            found = worst_of([*found, *new], number)
            if len(blocks) >= KEPT:
                bounds = (blocks[KEPT - 1], new[0] if new else blocks[-1])  # what it left out is below both
                left_out = min(left_out, max(each.rank[0] for each in bounds))
        if (previous := record["step"]) >= steps[-1]:
            break
    least = found[-1].rank[0] if len(found) == number else math.inf
    return Search(found, least <= left_out, range(first, last + 1) if first else range(0))
