"""Keeps copies of held-out text out of training, and reports how much evaluation text is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lmstream import phrases
from lmstream.data.copies import CopyFinder, Passage
from lmstream.data.shard import Shard, tokens_in
from lmstream.data.source import HeldOut
from lmstream.evaluation.eval_set import EvaluationSet

_MAX_LEFT_OUT = 0.5  # if copies fill more than this share of a piece's blocks, they are trained on
_MAX_REPEATS = 8  # a short passage that a piece repeats more often, such as a licence, is trained on
_WARN_FROM_SHARE = 0.01  # warn if this share of the evaluation tokens is trained on


@dataclass(eq=False)
class Leakage:
    """A `HeldOut` for one source: the rows that are `held_out`, plus rows with copies of evaluation text.

    The rows depend only on the piece and the evaluation set, so a batch stays a function of its position.
    """

    corpus: str  # its name, for messages
    evaluated: EvaluationSet
    find: CopyFinder
    held_out: HeldOut
    version: int  # data.version
    _left_out: dict[int, int] = field(default_factory=dict, init=False)  # the number of blocks, by piece
    _trained_on: dict[bytes, Passage] = field(default_factory=dict, init=False)

    def __call__(self, piece: int, shard: Shard) -> Sequence[int]:
        held, found, copies = set(self.held_out(piece, shard)), [], set[int]()
        for passage, occurrences in self.find(shard.arrays) if self.evaluated and shard else ():
            found.append((passage, rows := {row for occurrence in occurrences for row in occurrence} - held))
            if not (passage.is_short and len(occurrences) > _MAX_REPEATS):
                copies |= rows
        if self.version < 2 or not self.evaluated.held_out or len(copies) > _MAX_LEFT_OUT * len(shard):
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
        if self.version < 2:
            return "this run has data.version=1, and a new run leaves such copies out"
        return "they are too many to leave out; remove the repeats from the corpus, or set data.eval"
