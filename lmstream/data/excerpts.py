"""Chooses a few short excerpts that cover the scripts, and the other kinds of character, of a corpus."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from lmstream.data.shard import Arrays, all_tokens
from lmstream.data.tokenizer.tokenizer import Tokenizer

_EXCERPT_BYTES = 120
_MOST_BYTES = 3600
_ORDINARY_EXCERPTS = 4  # of each piece, whatever characters they hold
_TOKENS_AROUND = 24
_PART_OF_A_CHARACTER = "\ufffd"


def excerpts_of_texts(texts: Sequence[str]) -> Iterator[str]:
    """Yields the place where each kind of character first occurs, and a few evenly spaced places."""
    joined, seen = "\n".join(texts), set[str]()
    for letter in sorted(set(joined), key=_letters_first):
        if (kind := _kind_of(letter)) not in seen:
            seen.add(kind)
            text = next((each for each in texts if letter in each), "")
            yield _around(text, text.find(letter))
    for number in range(_ORDINARY_EXCERPTS if texts else 0):
        index, share = divmod(number * len(texts) / _ORDINARY_EXCERPTS, 1)
        yield _around(texts[int(index)], int(share * len(texts[int(index)])))


def excerpts_of_blocks(parts: Iterable[Arrays], tokenizer: Tokenizer) -> Iterator[str]:
    """Decodes the place where each kind of character first occurs. That is far cheaper than reading text."""
    is_known, seen = np.zeros(tokenizer.size, bool), set[str | int]()
    for blocks in parts:
        tokens = all_tokens(blocks)
        places = np.flatnonzero(~is_known[tokens])
        ids, firsts = np.unique(tokens[places], return_index=True)
        is_known[ids] = True
        spellings = tokenizer.decode_each(ids.tolist())
        for token, spelling, place in zip(ids.tolist(), spellings, places[firsts].tolist(), strict=True):
            # A token of mere bytes may belong to any script.
            kinds = {token} if _PART_OF_A_CHARACTER in spelling else set(map(_kind_of, spelling))
            if not kinds <= seen:
                seen |= kinds
                before = tokens[max(0, place - _TOKENS_AROUND) : place].tolist()
                after = tokens[place : place + _TOKENS_AROUND].tolist()
                text = tokenizer.decode(before + after, special=False)
                middle = len(tokenizer.decode(before, special=False))
                yield _around(text, middle).strip(_PART_OF_A_CHARACTER)


def choose_excerpts(read: Sequence[str], decoded: Iterable[str]) -> list[str]:
    """Covers as many scripts as fit, and then other kinds. Text as it was read is preferred.

    Decoded text lacks whatever the tokenizer's normalizer has removed.
    """
    preferred = set(read)
    kinds = {text: set(map(_kind_of, text)) for text in [*read, *decoded] if text}
    chosen, covered, room = list[str](), set[str](), _MOST_BYTES

    def gain(text: str) -> tuple[bool, bool, bool, int]:
        new = kinds[text] - covered
        return any(kind[0] in "LM" for kind in new), bool(new), text in preferred, len(new)

    while kinds and room > 0:
        text = max(kinds, key=gain)
        if kinds[text] <= covered and room < _MOST_BYTES // 2:
            break
        chosen.append(text)
        covered |= kinds.pop(text)
        room -= len(text.encode())
    return chosen


@lru_cache(1 << 14)
def _kind_of(letter: str) -> str:
    """Names what a normalizer or a pre-tokenizer may tell apart, such as "M DEVANAGARI" for a vowel sign."""
    category = unicodedata.category(letter)
    if letter.isspace():
        return f"space {letter}"
    if not unicodedata.is_normalized("NFKC", letter):
        return f"unnormalized {category}"
    script = unicodedata.name(letter, "unnamed").split()[0]
    return f"{category[0]} {script}" if category[0] in "LM" else category


def _letters_first(letter: str) -> tuple[bool, str]:
    return not letter.isalpha(), letter


def _around(text: str, place: int) -> str:
    half = _EXCERPT_BYTES // 2
    before = text[max(0, place - half) : place].encode(errors="ignore")[-half:]
    after = text[place : place + half].encode(errors="ignore")[:half]
    return (before + after).decode(errors="ignore")
