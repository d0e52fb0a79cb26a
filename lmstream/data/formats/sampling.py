"""Samples short passages from across a corpus, using memory that depends only on the sample's size."""

import random
from collections.abc import Callable, Iterator

from lmstream.base.progress import ProgressCallback
from lmstream.data.files.plan import Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.texts.records import ReadOptions, Record, Text

MAX_PASSAGE_CHARS = 1000  # characters
_OVERSAMPLING = 4  # this many times more text is read than kept, so that the sample covers more pieces
_MIN_PIECES = 64


def sample_passages(
    plan: Plan,
    root: str,
    options: ReadOptions,
    size: int,
    seed: int,
    seen: Callable[[Record], None],
    on_progress: ProgressCallback,
) -> Iterator[str]:
    """Yields up to `size` bytes of UTF-8. `seen` is called with every record that is read, kept or not."""
    rng = random.Random(seed)
    pieces = _stratified(len(plan), max(_MIN_PIECES, _OVERSAMPLING * size // plan.piece_bytes), rng)
    reader, unread = PieceReader(root, options, plan.piece_bytes, on_progress), plan.size_of(pieces)
    for done, index in enumerate(pieces):  # in order, so that a compressed file is gone through once
        on_progress("drawing the sample", done / len(pieces))
        passages: list[str] = []
        for record in reader.records(plan.piece(index)):
            seen(record)
            passages += cut(record.content) if isinstance(record, Text) else []
        rng.shuffle(passages)
        # Each piece gets a share of the budget. What it does not use passes to the later pieces.
        stored = plan.size_of([index])
        reserved, unread = size - size * stored // max(1, unread), unread - stored
        for passage in passages:
            if size - (length := len(passage.encode())) < reserved:
                break
            size -= length
            yield passage


def _stratified(total: int, wanted: int, rng: random.Random) -> list[int]:
    """Draws one number from each of `wanted` equal parts of range(total), or all numbers if it is short."""
    parts = min(total, wanted)
    return [rng.randrange(total * part // parts, total * (part + 1) // parts) for part in range(parts)]


def cut(text: str) -> Iterator[str]:
    """Splits a text into passages, losing nothing. Cuts after a line, or else before a space."""
    start = 0
    while (limit := start + MAX_PASSAGE_CHARS) < len(text):
        earliest = start + MAX_PASSAGE_CHARS // 2
        places = (text.rfind("\n", earliest, limit) + 1, text.rfind(" ", earliest, limit), limit)
        stop = next(place for place in places if place > 0)
        yield text[start:stop]
        start = stop
    if text:
        yield text[start:]
