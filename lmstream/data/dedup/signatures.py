"""Hashes the runs of words in many texts at once, and makes each text's MinHash signature from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmstream.data.documents.scripts import UNSPACED_ALPHABETS, UNSPACED_SYLLABLES
from lmstream.data.texts.paragraphs import are_letters

Hashes = NDArray[np.uint64]

# A signature keeps one byte of each of 128 minima. Its 16 bands of 8 bytes are then their own keys: two texts
# share a band with a chance of 99.5% if 2% of their words differ, and of 6% if half of their shingles do.
BANDS = 16
SHINGLE_WORDS = 4
SIMILAR = 0.7  # the share of equal bytes from which two texts are near copies
_STANDARD_ERRORS = 2
_LEAST_SHINGLES = 8  # a shorter text has no signature, and can only be an exact copy
_SIGNED_AT_ONCE = 2000  # texts; the library returns a Python integer for each byte of a signature
_ODD = np.uint64(0x9E3779B97F4A7C15)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_LETTERS_A_WORD = 4  # on average, in an alphabet without spaces


def _first_two_bytes(ranges: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Says for each pair of bytes whether it begins the UTF-8 of a character in these ranges."""
    table = np.zeros((256, 256), bool)
    for first, last in ranges:
        for code in (*range(first, last, 64), last):
            table[tuple(chr(code).encode()[:2])] = True
    return table


_IN_ALPHABET = _first_two_bytes(UNSPACED_ALPHABETS)
_IS_UNSPACED = _IN_ALPHABET | _first_two_bytes(UNSPACED_SYLLABLES)


class Words(NamedTuple):
    """A hash for each word of some texts, and where each text's words begin, with the total at the end."""

    hashes: Hashes
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[str], whole_words: bool = False) -> "Words":
        """Case, spacing and ASCII punctuation do not count. In a script without spaces, a letter is a word.

        With `whole_words`, an alphabet such as Thai's is cut into parts about as long as its words.
        """
        encoded = [text.lower().replace("\u200b", "").encode(errors="replace") for text in texts]
        data = b" ".join([b"", *encoded, bytes(8)])
        codes = np.frombuffer(data, np.uint8)
        letters = are_letters(codes)
        edges = np.flatnonzero(letters[1:] != letters[:-1])
        edges += 1
        firsts = edges[::2]
        ends = edges[1::2]
        if not data.isascii():
            cuts = np.flatnonzero((codes[1:] >= 0xE0) & letters[:-1]) + 1
            cuts = cuts[_IS_UNSPACED[codes[cuts], codes[cuts + 1]]]
            if whole_words:  # the two letters at a cut decide, so every copy is cut in the same places
                is_inside = (codes[cuts - 1] + codes[cuts + 2]) % _LETTERS_A_WORD > 0
                cuts = cuts[~(is_inside & _IN_ALPHABET[codes[cuts], codes[cuts + 1]])]
            firsts, ends = (np.sort(np.concatenate([each, cuts]), kind="stable") for each in (firsts, ends))
        # A word is known by its length and by its first and last eight bytes.
        lengths, eights = ends - firsts, np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
        mask = _FIRST_BYTES.take(np.minimum(lengths, 8))
        hashes = _mixed(eights[firsts] & mask)
        long = np.flatnonzero(lengths > 8)
        hashes[long] += eights[ends[long] - 8]
        hashes += lengths.view(np.uint64)
        return cls(
            _mixed(hashes), np.searchsorted(firsts, np.cumsum([0, *(len(each) + 1 for each in encoded)]))
        )

    def runs(self, length: int) -> "Words":
        """A hash for each run of so many words within one text."""
        counts = np.maximum(0, np.diff(self.starts) - length + 1)
        total = max(0, len(self.hashes) - length + 1)
        hashes = self.hashes[:total].copy()
        for offset in range(1, length):
            hashes *= _ODD
            hashes += self.hashes[offset : total + offset]
        starts = np.concatenate([[0], np.cumsum(counts)])
        is_within = np.ones(total, bool)
        straddling = (self.starts[1:-1, None] - np.arange(1, length)).ravel()
        is_within[straddling[(straddling >= 0) & (straddling < total)]] = False
        return Words(_mixed(hashes[is_within]), starts)

    def signatures(self) -> Hashes:
        """A row of `BANDS` keys for each text. It is all zeros for a text that is too short."""
        from rensa import RMinHash

        shingles = self.runs(SHINGLE_WORDS)
        counts = np.diff(shingles.starts)
        minima = np.zeros((len(counts), 8 * BANDS), np.uint8)
        is_long = counts >= _LEAST_SHINGLES
        rows = np.flatnonzero(is_long)
        hashes = shingles.hashes if is_long.all() else shingles.hashes[np.repeat(is_long, counts)]
        starts = np.concatenate([[0], np.cumsum(counts[rows])]).astype(np.uint64)
        for first in range(0, len(rows), _SIGNED_AT_ONCE):
            edges = starts[first : first + _SIGNED_AT_ONCE + 1]
            own = hashes[edges[0] : edges[-1]]
            matrix = RMinHash.digest_matrix_from_flat_token_hashes(own, edges - edges[0], 8 * BANDS, 0)
            minima[rows[first : first + _SIGNED_AT_ONCE]] = np.array(matrix.to_rows(), np.uint32)
        return minima.view(np.uint64)


def are_similar(one: Hashes, other: Hashes, common: NDArray[np.floating] | float = 0.0) -> NDArray[np.bool_]:
    """Compares two tables of signatures, row by row.

    `common` is the share of each pair's texts that many others have too, such as a licence. Only the rest
    decides whether they are copies. Fewer bytes of a signature come from that rest, so the limit is lowered
    by the noise that this adds. Where the rest is too small to judge, both texts are kept.
    """
    differing = (one.view(np.uint8) != other.view(np.uint8)).mean(axis=1)
    if_unrelated = (2 - 2 * common) / (2 - common)
    limit = (1 - SIMILAR) * if_unrelated
    added_noise = _standard_error(limit) - if_unrelated * _standard_error(1 - SIMILAR)
    return np.asarray(differing <= limit - _STANDARD_ERRORS * added_noise)


def _standard_error(share: NDArray[np.floating] | float) -> NDArray[np.floating]:
    return np.asarray(np.sqrt(share * (1 - share) / (8 * BANDS)))


def _mixed(values: Hashes) -> Hashes:
    """Changes `values` in place."""
    values *= _ODD
    values ^= values >> np.uint64(29)
    return values
