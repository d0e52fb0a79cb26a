"""Two ways to look at a corpus: its first window, and all of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from lmstream.stream.advice import no_blocks
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.counts import Counts
from lmstream.stream.order import windows_of
from lmstream.stream.shard import Shard

_WINDOWS_TRIED = 4


@dataclass(frozen=True)
class Opening:
    """The first window that has a block. Like any window, it draws from across the corpus."""

    pieces: list[int]
    shards: list[Shard]
    counts: Counts
    corpus_blocks: float  # an estimate


def read_opening(builder: ShardBuilder, seed: int, corpus: str) -> Opening:
    counts, read = Counts(), 0
    for pieces in windows_of(builder.plan, seed, 0)[:_WINDOWS_TRIED]:
        shards = builder.get(pieces)
        read += builder.plan.size_of(pieces)
        for shard in shards:
            counts.add(shard.counts)
        if counts.blocks:
            return Opening(pieces, shards, counts, counts.blocks * builder.plan.size / read)
    raise no_blocks(corpus, counts, builder.encoder.block_size, read, builder.plan.size)


def every_shard(builder: ShardBuilder, corpus: str, counts: Counts) -> Iterator[Shard]:
    """In corpus order, one piece ahead of the caller, adding to `counts`."""
    pieces = range(len(builder.plan))
    for index in pieces:
        builder.request(pieces[index : index + 2])
        [shard] = builder.get([index], part_of=pieces)
        counts.add(shard.counts)
        yield shard
    if not counts.blocks:
        raise no_blocks(corpus, counts, builder.encoder.block_size, builder.plan.size, builder.plan.size)
