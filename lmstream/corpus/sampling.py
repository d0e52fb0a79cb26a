"""A sample of short passages from across a corpus, in memory that depends only on the sample's size."""

import random
from collections.abc import Callable, Iterator

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import ReadOptions, Record, Text
from lmstream.progress import ProgressCallback

LONGEST_PASSAGE = 1000  # characters
_SPREAD = 4  # pieces read for each piece's worth kept
_FEWEST_PIECES = 64


def draw_passages(
    plan: Plan,
    root: str,
    reading: ReadOptions,
    size: int,
    seed: int,
    seen: Callable[[Record], None],
    on_progress: ProgressCallback,
) -> Iterator[str]:
    """Up to `size` bytes of UTF-8. `seen` is shown every record read, kept or not."""
    chance = random.Random(seed)
    pieces = spread(len(plan), max(_FEWEST_PIECES, _SPREAD * size // plan.piece_bytes), chance)
    reader, unread = PieceReader(root, reading, plan.piece_bytes, on_progress), plan.size_of(pieces)
    for done, index in enumerate(pieces):  # in order, so that a compressed file is gone through once
        on_progress("drawing the sample", done / len(pieces))
        passages: list[str] = []
        for record in reader.records(plan.piece(index)):
            seen(record)
            passages += cut(record.content) if isinstance(record, Text) else []
        chance.shuffle(passages)
        # What a piece cannot give passes to those after it.
        stored = plan.size_of([index])
        floor, unread = size - size * stored // max(1, unread), unread - stored
        for passage in passages:
            if size - (length := len(passage.encode())) < floor:
                break
            size -= length
            yield passage


def spread(total: int, wanted: int, chance: random.Random) -> list[int]:
    """One number from each of `wanted` equal parts of range(total), or all of it."""
    parts = min(total, wanted)
    return [chance.randrange(total * part // parts, total * (part + 1) // parts) for part in range(parts)]


def cut(text: str) -> Iterator[str]:
    """Loses nothing. Cuts after a line, or else before a space, so that words stay whole."""
    start = 0
    while (limit := start + LONGEST_PASSAGE) < len(text):
        earliest = start + LONGEST_PASSAGE // 2
        places = (text.rfind("\n", earliest, limit) + 1, text.rfind(" ", earliest, limit), limit)
        stop = next(place for place in places if place > 0)
        yield text[start:stop]
        start = stop
    if text:
        yield text[start:]
