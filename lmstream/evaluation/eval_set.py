"""The evaluation set: short stretches of blocks, chosen once, stored, and kept out of training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Self

from lmstream import atomic, phrases
from lmstream.data.copies import CopyFinder, EditedRows, OverlappingRows, Passage, SameRecordRows
from lmstream.data.order import random_keys
from lmstream.data.scan import FirstWindow
from lmstream.data.shard import (
    UNREADABLE,
    Arrays,
    Shard,
    block_at,
    concatenate,
    gather,
    pack,
    record_ranges,
    rows,
    tokens_in,
    unpack,
)
from lmstream.data.source import HeldOut
from lmstream.formats import SeedTag, unreadable

_LONGEST_STRETCH = 8
_STRETCHES_WANTED = 32
_HELD_OUT_SHARE = 0.05
_MAX_LEFT_OUT = 0.5  # if copies fill more than this share of a piece's blocks, they are trained on
_MAX_REPEATS = 8  # a short passage that a piece repeats more often, such as a licence, is trained on
_WARN_FROM_SHARE = 0.01  # warn if this share of the evaluation tokens is trained on


def stretch_length(blocks: int) -> int:
    """Returns how many consecutive blocks make one stretch in an evaluation set of this size."""
    return min(_LONGEST_STRETCH, max(1, blocks // _STRETCHES_WANTED))


def choose_stretches(available: int, wanted: int, seed: int) -> list[range]:
    """Picks `wanted` of `available` blocks: one stretch at a seeded offset in each equal part."""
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
    """The blocks that a run evaluates on, in one named part for each source."""

    arrays: Arrays  # the parts in order, each in stretches of `stretch_length` blocks (its last may be short)
    sizes: dict[str, int]  # the number of blocks in each part
    held_out: dict[str, dict[str, list[int]]]  # rows by part and piece; empty if drawn from data.eval
    warnings: Sequence[str] = ()  # from reading that a resume does not repeat, such as that of data.eval

    @classmethod
    def draw(cls, window: FirstWindow, wanted: int, seed: int, hold_out: bool) -> Self:
        """Draws a set from the first window. A record of several blocks counts as one, and is drawn whole."""
        records = [(i, span) for i, shard in enumerate(window.shards) for span in record_ranges(shard.arrays)]
        in_corpus = window.corpus_blocks * (len(records) / window.counts.blocks)
        most = min(int(in_corpus * _HELD_OUT_SHARE), len(records) // 2) if hold_out else len(records)
        stretches = choose_stretches(len(records), min(wanted, most), seed)
        drawn = [records[index] for stretch in stretches for index in stretch]
        chosen = [(shard_index, row) for shard_index, span in drawn for row in span]
        held_out: dict[str, list[int]] = {}
        for shard_index, row in chosen if hold_out else []:
            held_out.setdefault(str(window.pieces[shard_index]), []).append(row)
        picked = [(window.shards[shard_index], row) for shard_index, row in chosen]
        arrays = gather(picked) if chosen else rows(window.shards[0].arrays, 0, 0)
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
        """Returns the non-empty parts by name, in the form that `Evaluator.evaluate` takes."""
        edges = [0, *accumulate(self.sizes.values())]
        parts = zip(self.sizes, edges, edges[1:], strict=False)
        return {name: ([rows(self.arrays, first, after)], 1) for name, first, after in parts if after > first}

    def held_out_by_position(self, source: str) -> HeldOut:
        """Finds held-out rows by their stored piece and row, under the plan that the set was drawn from."""
        by_content = cache(self.held_out_by_content)
        drawn = cache(lambda: {tokens.tobytes() for tokens in self.arrays["tokens"]})

        def find(piece: int, shard: Shard) -> Sequence[int]:
            held = self.held_out.get(source, {}).get(str(piece), ())
            if all(
                row < len(shard) and block_at(shard.arrays, row)["tokens"].tobytes() in drawn()
                for row in held
            ):
                return held
            return by_content()(piece, shard)  # a lost file or new reading rules have moved its rows

        return find

    def held_out_by_content(self) -> HeldOut:
        """Finds held-out rows by their tokens, for any other plan."""
        if not self.held_out:
            return lambda piece, shard: ()
        is_records = "lengths" in self.arrays
        exact = SameRecordRows(self.arrays) if is_records else OverlappingRows(self.arrays["tokens"])
        edited = EditedRows(self.arrays)
        return lambda piece, shard: sorted({*exact(piece, shard), *edited(piece, shard)})


@dataclass(eq=False)
class Leakage:
    """A `HeldOut` for one source: the rows that are `held_out`, plus rows with copies of evaluation text.

    The rows depend only on the piece and the evaluation set, so a batch stays a function of its position.
    """

    corpus: str  # its name, for messages
    evaluated: EvaluationSet
    find: CopyFinder
    held_out: HeldOut
    _left_out: dict[int, int] = field(default_factory=dict, init=False)  # the number of blocks, by piece
    _trained_on: dict[bytes, Passage] = field(default_factory=dict, init=False)

    def __call__(self, piece: int, shard: Shard) -> Sequence[int]:
        held, found, copies = set(self.held_out(piece, shard)), [], set[int]()
        for passage, occurrences in self.find(shard.arrays) if self.evaluated and shard else ():
            found.append((passage, rows := {row for occurrence in occurrences for row in occurrence} - held))
            if not (passage.is_short and len(occurrences) > _MAX_REPEATS):
                copies |= rows
        if not self.evaluated.held_out or len(copies) > _MAX_LEFT_OUT * len(shard):
            copies = set()
        if copies:
            self._left_out[piece] = len(copies)
        self._trained_on |= {passage.tokens: passage for passage, rows in found if rows - copies}
        return sorted(held | copies)

    def warnings(self) -> dict[str, str]:
        """Returns warnings about the pieces seen so far, by topic."""
        found, passages = {}, self._trained_on.values()
        if number := sum(self._left_out.values()):
            found[f"copies in {self.corpus}"] = (
                f"{self.corpus} holds copies of held-out text, so training leaves out"
                f" {phrases.count(number, 'more block')}"
            )
        tokens = sum(each.length * len(each.blocks) for each in passages)
        if tokens and (share := tokens / tokens_in(self.evaluated.arrays)) >= _WARN_FROM_SHARE:
            blocks = len({block for each in passages for block in each.blocks})
            found[f"evaluation text in {self.corpus}"] = (
                f"{self.corpus} holds copies of text in at least {blocks:,} of the {len(self.evaluated):,}"
                f" evaluation blocks ({share:.0%} of all their tokens). The copies are trained on, so the"
                f" evaluation looks better than it is: {self._remedy}"
            )
        return found

    @property
    def _remedy(self) -> str:
        if not self.evaluated.held_out:
            return "take the texts of data.eval out of data.train"
        return "they are too many to leave out; remove the repeats from the corpus, or set data.eval"
