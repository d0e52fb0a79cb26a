"""Packs tokens into blocks: running text is joined and cut, and whole records are padded to size."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import compress, groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lmstream.data.counts import EMPTY, SHORT, Counts
from lmstream.data.shard import Arrays, FileSpan, Shard
from lmstream.data.target_counts import LEARNED, UNKNOWN, count_targets
from lmstream.data.text_index import Parts, TextIndex, parts_of
from lmstream.data.texts.records import Text
from lmstream.data.tokenizer.fast import Encoded
from lmstream.data.tokenizer.tokenizer import Tokenizer

_SPAN = np.dtype([("start", "<i8"), ("length", "<i8"), ("text", "<i8")])
Spans = NDArray[np.void]  # of joined ids; each has a "start", a "length", and the index of its "text"


class Joined(NamedTuple):
    """The ids of texts, end to end, with their special tokens."""

    texts: list[Text]  # those that are kept
    ids: NDArray[Any]
    lengths: NDArray[Any]
    counts: Counts  # of the texts, but not yet of blocks


def join_and_cut(
    texts: Sequence[Text],
    tokenizer: Tokenizer,
    width: int,
    short_texts: str,
    opening: Sequence[int],
    end_id: int,
) -> Shard:
    """Joins texts, each between `opening` and `end_id`, and cuts them into blocks of `width` tokens.

    A text of fewer than `width` tokens is dropped if `short_texts` is "reject".
    """
    least = width if short_texts == "reject" else 0
    kept, ids, lengths, counts = join_texts(texts, tokenizer, least, opening, end_id)
    counts.blocks, counts.leftover_tokens = divmod(counts.tokens, width)
    tokens = ids[: counts.blocks * width].reshape(-1, width)
    files = [text.file for text in kept]
    index = TextIndex.of(kept, _cut_parts(lengths, width, counts.blocks))
    return Shard({"tokens": tokens}, _sources(files, lengths, width, counts.blocks), counts, index)


def join_texts(
    texts: Sequence[Text], tokenizer: Tokenizer, least: int, opening: Sequence[int], end_id: int
) -> Joined:
    """Rejects texts that are empty, or have fewer than `least` tokens."""
    counts = Counts()
    ids, lengths = tokenizer.encode(texts)
    begins = np.array([text.begins for text in texts], bool)
    ends = np.array([text.ends for text in texts], bool)
    contents = (text.content for text in texts)
    sizes = np.array([len(each if each.isascii() else each.encode()) for each in contents], int)
    empty = begins & ends & (lengths == 0)
    short = begins & ends & ~empty & (lengths < least)
    kept = ~(empty | short)
    for reason, which in ((SHORT, short), (EMPTY, empty)):
        counts.reject(reason, int(which.sum()), int(sizes[which].sum()))
    counts.measure(lengths[~empty], begins[~empty], short[~empty])
    ids = ids.astype(tokenizer_dtype(tokenizer))
    ids = ids if kept.all() else ids[np.repeat(kept, lengths)]
    _count_unknown(counts, ids, tokenizer)
    opened = begins & bool(opening)
    joined, new_lengths = _add_special_tokens(ids, lengths[kept], opened[kept], ends[kept], opening, end_id)
    counts.texts, counts.later_parts = int((kept & begins).sum()), int((kept & ~begins).sum())
    counts.text_bytes, counts.tokens = int(sizes[kept].sum()), len(joined)
    return Joined(list(compress(texts, kept)), joined, new_lengths, counts)


def tokenizer_dtype(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def _count_unknown(counts: Counts, ids: NDArray[Any], tokenizer: Tokenizer) -> None:
    """Counts the unknown tokens, since the text that they replace cannot be learned."""
    unknown_id = tokenizer.pretrained.unk_token_id
    # A byte-level tokenizer needs no unknown token, and may use its end token as `unk_token`.
    unknown = 0 if unknown_id in (None, tokenizer.end_id) else int(np.count_nonzero(ids == unknown_id))
    count_targets(counts, {LEARNED: len(ids) - unknown, UNKNOWN: unknown})


def _add_special_tokens(
    ids: NDArray[Any],
    lengths: NDArray[Any],
    opened: NDArray[Any],
    ends: NDArray[Any],
    opening: Sequence[int],
    end_id: int,
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Inserts each text's opening and end tokens. Returns the ids, and the new length of each text."""
    stops = np.cumsum(lengths)
    # Where two texts meet, the end token must be inserted before the next text's opening token.
    indices = np.concatenate([stops[ends], (stops - lengths)[opened]])
    special_ids = [end_id] * int(ends.sum()) + list(opening) * int(opened.sum())
    return np.insert(ids, indices, special_ids) if special_ids else ids, lengths + ends + opened


