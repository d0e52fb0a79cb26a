"""The pool of blocks that data.replay mixes into every batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lmstream.base import atomic
from lmstream.base.config.schema import Config
from lmstream.base.errors import InputError
from lmstream.base.formats import SeedTag, unreadable
from lmstream.data.counts import Counts
from lmstream.data.order import shuffled
from lmstream.data.shard import UNREADABLE, Arrays, Shard, blocks_in, concatenate, shard_bytes, unpack

_NAME = "text that the base model wrote"  # `peek` shows it in place of a file
_STAGE_TURNS = 8  # of a pool that does not store its own
_MOST_TURNS = 20
_REPEATED = (
    f"the run has gone through the text of data.replay over {_MOST_TURNS} times, and may learn it by heart:"
    " give a new run more data.replay_tokens"
)


def _not_written_yet(pool: "ReplayPool") -> None:
    raise InputError(
        "the run has not written that step's text for data.replay yet", "look at an earlier step"
    )


@dataclass
class ReplayPool:
    """Blocks that the base model wrote. They are taken in a new order each time that they run out.

    A pool that grows has `stages`: each is some of its rows, and serves for a few turns. A stage is stored
    before its first block is taken, and never changes, so a batch stays a function of its position.
    """

    shard: Shard
    share: float  # of all the blocks that are trained on
    seed: int
    stages: list[range] = field(default_factory=list)
    base: str = ""  # a digest of the weights that wrote it, which must write every further stage too
    turns: int = _STAGE_TURNS  # that each stage serves for
    warn: Callable[[str, str], None] = lambda topic, text: None
    grow: Callable[["ReplayPool"], None] = _not_written_yet  # must call `add_stage`

    @classmethod
    def of(cls, blocks: Arrays, share: float, seed: int, base: str = "", turns: int = _STAGE_TURNS) -> Self:
        """The pool grows if it is given its `base`."""
        return cls(_shard_of(blocks), share, seed, [range(blocks_in(blocks))] if base else [], base, turns)

    @classmethod
    def read(cls, path: Path, config: Config) -> Self | None:
        """Returns None for a run without data.replay."""
        if not config.data.replay_share:
            return None
        try:
            blocks, notes = unpack(path)
            stages = [range(*stage) for stage in notes.get("stages", ())]
        except UNREADABLE as error:
            raise unreadable(path, error) from error
        base, turns = notes.get("base", ""), notes.get("turns", _STAGE_TURNS)
        return cls(_shard_of(blocks), config.data.replay_share, config.seed, stages, base, turns)

    def write(self, path: Path) -> None:
        stages = [(stage.start, stage.stop) for stage in self.stages]
        atomic.write_file(
            path, shard_bytes("replay", self.shard, stages=stages, base=self.base, turns=self.turns)
        )

    def add_stage(self, blocks: Arrays | None) -> None:
        """Without new `blocks`, the stage goes through all of the old ones."""
        first = 0
        if blocks is not None:
            first = len(self.shard)
            self.shard = _shard_of(concatenate([self.shard.arrays, blocks]))
        self.stages.append(range(first, len(self.shard)))

    def due(self, blocks: int, replayed: int, size: int) -> int:
        """How many of a batch of `size` are replayed, after `blocks` of which `replayed` were."""
        return min(size, max(0, int(self.share * (blocks + size) + 0.5) - replayed))

    def take(self, start: int, number: int) -> list[tuple[Shard, int]]:
        while self.stages and start + number > self.turns * sum(map(len, self.stages)):
            self.grow(self)
        if start + number > _MOST_TURNS * len(self.shard):
            self.warn("replay", _REPEATED)
        places = [self._place(index) for index in range(start, start + number)]
        turns = {(turn, len(rows)) for rows, turn, _ in places}
        orders = {turn: shuffled(size, SeedTag.REPLAY, self.seed, turn) for turn, size in turns}
        return [(self.shard, rows[orders[turn][offset]]) for rows, turn, offset in places]

    def _place(self, index: int) -> tuple[range, int, int]:
        """The rows that the run's `index`th replayed block comes from, the turn, and the offset in it."""
        rows, turns_before = range(len(self.shard)), 0
        for rows in self.stages:
            if index < self.turns * len(rows):
                break
            index -= self.turns * len(rows)
            turns_before += self.turns
        turn, offset = divmod(index, len(rows))
        return rows, turns_before + turn, offset


def _shard_of(blocks: Arrays) -> Shard:
    return Shard(blocks, [(_NAME, 0, blocks_in(blocks))], Counts())
