"""Keeps copies of held-out text out of training, and says how much evaluation text is trained on."""

from collections.abc import Sequence

from lmstream import phrases
from lmstream.data.copies import CopyFinder, Passage
from lmstream.data.shard import Shard, tokens_in
from lmstream.data.source import HeldOut
from lmstream.evaluation.eval_set import EvaluationSet

_MOST_LEFT_OUT = 0.5  # of a piece's blocks
_BOILERPLATE = 8  # a short passage that a piece has more often, such as a licence, costs no blocks
_WORTH_SAYING = 0.01  # of the evaluation's tokens


class Leakage:
    """A `HeldOut` for one source, which adds the copies to the rows that are `held_out` anyway.

    The rows depend only on the piece and the evaluation set, so a batch stays a function of its position.
    """

    def __init__(
        self, corpus: str, evaluated: EvaluationSet, find: CopyFinder, held_out: HeldOut, version: int
    ) -> None:
        self._corpus, self._evaluated, self._find, self._held_out = corpus, evaluated, find, held_out
        self._version = version
        self._left_out: dict[int, int] = {}  # blocks, by piece
        self._trained_on: dict[bytes, Passage] = {}

    def __call__(self, piece: int, shard: Shard) -> Sequence[int]:
        held, found, copies = set(self._held_out(piece, shard)), [], set[int]()
        for passage, places in self._find(shard.arrays) if self._evaluated and shard else ():
            found.append((passage, rows := {row for place in places for row in place} - held))
            if not (passage.is_short and len(places) > _BOILERPLATE):
                copies |= rows
        if self._version < 2 or not self._evaluated.held_out or len(copies) > _MOST_LEFT_OUT * len(shard):
            copies = set()
        if copies:
            self._left_out[piece] = len(copies)
        self._trained_on |= {passage.tokens: passage for passage, rows in found if rows - copies}
        return sorted(held | copies)

    def warnings(self) -> dict[str, str]:
        """By topic, about the pieces seen so far."""
        found, passages = {}, self._trained_on.values()
        if number := sum(self._left_out.values()):
            found[f"copies in {self._corpus}"] = (
                f"{self._corpus} holds copies of held-out text, so training leaves out"
                f" {phrases.count(number, 'more block')}"
            )
        tokens = sum(each.length * len(each.blocks) for each in passages)
        if tokens and (share := tokens / tokens_in(self._evaluated.arrays)) >= _WORTH_SAYING:
            blocks = len({block for each in passages for block in each.blocks})
            found[f"evaluation text in {self._corpus}"] = (
                f"{self._corpus} holds copies of text in at least {blocks:,} of the {len(self._evaluated):,}"
                f" evaluation blocks ({share:.0%} of all their tokens). The copies are trained on, so the"
                f" evaluation looks better than it is: {self._remedy}"
            )
        return found

    @property
    def _remedy(self) -> str:
        if not self._evaluated.held_out:
            return "take the texts of data.eval out of data.train"
        if self._version < 2:
            return "this run has data.version=1, and a new run leaves such copies out"
        return "they are too many to leave out; remove the repeats from the corpus, or set data.eval"
