"""The pool of blocks that data.replay mixes into every batch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lmstream import atomic
from lmstream.config.schema import Config
from lmstream.data.counts import Counts
from lmstream.data.order import shuffled
from lmstream.data.shard import UNREADABLE, Arrays, Shard, read_shard, shard_bytes
from lmstream.formats import SeedTag, unreadable

_NAME = "text that the base model wrote"  # `peek` shows it in place of a file
_MOST_TURNS = 20
_REPEATED = (
    f"the run has gone through the text of data.replay over {_MOST_TURNS} times, and may learn it by heart:"
    " give a new run more data.replay_tokens"
)


@dataclass(frozen=True)
class ReplayPool:
    """Blocks that the base model wrote. They are taken in a new order each time that they run out."""

    shard: Shard
    share: float  # of all the blocks that are trained on
    seed: int
    warn: Callable[[str, str], None] = lambda topic, text: None

    @classmethod
    def of(cls, blocks: Arrays, share: float, seed: int) -> Self:
        return cls(Shard(blocks, [(_NAME, 0, len(blocks["tokens"]))], Counts()), share, seed)

    @classmethod
    def read(cls, path: Path, config: Config) -> Self | None:
        """Returns None for a run without data.replay."""
        try:
            return cls(read_shard(path), config.data.replay, config.seed) if config.data.replay else None
        except UNREADABLE as error:
            raise unreadable(path, error) from error

    def write(self, path: Path) -> None:
        atomic.write_file(path, shard_bytes("replay", self.shard))

    def due(self, blocks: int, replayed: int, size: int) -> int:
        """How many of a batch of `size` are replayed, after `blocks` of which `replayed` were."""
        return min(size, max(0, int(self.share * (blocks + size) + 0.5) - replayed))

    def take(self, start: int, number: int) -> list[tuple[Shard, int]]:
        places = [divmod(each, len(self.shard)) for each in range(start, start + number)]
        orders = {turn: shuffled(len(self.shard), SeedTag.REPLAY, self.seed, turn) for turn, _ in places}
        if max(orders, default=0) >= _MOST_TURNS:
            self.warn("replay", _REPEATED)
        return [(self.shard, int(orders[turn][offset])) for turn, offset in places]
