"""The evaluation set: short stretches of blocks, chosen once and stored in the run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lmstream import atomic
from lmstream.formats import unreadable
from lmstream.stream.batches import HeldOut, trainable_blocks
from lmstream.stream.order import random_keys
from lmstream.stream.shard import UNREADABLE, Arrays, gather, pack, rows, unpack
from lmstream.stream.survey import Opening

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
    for start, key in zip(starts, random_keys(len(starts), "stretches", seed).tolist(), strict=True):
        stop = min(start + length, wanted)
        first, after = start * available // wanted, stop * available // wanted
        first += key % (after - first - (stop - start) + 1)
        stretches.append(range(first, first + stop - start))
    return stretches


@dataclass(frozen=True)
class EvaluationSet:
    arrays: Arrays  # stretch after stretch, each of `stretch_length` blocks but the last
    held_out: HeldOut  # empty when the blocks come from a corpus of their own
    warnings: Sequence[str] = ()  # about that corpus, which a resume does not read again

    @classmethod
    def draw(cls, opening: Opening, wanted: int, seed: int, hold_out: bool) -> Self:
        blocks = trainable_blocks(opening.pieces, opening.shards, {})
        most = (
            min(int(opening.corpus_blocks * _HELD_OUT_SHARE), len(blocks) // 2) if hold_out else len(blocks)
        )
        stretches = choose_stretches(len(blocks), min(wanted, most), seed)
        chosen = [blocks[index].tolist() for stretch in stretches for index in stretch]
        held_out: dict[int, list[int]] = {}
        for place, row in chosen if hold_out else []:
            held_out.setdefault(opening.pieces[place], []).append(row)
        if not chosen:
            return cls(rows(opening.shards[0].arrays, 0, 0), {})
        arrays = gather([(opening.shards[place], row) for place, row in chosen])
        return cls(arrays, held_out)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            arrays, notes = unpack(path)
            held_out = {int(piece): held for piece, held in notes["held_out"].items()}
            return cls(arrays, held_out, notes["warnings"])
        except UNREADABLE as error:
            raise unreadable(path, error) from error

    def write(self, path: Path) -> None:
        atomic.write_file(
            path, pack("evaluation", self.arrays, {"held_out": self.held_out, "warnings": self.warnings})
        )

    def __len__(self) -> int:
        return len(self.arrays["tokens"])
