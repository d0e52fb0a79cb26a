"""Ways to look at a corpus: its first window, and all of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.texts import BadText, Reading, Text
from lmstream.errors import InputError
from lmstream.stream.advice import check_labels, no_blocks
from lmstream.stream.builder import ShardBuilder
from lmstream.stream.counts import Counts
from lmstream.stream.order import windows_of
from lmstream.stream.shard import Shard
from lmstream.watch import Watch

_WINDOWS_TRIED = 4
_AHEAD = 4
_PROBLEMS_SHOWN = 5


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
        check_labels(builder.corpus, counts)
        if counts.blocks:
            return Opening(pieces, shards, counts, counts.blocks * builder.plan.size / read)
    raise no_blocks(builder.corpus, counts, builder.encoder.block_size, read, builder.plan.size)


def first_texts(
    corpus: str, plan: Plan, root: str, reading: Reading, seed: int, setting: str, watch: Watch
) -> Iterator[Text]:
    """Those of the first window that has any, for a `setting` that must be known before they are encoded."""
    reader, counts, read = PieceReader(root, reading, plan.piece_bytes, watch), Counts(), 0
    for pieces in windows_of(plan, seed, 0)[:_WINDOWS_TRIED]:
        for done, index in enumerate(pieces):
            watch(f"settling {setting}", done / len(pieces))
            for record in reader.records(plan.piece(index)):
                if isinstance(record, Text):
                    counts.texts += 1
                    yield record
                elif isinstance(record, BadText):
                    counts.reject_bad(record)
                else:
                    raise InputError(f"{setting} cannot be settled from portable shards", "give it a value")
        if counts.texts:
            return
        read += plan.size_of(pieces)
    del counts.problems[_PROBLEMS_SHOWN:]
    raise no_blocks(corpus, counts, 0, read, plan.size)


def every_shard(builder: ShardBuilder, counts: Counts, pieces: range | None = None) -> Iterator[Shard]:
    """In corpus order, a few pieces ahead of the caller, adding to `counts`."""
    pieces = range(len(builder.plan)) if pieces is None else pieces
    for done, index in enumerate(pieces):
        builder.request(pieces[done : done + _AHEAD])
        [shard] = builder.get([index], part_of=pieces)
        counts.add(shard.counts)
        check_labels(builder.corpus, counts)
        yield shard
    if not counts.blocks and len(pieces) == len(builder.plan):
        raise no_blocks(
            builder.corpus, counts, builder.encoder.block_size, builder.plan.size, builder.plan.size
        )
