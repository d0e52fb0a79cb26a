"""Prompts a model with the starts of texts, and counts the tokens that it gives back word for word."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.engine.engine import Engine

# Of a prompt, and of the passage that must follow it for a text to count as recited. A short text is halved.
PASSAGE_TOKENS = 32
SHORTEST_TEXT = 16  # tokens; any model may guess the second half of a shorter one
# A reply goes on only while it is right, and most go wrong at once.
_ROUNDS = (4, 28, 32, 64, 64, 64)
MOST_TOKENS = sum(_ROUNDS)


class Probe(NamedTuple):
    """The start of a text, and the tokens that follow it."""

    prompt: list[int]
    rest: list[int]
    start: int = 0  # where in the prompt a chat's reply begins

    @classmethod
    def of(
        cls, tokens: NDArray[Any], learned: NDArray[np.bool_], least: int = SHORTEST_TEXT
    ) -> "Probe | None":
        """Divides the longest stretch that carries loss. In a chat, the prompt has all the earlier turns."""
        edges = np.flatnonzero(np.diff(learned, prepend=False, append=False)).reshape(-1, 2)
        start, stop = max(edges.tolist(), key=lambda each: each[1] - each[0], default=(0, 0))
        if stop - start < least:
            return None
        middle = start + min(PASSAGE_TOKENS, (stop - start) // 2)
        prompt, rest = tokens[:middle], tokens[middle:stop][:MOST_TOKENS]
        return cls(prompt.tolist(), rest.tolist(), start if start > 1 else 0)  # no first token carries loss

    def is_recited(self, matched: int) -> bool:
        return matched >= min(PASSAGE_TOKENS, len(self.rest))


def matched_tokens(
    engine: Engine, probes: Sequence[Probe], tokenizer: Tokenizer, show: Callable[[float], None]
) -> list[int]:
    """How many tokens of each `rest` the model writes before its first mistake, decoding greedily.

    The probes and the result are in the tokens of `tokenizer`, which need not be the model's.
    """
    own = engine.task.spec.tokenizer
    if own.fingerprint == tokenizer.fingerprint:
        return _match(engine, probes, show)
    translated = [_translate(probe, tokenizer, own) for probe in probes]
    counts = []
    for probe, other, matched in zip(probes, translated, _match(engine, translated, show), strict=True):
        missing = own.count_bytes(other.rest[matched:])
        sizes = np.cumsum([tokenizer.count_bytes([token]) for token in probe.rest])
        counts.append(int(np.searchsorted(sizes, sizes[-1] - missing, side="right")))
    return counts


def _match(engine: Engine, probes: Sequence[Probe], show: Callable[[float], None]) -> list[int]:
    matched, left = [0] * len(probes), list(range(len(probes)))
    stop_ids = [engine.task.spec.tokenizer.end_id]
    for done, most in enumerate(_ROUNDS):
        if not (left := [row for row in left if matched[row] < len(probes[row].rest)]):
            break
        contexts = [probes[row].prompt + probes[row].rest[: matched[row]] for row in left]
        tokens = min(most, max(len(probes[row].rest) - matched[row] for row in left))
        replies = engine.reply(contexts, tokens, stop_ids, partial(_show_round, show, done))
        right = []
        for row, reply in zip(left, replies, strict=True):
            shared = _shared_length(reply, probes[row].rest[matched[row] :])
            matched[row] += shared
            right += [row] * (shared == len(reply))
        left = right
    return matched


def _translate(probe: Probe, source: Tokenizer, target: Tokenizer) -> Probe:
    start = probe.prompt[_shared_length(probe.prompt, source.opening) :]
    prompt = target.opening + target.plain_ids(source.decode(start))
    whole = target.opening + target.plain_ids(source.decode(start + probe.rest))
    middle = max(1, _shared_length(prompt, whole))  # the prompt may end inside one of the target's tokens
    return Probe(whole[:middle], whole[middle:])


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _show_round(show: Callable[[float], None], done: int, fraction: float) -> None:
    show((done + fraction) / len(_ROUNDS))
