"""Finds an answer in its context, and cuts a long context into overlapping excerpts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lmstream.data.texts.questions import Answer


def excerpts_over(tokens: int, room: int, overlap: int) -> list[range]:
    starts = range(0, max(1, tokens - overlap) if tokens > room else 1, room - overlap)
    return [range(start, min(start + room, tokens)) for start in starts]


def locate(context: str, answers: Sequence[Answer]) -> tuple[range, bool] | None:
    """Returns the characters of the first unambiguous answer, and whether its offset had to be repaired."""
    for text, start in answers:
        if start is not None and start >= 0 and context.startswith(text, start):
            first = start + len(text) - len(text.lstrip())
            return range(first, first + len(text.strip())), False
    for text, start in answers:
        if (first := context.find(text.strip())) >= 0 and first == context.rfind(text.strip()):
            return range(first, first + len(text.strip())), start is not None
    return None


def tokens_over(offsets: NDArray[Any], characters: range) -> range:
    """Returns the tokens that cover any of these characters."""
    found = np.flatnonzero((offsets[:, 1] > characters.start) & (offsets[:, 0] < characters.stop))
    return range(found[0], found[-1] + 1) if len(found) else range(0)
