"""The evaluation set: short stretches of blocks, chosen once and stored in the run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Self

from lmstream import atomic
from lmstream.data.copies import Overlap, SameRecords
from lmstream.data.order import random_keys
from lmstream.data.scan import FirstWindow
from lmstream.data.shard import UNREADABLE, Arrays, concatenate, gather, pack, records_in, rows, unpack
from lmstream.data.source import HeldOut, nothing_held_out
from lmstream.formats import SeedTag, unreadable

_LONGEST_STRETCH = 8
_STRETCHES_WANTED = 32
_HELD_OUT_SHARE = 0.05


def stretch_length(blocks: int) -> int:
    return min(_LONGEST_STRETCH, max(1, blocks // _STRETCHES_WANTED))


def choose_stretches(available: int, wanted: int, seed: int) -> list[range]:
    """`wanted` of `available` blocks: one stretch from each equal part, at a seeded place in it."""
    length = stretch_length(wanted)
    starts = range(0, wanted, length)
    stretches = []
    for start, key in zip(starts, random_keys(len(starts), SeedTag.EVAL_SET, seed).tolist(), strict=True):
        stop = min(start + length, wanted)
        first, after = start * available // wanted, stop * available // wanted
        first += key % (after - first - (stop - start) + 1)
        stretches.append(range(first, first + stop - start))
    return stretches


@dataclass(frozen=True)
class EvaluationSet:
    arrays: Arrays  # part after part; in each, stretches of `stretch_length` blocks but the last
    sizes: dict[str, int]  # the blocks of each named part
    held_out: dict[
        str, dict[str, list[int]]
    ]  # by part and piece; empty for blocks from a corpus of their own
    warnings: Sequence[str] = ()  # from reading that a resume does not do again, as of that corpus

    @classmethod
    def draw(cls, opening: FirstWindow, wanted: int, seed: int, hold_out: bool) -> Self:
        """A record that takes several blocks counts as one, and is drawn whole."""
        records = [
            (place, own) for place, shard in enumerate(opening.shards) for own in records_in(shard.arrays)
        ]
        in_corpus = opening.corpus_blocks * (len(records) / opening.counts.blocks)
        most = min(int(in_corpus * _HELD_OUT_SHARE), len(records) // 2) if hold_out else len(records)
        stretches = choose_stretches(len(records), min(wanted, most), seed)
        chosen = [
            (records[index][0], row)
            for stretch in stretches
            for index in stretch
            for row in records[index][1]
        ]
        held_out: dict[str, list[int]] = {}
        for place, row in chosen if hold_out else []:
            held_out.setdefault(str(opening.pieces[place]), []).append(row)
        picked = [(opening.shards[place], row) for place, row in chosen]
        arrays = gather(picked) if chosen else rows(opening.shards[0].arrays, 0, 0)
        return cls(arrays, {"": len(chosen)}, {"": held_out} if held_out else {})

    @classmethod
    def join(cls, parts: Mapping[str, Self], warnings: Sequence[str]) -> Self:
        held_out = {name: part.held_out[""] for name, part in parts.items() if part.held_out}
        sizes = {name: len(part) for name, part in parts.items()}
        return cls(concatenate([part.arrays for part in parts.values()]), sizes, held_out, warnings)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            arrays, notes = unpack(path)
            return cls(arrays, **notes)
        except UNREADABLE as error:
            raise unreadable(path, error) from error

    def write(self, path: Path) -> None:
        notes = {"sizes": self.sizes, "held_out": self.held_out, "warnings": self.warnings}
        atomic.write_file(path, pack("evaluation", self.arrays, notes))

    def __len__(self) -> int:
        return len(self.arrays["tokens"])

    def named(self) -> dict[str, tuple[list[Arrays], int]]:
        """As a Scorer takes them."""
        edges = [0, *accumulate(self.sizes.values())]
        parts = zip(self.sizes, edges, edges[1:], strict=False)
        return {name: ([rows(self.arrays, first, after)], 1) for name, first, after in parts if after > first}

    def by_place(self, source: str) -> HeldOut:
        return lambda piece, _: self.held_out.get(source, {}).get(str(piece), ())

    def by_content(self) -> HeldOut:
        """For a plan other than the one that the set was drawn under."""
        if not self.held_out:
            return nothing_held_out
        return SameRecords(self.arrays) if "lengths" in self.arrays else Overlap(self.arrays["tokens"])
