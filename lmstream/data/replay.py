"""The pool of blocks that data.replay mixes into every batch."""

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


@dataclass(frozen=True)
class ReplayPool:
    """Blocks that the base model wrote. They are taken in a new order each time that they run out."""

    shard: Shard
    share: float  # of all the blocks that are trained on
    seed: int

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
        return [(self.shard, int(orders[turn][offset])) for turn, offset in places]
