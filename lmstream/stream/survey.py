"""Two ways to look at a corpus: its first window, and all of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from lmstream.stream.advice import no_blocks
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.counts import Counts
from lmstream.stream.order import windows_of
from lmstream.stream.shard import Shard

_WINDOWS_TRIED = 4
_AHEAD = 4


@dataclass(frozen=True)
class Opening:
    """The first window that has a block. Like any window, it draws from across the corpus."""

    pieces: list[int]
    shards: list[Shard]
    counts: Counts
    corpus_blocks: float  # an estimate


def read_opening(builder: ShardBuilder, seed: int) -> Opening:
    counts, read = Counts(), 0
    for pieces in windows_of(builder.plan, seed, 0)[:_WINDOWS_TRIED]:
        shards = builder.get(pieces)
        read += builder.plan.size_of(pieces)
        for shard in shards:
            counts.add(shard.counts)
        if counts.blocks:
            return Opening(pieces, shards, counts, counts.blocks * builder.plan.size / read)
    raise no_blocks(builder.corpus, counts, builder.encoder.block_size, read, builder.plan.size)


def every_shard(builder: ShardBuilder, counts: Counts, pieces: range | None = None) -> Iterator[Shard]:
    """In corpus order, a few pieces ahead of the caller, adding to `counts`."""
    pieces = range(len(builder.plan)) if pieces is None else pieces
    for done, index in enumerate(pieces):
        builder.request(pieces[done : done + _AHEAD])
        [shard] = builder.get([index], part_of=pieces)
        counts.add(shard.counts)
        yield shard
    if not counts.blocks and len(pieces) == len(builder.plan):
        raise no_blocks(
            builder.corpus, counts, builder.encoder.block_size, builder.plan.size, builder.plan.size
        )
