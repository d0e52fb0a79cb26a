"""Running text: texts joined end to end, and cut into rows."""
# MERGED: """Blocks that hold whole records, and are padded to the block size."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lmstream.corpus.records import Text
from lmstream.data.counts import EMPTY, SHORT, Counts
from lmstream.data.shard import Arrays, Shard, Source
from lmstream.data.target_counts import LEARNED, UNKNOWN, count_targets
from lmstream.tokenizer.tokenizer import Tokenizer


def join_and_cut(
    texts: Sequence[Text],
    tokenizer: Tokenizer,
    width: int,
    short_texts: str,
    opening: Sequence[int],
    end_id: int,
) -> Shard:
    """Each text begins with `opening` and ends with `end_id`. One under `width` tokens is short."""
    counts = Counts()
    ids, lengths = tokenizer.encode(texts)
    begins = np.array([text.begins for text in texts], bool)
    ends = np.array([text.ends for text in texts], bool)
    sizes = np.array(
        [len(text.content if text.content.isascii() else text.content.encode()) for text in texts], int
    )
    empty = begins & ends & (lengths == 0)
    short = begins & ends & ~empty & (lengths < width) & (short_texts == "reject")
    kept = ~(empty | short)
    for reason, which in ((SHORT, short), (EMPTY, empty)):
        counts.reject(reason, int(which.sum()), int(sizes[which].sum()))
    counts.measure(lengths[~empty], begins[~empty], short[~empty])
    ids = ids.astype(tokenizer_dtype(tokenizer))
    ids = ids if kept.all() else ids[np.repeat(kept, lengths)]
    _count_unknown(counts, ids, tokenizer)
    joined, framed = _framed(ids, lengths[kept], begins[kept] & bool(opening), ends[kept], opening, end_id)
    counts.texts, counts.later_parts = int((kept & begins).sum()), int((kept & ~begins).sum())
    counts.text_bytes, counts.tokens = int(sizes[kept].sum()), len(joined)
    counts.blocks, counts.leftover_tokens = divmod(counts.tokens, width)
    tokens = joined[: counts.blocks * width].reshape(-1, width)
    files = [text.file for text in compress(texts, kept)]
    return Shard({"tokens": tokens}, _sources(files, framed, width, counts.blocks), counts)


def tokenizer_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def _count_unknown(counts: Counts, ids: NDArray[Any], tokenizer: Tokenizer) -> None:
    """What the tokenizer cannot spell becomes one token, from which the text cannot be learned."""
    unknown_id = tokenizer.pretrained.unk_token_id
    # A byte-level tokenizer needs no such token, and may give the name to its end token.
    unknown = 0 if unknown_id in (None, tokenizer.end_id) else int(np.count_nonzero(ids == unknown_id))
    count_targets(counts, {LEARNED: len(ids) - unknown, UNKNOWN: unknown})


def _framed(
    ids: NDArray[Any],
    lengths: NDArray[Any],
    opened: NDArray[Any],
    ends: NDArray[Any],
    opening: Sequence[int],
    end_id: int,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """With each text's special tokens; and the texts' lengths then."""
    afters = np.cumsum(lengths)
    # At one place, the end of a text goes in before the beginning of the next.
    places = np.concatenate([afters[ends], (afters - lengths)[opened]])
    marks = [end_id] * int(ends.sum()) + list(opening) * int(opened.sum())
    return np.insert(ids, places, marks) if marks else ids, lengths + ends + opened


def _sources(files: list[str], lengths: NDArray[Any], width: int, blocks: int) -> list[Source]:
    sources, first = [], 0
    for file, after in dict(zip(files, np.cumsum(lengths).tolist(), strict=True)).items():
        sources.append((file, first // width, min(blocks, -(-after // width))))
        first = after
    return sources


def padded(rows: Sequence[Any], width: int, filler: int, dtype: DTypeLike) -> NDArray[Any]:
    array = np.full((len(rows), width), filler, dtype)
    for place, row in zip(array, rows, strict=True):
        place[: len(row)] = row
    return array


def lengths_of(rows: Sequence[Any]) -> NDArray[np.int32]:
    return np.array([len(row) for row in rows], "<i4")


def width_of(blocks: Arrays, multiple: int) -> int:
    """As much of these blocks as any of them fills, rounded up to a `multiple`."""
    return min(-(-int(blocks["lengths"].max()) // multiple) * multiple, int(blocks["tokens"].shape[1]))


def best_fit(lengths: Sequence[int], width: int) -> list[list[int]]:
    """The records of each block. Each goes, in turn, into the fullest block that has room for it."""
    blocks: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for record, length in enumerate(lengths):
        if (place := bisect_left(rooms, (length, 0))) < len(rooms):
            room, block = rooms.pop(place)
        else:
            room, block = width, len(blocks)
            blocks.append([])
        blocks[block].append(record)
        insort(rooms, (room - length, block))
    return blocks


def shard_of(arrays: Arrays, files: Iterable[Iterable[str]], counts: Counts) -> Shard:
    """`files` are those of each block."""
    counts.blocks, counts.tokens = len(arrays["tokens"]), int(arrays["lengths"].sum())
    runs: dict[str, list[list[int]]] = {}
    for row, names in enumerate(files):
        for name in dict.fromkeys(names):
            if (own := runs.setdefault(name, [])) and own[-1][1] == row:
                own[-1][1] += 1
            else:
                own.append([row, row + 1])
    sources: list[Source] = [(name, first, after) for name, own in runs.items() for first, after in own]
    return Shard(arrays, sources, counts)