def _sources(files: list[str], lengths: NDArray[Any], width: int, blocks: int) -> list[FileSpan]:
    sources, first = [], 0
    for file, after in dict(zip(files, np.cumsum(lengths).tolist(), strict=True)).items():
        sources.append((file, first // width, min(blocks, -(-after // width))))
        first = after
    return sources


def _cut_parts(lengths: NDArray[Any], width: int, blocks: int) -> Parts:
    """The parts of texts of these lengths, if they are joined and cut. One ends with each text and block."""
    stops = np.cumsum(lengths)
    edges = np.union1d(stops[stops < blocks * width], np.arange(blocks + 1) * width)
    starts = edges[:-1]
    texts = np.searchsorted(stops, starts, side="right")
    return parts_of(starts // width, starts % width, np.diff(edges), texts, starts - (stops - lengths)[texts])


def padded(rows: Sequence[Any], width: int, pad_value: int, dtype: DTypeLike) -> NDArray[Any]:
    array = np.full((len(rows), width), pad_value, dtype)
    for target, row in zip(array, rows, strict=True):
        target[: len(row)] = row
    return array


def lengths_of(rows: Sequence[Any]) -> NDArray[np.int32]:
    return np.array([len(row) for row in rows], "<i4")


def width_of(blocks: Arrays, multiple: int) -> int:
    """Returns the length of the longest block, rounded up to a multiple of `multiple`."""
    return min(-(-int(blocks["lengths"].max()) // multiple) * multiple, int(blocks["tokens"].shape[1]))


def best_fit(lengths: Sequence[int], width: int) -> list[list[int]]:
    """Packs records by best fit, in their order. Returns the indices of the records in each block."""
    blocks: list[list[int]] = []
    free_space: list[tuple[int, int]] = []
    record = 0
    for length, equals in groupby(lengths):
        stop = record + len(list(equals))
        while record < stop:
            if (index := bisect_left(free_space, (length, 0))) < len(free_space):
                room, block = free_space.pop(index)
            else:
                room, block = width, len(blocks)
                blocks.append([])
            # A block stays the best fit for records of one length, for as long as they fit.
            number = min(stop - record, room // length)
            blocks[block] += range(record, record + number)
            insort(free_space, (room - number * length, block))
            record += number
    return blocks


def spans_of(starts: ArrayLike, lengths: ArrayLike, texts: ArrayLike) -> Spans:
    spans = np.empty(np.size(starts), _SPAN)
    spans["start"], spans["length"], spans["text"] = starts, lengths, texts
    return spans


def marked_blocks(
    ids: NDArray[Any],
    blocks: Sequence[Spans],
    width: int,
    pad_id: int,
    learned: NDArray[np.bool_] | None = None,
) -> Arrays:
    """Lays out packed spans of `ids` as padded blocks.

    `learned` marks those of `ids` that carry loss. By default, all but the first of a span do.
    """
    starts, lengths = (
        np.concatenate([np.zeros(0, int), *(each[name] for each in blocks)]) for name in ("start", "length")
    )
    firsts = np.cumsum(lengths) - lengths
    indices = np.repeat(starts - firsts, lengths) + np.arange(lengths.sum())
    begins = np.zeros(len(indices), bool)
    begins[firsts] = True
    filled = np.array([block["length"].sum() for block in blocks], "<i4")
    is_real = np.arange(width) < filled[:, None]

    def spread(values: NDArray[Any], pad_value: int) -> NDArray[Any]:
        array = np.full(is_real.shape, pad_value, values.dtype)
        array[is_real] = values
        return array

    return {
        "tokens": spread(ids[indices], pad_id),
        "lengths": filled,
        "learned": spread(~begins if learned is None else learned[indices], False),
        "begins": spread(begins, False),
    }


def pack_records(
    records: Sequence[tuple[Sequence[int], NDArray[np.bool_]]], tokenizer: Tokenizer, width: int
) -> tuple[Arrays, list[list[int]]]:
    """Packs records, each of ids and their loss mask, in their order. Also returns those in each block."""
    ids, lengths = Encoded.of([each for each, _ in records])
    learned = np.concatenate([np.zeros(0, bool), *(mask for _, mask in records)])
    spans = spans_of(np.cumsum(lengths) - lengths, lengths, np.arange(len(records)))
    blocks = best_fit(lengths.tolist(), width)
    ids = ids.astype(tokenizer_dtype(tokenizer))
    return marked_blocks(ids, [spans[each] for each in blocks], width, tokenizer.end_id, learned), blocks


def wasted_share(counts: Counts, width: int) -> float:
    """The share of padding and of left-over tokens, if every block is trained on at its full width."""
    room = counts.blocks * width + counts.leftover_tokens
    return 1 - (counts.tokens - counts.leftover_tokens) / room if room else 0.0


def shard_of(arrays: Arrays, texts: Sequence[Text], parts: Parts, counts: Counts) -> Shard:
    """Builds a shard from padded blocks, which hold these `parts` of `texts`."""
    counts.blocks, counts.tokens = len(arrays["tokens"]), int(arrays["lengths"].sum())
    runs: dict[str, list[list[int]]] = {}
    for row, text in zip(parts["row"].tolist(), parts["text"].tolist(), strict=True):
        if (spans := runs.setdefault(texts[text].file, [])) and spans[-1][1] >= row:
            spans[-1][1] = row + 1
        else:
            spans.append([row, row + 1])
    sources: list[FileSpan] = [(name, first, after) for name, spans in runs.items() for first, after in spans]
    return Shard(arrays, sources, counts, TextIndex.of(texts, parts))


def whole_blocks(arrays: Arrays, texts: ArrayLike) -> Parts:
    """The parts of blocks that each hold one text, whose index is in `texts`."""
    return parts_of(np.arange(len(arrays["lengths"])), 0, arrays["lengths"], texts)


def packed_parts(arrays: Arrays, texts: ArrayLike, offsets: ArrayLike = 0) -> Parts:
    """The parts of `marked_blocks`. `texts` has the index of each one's text, block after block."""
    rows, columns = np.nonzero(arrays["begins"])
    starts = (np.cumsum(arrays["lengths"]) - arrays["lengths"])[rows] + columns
    return parts_of(rows, columns, np.diff(starts, append=arrays["lengths"].sum()), texts, offsets)
