"""The evaluation set: short stretches of blocks, chosen once, stored, and kept out of training."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from lmstream.base import atomic, phrases
from lmstream.base.formats import SeedTag, unreadable
from lmstream.data.copies import CopyFinder, EditedRows, GroupKeys, OverlappingRows, Passage, SameRecordRows
from lmstream.data.order import random_keys, seed_for
from lmstream.data.scan import FirstWindow
from lmstream.data.shard import (
    UNREADABLE,
    Arrays,
    Shard,
    block_at,
    blocks_in,
    concatenate,
    gather,
    laid_out_like,
    pack,
    record_ranges,
    rows,
    tokens_in,
    unpack,
)
from lmstream.data.source import HeldOut
from lmstream.training.evaluation.coverage import Coverage

_LONGEST_STRETCH = 8
_STRETCHES_WANTED = 32
_HELD_OUT_SHARE = 0.05
_WARN_FROM_SHARE = 0.01  # warn if this share of the evaluation tokens is trained on

_Record = tuple[int, range]  # a shard of the window, and rows of it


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


def _choose_groups(records: list[_Record], keys: list[bytes], wanted: int, seed: int) -> list[_Record]:
    """Picks about `wanted` records in whole groups. At least half of the groups are left."""
    by_key: dict[bytes, list[_Record]] = {}
    for key, record in zip(keys, records, strict=True):
        by_key.setdefault(key, []).append(record)
    groups = [group for group in by_key.values() if 2 * len(group) <= len(records)]
    if not (wanted and groups):
        return []
    number = max(1, min(round(wanted * len(groups) / sum(map(len, groups))), len(groups) // 2))
    stretches = choose_stretches(len(groups), number, seed)
    return [record for stretch in stretches for index in stretch for record in groups[index]]


@dataclass(frozen=True)
class EvaluationSet:
    """The blocks that a run evaluates on from its first step, in one named part for each source.

    `at` and `final` give the set that stands for more of the text later in the run, where there is one.
    """

    arrays: Arrays  # the parts in order, each in stretches of `stretch_length` blocks (its last may be short)
    sizes: dict[str, int]  # the number of blocks in each part
    held_out: dict[str, dict[str, list[int]]]  # rows by part and piece; empty if drawn from data.eval
    warnings: Sequence[str] = ()  # from reading that a resume does not repeat, such as that of data.eval
    most_left_out: float = 0.5  # if copies fill more than this share of a piece's blocks, they are trained on
    shared_files: dict[str, list[str]] = field(default_factory=dict)  # with data.eval, by training source
    whole: "EvaluationSet | None" = None  # all of a small data.eval, if that is more than `arrays`
    scores_whole: bool = False
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by part
    later: dict[str, dict[str, Arrays]] = field(default_factory=dict)  # by part and piece; filled when read

    @classmethod
    def draw(
        cls, window: FirstWindow, wanted: int, seed: int, hold_out: bool, keys_of: GroupKeys | None = None
    ) -> Self:
        """Draws a set from the first window. A record of several blocks counts as one, and is drawn whole."""
        spans = [(i, span) for i, shard in enumerate(window.shards) for span in record_ranges(shard.arrays)]
        in_corpus = window.corpus_blocks * (len(spans) / window.counts.blocks)
        most = min(int(in_corpus * _HELD_OUT_SHARE), len(spans) // 2) if hold_out else len(spans)
        if hold_out and keys_of:
            keys = [key for shard in window.shards for key in keys_of(shard.arrays)]
            drawn = _choose_groups(spans, keys, min(wanted, most), seed)
        else:
            stretches = choose_stretches(len(spans), min(wanted, most), seed)
            drawn = [spans[index] for stretch in stretches for index in stretch]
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
    def of(cls, parts: Mapping[str, Arrays]) -> Self:
        sizes = {name: blocks_in(part) for name, part in parts.items()}
        return cls(concatenate(list(parts.values())), sizes, {})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            arrays, notes = unpack(path)
            end = 0

            def take(number: int) -> Arrays:
                nonlocal end
                end += number
                return rows(arrays, end - number, end)

            first = take(sum(notes["sizes"].values()))
            if sizes := notes.get("whole"):
                notes["whole"] = cls(take(sum(sizes.values())), sizes, {})
            notes["later"] = {
                name: {piece: take(number) for piece, number in pieces.items()}
                for name, pieces in notes.get("later", {}).items()
            }
            notes["coverage"] = {name: Coverage.parse(x) for name, x in notes.get("coverage", {}).items()}
            return cls(first, **notes)
        except UNREADABLE as error:
            raise unreadable(path, error) from error

    def write(self, path: Path) -> None:
        """The file has the first set's rows, then those of `whole`, then the later ones."""
        notes = {name: value for name, value in vars(self).items() if name != "arrays"}
        notes["whole"] = self.whole.sizes if self.whole else None
        notes["coverage"] = {name: asdict(each) for name, each in self.coverage.items()}
        notes["later"] = {
            name: {piece: blocks_in(blocks) for piece, blocks in pieces.items()}
            for name, pieces in self.later.items()
        }
        parts = [self.arrays, *([self.whole.arrays] if self.whole else []), *self.later_draws]
        atomic.write_file(path, pack("evaluation", concatenate(parts), notes))

    def __len__(self) -> int:
        return len(self.arrays["tokens"])

    @property
    def later_draws(self) -> list[Arrays]:
        return [blocks for pieces in self.later.values() for blocks in pieces.values()]

    @property
    def covered(self) -> float | None:
        """The share of the sources' bytes that the blocks are a sample of, if it is known."""
        parts = self.coverage.values()
        return 1 - sum(each.unread for each in parts) / sum(each.size for each in parts) if parts else None

    def parts(self) -> dict[str, Arrays]:
        edges = [0, *accumulate(self.sizes.values())]
        parts = zip(self.sizes, edges, edges[1:], strict=False)
        return {name: rows(self.arrays, first, after) for name, first, after in parts}

    def named(self) -> dict[str, tuple[list[Arrays], int]]:
        """Returns the non-empty parts by name, in the form that `Evaluator.evaluate` takes."""
        return {name: ([part], 1) for name, part in self.parts().items() if blocks_in(part)}

    def at(self, windows: Mapping[str, float]) -> "EvaluationSet":
        """The set of a run that has reached these windows of its first epoch. By default it has read all."""
        parts, coverage = self.parts(), dict(self.coverage)
        for name, planned in self.coverage.items():
            later = self.later.get(name, {})
            for stage in planned.stages:
                if stage.last_window > windows.get(name, np.inf) or not stage.draws.keys() <= later.keys():
                    break
                parts[name] = _exchange(parts[name], concatenate([later[piece] for piece in stage.draws]))
                coverage[name] = Coverage(planned.size, stage.unread)
        return self if coverage == self.coverage else replace(self.of(parts), coverage=coverage)

    def final(self) -> "EvaluationSet":
        """The set that a finished run is scored on."""
        if self.whole and self.scores_whole:
            return replace(self.whole, coverage=self.coverage)
        return self.at({})

    def with_later_draws(self) -> "EvaluationSet":
        """Every block that has been held out so far, for a search by content."""
        return replace(self, arrays=concatenate([self.arrays, *self.later_draws]), later={})

    def held_out_by_position(self, source: str, seed: int) -> HeldOut:
        """Finds held-out rows by their piece and row, under the plan that the set was drawn from.

        A piece that a later stage draws from gives its blocks to `later`, when it is first seen.
        """
        by_content = cache(lambda later_draws: self.held_out_by_content())
        drawn = cache(lambda: {tokens.tobytes() for tokens in self.arrays["tokens"]})
        stages = self.coverage[source].stages if source in self.coverage else []
        draws = {piece: number for stage in stages for piece, number in stage.draws.items()}

        def find(piece: int, shard: Shard) -> Sequence[int]:
            if wanted := draws.get(str(piece)):
                number = min(wanted, len(shard) // 2)
                stretches = choose_stretches(len(shard), number, seed_for(SeedTag.EVAL_SET, seed, piece))
                held = [row for stretch in stretches for row in stretch]
                blocks = gather([(shard, row) for row in held]) if held else rows(self.arrays, 0, 0)
                stored = self.later.setdefault(source, {}).setdefault(str(piece), blocks)
                is_in_place = np.array_equal(stored["tokens"], blocks["tokens"])
            else:
                held = self.held_out.get(source, {}).get(str(piece), [])
                is_in_place = all(
                    row < len(shard) and block_at(shard.arrays, row)["tokens"].tobytes() in drawn()
                    for row in held
                )
            # A lost file or new reading rules may have moved its rows.
            return held if is_in_place else by_content(len(self.later_draws))(piece, shard)

        return find

    def held_out_by_content(self) -> HeldOut:
        """Finds one source's held-out rows by their tokens, for any other plan."""
        if not self.held_out:
            return lambda piece, shard: ()
        drawn, searches = self.with_later_draws().arrays, list[HeldOut]()

        def find(piece: int, shard: Shard) -> Sequence[int]:
            if not searches and blocks_in(arrays := laid_out_like(drawn, shard.arrays)):
                exact = SameRecordRows(arrays) if "lengths" in arrays else OverlappingRows(arrays["tokens"])
                searches.extend([exact, EditedRows(arrays)])
            return sorted({row for search in searches for row in search(piece, shard)})

        return find


def _exchange(blocks: Arrays, new: Arrays) -> Arrays:
    """Thins `blocks` out evenly, to make room for the `new` ones."""
    size = blocks_in(blocks)
    number = max(0, size - blocks_in(new))
    kept = (2 * np.arange(number) + 1) * size // max(1, 2 * number)
    return concatenate([{name: array[kept] for name, array in blocks.items()}, new])


@dataclass(eq=False)
class Leakage:
    """A `HeldOut` for one source: the rows that are `held_out`, plus rows with copies of evaluation text.

    The rows depend only on the piece and the evaluation set, so a batch stays a function of its position.
    """

    corpus: str  # its name, for messages
    searched: Arrays  # the evaluation blocks that `find` looks for
    find: CopyFinder
    held_out: HeldOut
    what: str  # the evaluation text, for messages
    unit: str  # "block", or "more block" if some are held out anyway
    most_left_out: float
    shared_files: Collection[str]
    _left_out: dict[int, int] = field(default_factory=dict, init=False)  # the number of blocks, by piece
    _trained_on: dict[bytes, Passage] = field(default_factory=dict, init=False)

    def __call__(self, piece: int, shard: Shard) -> Sequence[int]:
        held, found = set(self.held_out(piece, shard)), []
        spans = (range(first, after) for file, first, after in shard.sources if file in self.shared_files)
        copies = {row for span in spans for row in span} - held
        for copy in self.find(shard.arrays) if blocks_in(self.searched) and shard else ():
            found.append((copy.passage, rows := {row for place in copy.places for row in place} - held))
            if not copy.is_boilerplate:
                copies |= rows
        if len(copies) > self.most_left_out * len(shard):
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
                f"{self.corpus} holds {self.what}, so training leaves out {phrases.count(number, self.unit)}"
            )
        tokens = sum(each.length * len(each.blocks) for each in passages)
        if tokens and (share := tokens / tokens_in(self.searched)) >= _WARN_FROM_SHARE:
            blocks = len({block for each in passages for block in each.blocks})
            found[f"evaluation text in {self.corpus}"] = (
                f"{self.corpus} repeats text in at least {blocks:,} of the {blocks_in(self.searched):,}"
                f" evaluation blocks ({share:.0%} of all their tokens) too often to leave it out, so the"
                " evaluation looks better than it is: remove the repeats from the corpus"
            )
        return found
