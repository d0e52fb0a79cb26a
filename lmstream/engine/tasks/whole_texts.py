"""data.packing=whole: packs texts by best fit (arXiv 2404.10830), so that none that fits a block is cut."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.data.copies import CopyFinder, ScatteredCopies
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.records import Text
from lmstream.data.tokenizer.fast import Encoded
from lmstream.engine.tasks.encoder import Encoder
from lmstream.engine.tasks.fim import Rearranger
from lmstream.engine.tasks.packing import (
    Spans,
    best_fit,
    join_texts,
    marked_blocks,
    packed_parts,
    shard_of,
    spans_of,
)

_MOST_PADDING = 0.01  # of a piece's blocks; above it, long texts are cut further to fill the gaps
_SMALLEST_GAP = 16  # tokens; a shorter part of a text would have too little context to teach anything


@dataclass(frozen=True)
class WholeTextEncoder(Encoder):
    """Packs short texts and the chunks of long ones into padded blocks, and marks where each begins."""

    rearranger: Rearranger | None = field(default=None, kw_only=True)  # set with data.fim

    @property
    def shard_settings(self) -> ShardSettings:
        return {
            "task": "causal",
            "tokenizer": self.spec.tokenizer.fingerprint,
            "data.block_size": self.block_size,
            "data.packing": "whole",
            "data.fim": str(float(self.rearranger.share if self.rearranger else 0)),
        }

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, width, rearranger = self.spec.tokenizer, self.block_size, self.rearranger
        reader = rearranger.format.literal if rearranger else tokenizer
        joined = join_texts(texts, reader, 0, tokenizer.opening, tokenizer.end_id)
        starts, rearranged = rearranger.cut(joined) if rearranger else (_cut(joined.lengths, width), {})
        text_of = np.searchsorted(np.cumsum(joined.lengths), starts, side="right")
        plain = spans_of(starts, np.diff(starts, append=len(joined.ids)), text_of)
        ids, chunks = _with_replacements(joined.ids, plain, rearranged)

        longest_first = np.argsort(-chunks["length"], kind="stable")
        longest_first = longest_first[chunks["length"][longest_first] > 1]  # one token alone has no target
        chosen = [longest_first[each] for each in best_fit(chunks["length"][longest_first].tolist(), width)]
        # In the order of the corpus, an evaluation's stretch of blocks is a stretch of text.
        chosen.sort(key=lambda each: int(each[0]))
        is_cut = joined.lengths[text_of] > width
        divisible = {row: plain[each] for row, each in enumerate(chosen) if is_cut[each].all()}
        blocks = _with_gaps_filled([chunks[each] for each in chosen], divisible, width)

        arrays = marked_blocks(ids, blocks, width, tokenizer.end_id)
        spans = np.concatenate([plain[:0], *blocks])
        # The ids of a rearranged chunk lie after those of all texts, so look up where the chunk was.
        is_moved = spans["start"] >= len(joined.ids)
        moved = np.array(list(rearranged), int)
        places = spans["start"].copy()
        places[is_moved] = starts[moved[np.searchsorted(chunks["start"][moved], places[is_moved])]]
        offsets = places - (np.cumsum(joined.lengths) - joined.lengths)[spans["text"]]
        shard = shard_of(arrays, joined.texts, packed_parts(arrays, spans["text"], offsets), joined.counts)
        shard.counts.leftover_tokens = len(chunks) - len(longest_first)
        shard.counts.tokens += shard.counts.leftover_tokens
        return shard

    def copy_finder(self, eval_blocks: Arrays) -> CopyFinder:
        return ScatteredCopies(eval_blocks)


def _cut(lengths: NDArray[Any], width: int) -> NDArray[np.int64]:
    """Returns where each chunk begins, if texts of these lengths are joined and each is cut to `width`."""
    chunks = -(-lengths // width)
    place_in_text = np.arange(chunks.sum()) - np.repeat(np.cumsum(chunks) - chunks, chunks)
    return np.asarray(np.repeat(np.cumsum(lengths) - lengths, chunks) + place_in_text * width)


def _with_replacements(
    ids: NDArray[Any], chunks: Spans, new: dict[int, list[int]]
) -> tuple[NDArray[Any], Spans]:
    """Appends the `new` ids of some chunks, and points those chunks at them."""
    added, lengths = Encoded.of(list(new.values()))
    chunks = chunks.copy()
    chunks["start"][list(new)] = len(ids) + np.cumsum(lengths) - lengths
    chunks["length"][list(new)] = lengths
    return np.concatenate([ids, added.astype(ids.dtype)]), chunks


def _with_gaps_filled(blocks: list[Spans], divisible: dict[int, Spans], width: int) -> list[Spans]:
    """Empties some blocks into the gaps of the others. Best fit leaves many where a piece has few texts.

    `divisible` has the plain chunks of each block that holds only parts of texts that had to be cut anyway.
    """
    kept = dict(enumerate(blocks))
    gaps = width - np.array([block["length"].sum() for block in blocks], np.int64)
    filled = set[int]()
    for row in sorted(divisible, key=lambda each: -gaps[each]):
        if gaps.sum() <= _MOST_PADDING * width * len(kept):
            break
        if row in filled:
            continue
        gaps[row] = 0
        if (parts := _pour(divisible[row], gaps)) is None:
            break
        del kept[row]
        for target, part in parts:
            kept[target] = np.append(kept[target], part)
            filled.add(target)
    return list(kept.values())


def _pour(chunks: Spans, gaps: NDArray[np.int64]) -> list[tuple[int, Spans]] | None:
    """Cuts chunks to fit the largest `gaps`, which shrink. Returns each part's block, if all fit."""
    parts = []
    for start, length, text in chunks.tolist():
        while length:
            target = int(gaps.argmax())
            if gaps[target] < min(length, _SMALLEST_GAP):
                return None
            size = min(length, int(gaps[target]))
            parts.append((target, spans_of(start, size, text)))
            gaps[target] -= size
            start += size
            length -= size
    return parts
