"""Finds the paragraphs of many texts at once, and gives each a key.

Lines are grouped into *sentences*, which end where a line ends one, and those into *blocks*, which end at a
line without letters and where a comment begins or ends. A paragraph is as few sentences of one block as are
long enough, so a header is found even if no blank line follows it. Code is never part of one.

Drop lists store the keys. A change to these rules needs a new format for them.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Sizes are in bytes of letters and digits.
_LEAST_SIZE = 80  # about 16 words. What is shorter recurs by nature, like a heading or a greeting.
_SHORT_LINE = 32  # wrapped prose has no such line within a sentence
_WORDY = 7  # spaces in a line; a list of names has as many, but also a comma for each
_LETTERS_A_SIGN = 15  # code has more signs than one in so many letters

_IS_SIGN = np.isin(np.arange(256), list(b"=_{[(<;|\\"))
_COMMENT_STARTS = ("#", "//", "/*", "*", "--", ";", "%", "<!")
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？", "।", "؟")
# Code that looks like a comment: C's #include and its like, a script's first line, and //go:build.
_DIRECTIVES = (b"#if", b"#el", b"#en", b"#de", b"#un", b"#in", b"#pr", b"#er", b"#!/", b"//g")


def _pairs(marks: Iterable[bytes]) -> Flags:
    """Says for each pair of bytes whether it begins with one of these marks."""
    table = np.zeros((256, 256), bool)
    for mark in marks:
        table[tuple(mark[:2])] = True
    return table


_BEGINS_COMMENT = _pairs(each.encode() for each in _COMMENT_STARTS)
_BEGINS_QUOTATION = _pairs([b'""', b"''", b"/*"])
_BEGINS_INDENTED = _pairs([b"\t", b"  "])
# These take a line's last byte first.
_ENDS_SENTENCE = _pairs(each.encode()[::-1] for each in _SENTENCE_ENDS if each.isascii())
_ENDS_WIDE_SENTENCE = _pairs(each.encode()[::-1] for each in _SENTENCE_ENDS if not each.isascii())
_ENDS_STATEMENT = _pairs(each.encode() for each in ":;,{}()[]")
_ENDS_QUOTATION = _pairs([b'""', b"''", b"/*", b">-"])


def are_letters(codes: NDArray[np.uint8]) -> Flags:
    """Which bytes of UTF-8 belong to letters or digits. All beyond ASCII are taken to."""
    return np.asarray(((codes | 32) - ord("a") < 26) | (codes - ord("0") < 10) | (codes >= 128))


class Paragraphs(NamedTuple):
    """For each paragraph: its key, the number of its text, its first line from 0, and the line after it.

    Paragraphs may overlap. Case, punctuation, comment marks and the wrapping of lines do not change a key.
    """

    keys: NDArray[np.uint64]
    texts: Numbers
    firsts: Numbers
    stops: Numbers
    extents: NDArray[np.float64]  # two rows: where each begins and ends, as shares of its text's letters

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Paragraphs":
        lines = _Lines(texts)
        sentences = _Sentences(lines)
        long = sentences.long_enough()
        short, context = sentences.short_blocks()
        firsts, stops = np.concatenate([long, short], axis=1)
        starts, ends = sentences.offsets[np.concatenate([long, context], axis=1)].tolist()
        hashed = map(lines.letters.__getitem__, map(slice, starts, ends))
        keys = np.fromiter(map(xxh3_64_intdigest, hashed), np.uint64, len(starts))
        # The context of a short block may be that of its neighbour too.
        places = sentences.offsets[short[0]] - sentences.offsets[context[0]] + 1
        keys[long.shape[1] :] += places.astype(np.uint64)
        owners = sentences.texts[firsts]
        before = lines.firsts[owners]
        text_start, text_end = sentences.offsets[sentences.of_text[:, firsts]]
        extents = (sentences.offsets[np.stack([firsts, stops])] - text_start) / (text_end - text_start)
        return cls(
            keys, owners, sentences.firsts[firsts] - before, sentences.stops[stops - 1] - before, extents
        )


class _Lines:
    """What each line of some texts is like. An empty line follows each text."""

    def __init__(self, texts: Sequence[str]) -> None:
        encoded = [text.encode(errors="replace") for text in texts]
        codes = np.frombuffer(b"\n\n".join([*encoded, b"\n\n"]), np.uint8)
        ends_line = codes == ord("\n")
        starts = _line_starts(ends_line)
        self.firsts = np.searchsorted(starts, np.cumsum([0, *(len(each) + 2 for each in encoded)]))
        margin = _bytes_at(codes, starts[:-1], 1)
        self.is_indented = _BEGINS_INDENTED[margin]

        codes = codes.compress((codes > ord(" ")) | ends_line)
        edges = _line_starts(codes == ord("\n"))
        is_letter = are_letters(codes)
        marks = codes.compress(~is_letter)
        mark_edges = _line_starts(marks == ord("\n"))
        self.letters = (codes | (codes < 128) * np.uint8(32)).compress(is_letter).tobytes()  # in lower case
        self.sizes = np.diff(edges - mark_edges)
        self.signs = np.add.reduceat(_IS_SIGN.take(marks), mark_edges[:-1], dtype=np.int64)
        beginning = _bytes_at(codes, edges[:-1], 1)
        ending = _bytes_at(codes, edges[1:] - 2, -1)
        self.ends_sentence = _ENDS_SENTENCE[ending] | _ENDS_WIDE_SENTENCE[ending]
        self.is_code = (self.signs * _LETTERS_A_SIGN > self.sizes) & _ENDS_STATEMENT[ending]
        self.is_comment = _BEGINS_COMMENT[beginning]
        is_terse = (self.signs > 0) | (self.sizes < _SHORT_LINE) | (margin[1] > ord(" "))
        doubtful = np.flatnonzero(self.is_comment & is_terse & ~self.ends_sentence)
        firsts = np.ndarray(len(codes) - 2, "S3", codes, strides=(1,))[edges[doubtful]]
        self.is_code[doubtful[np.isin(firsts, _DIRECTIVES)]] = True
        spaces = np.diff(starts - edges)
        is_wordy = (self.sizes >= _SHORT_LINE) & (spaces >= np.maximum(_WORDY, 2 * np.diff(mark_edges)))
        is_foreign = ending[0] >= 128  # Thai has neither spaces nor full stops
        self.is_prose = self.ends_sentence | self.is_comment | is_wordy | is_foreign
        self.ends_block = _ENDS_QUOTATION[ending] | self.is_code
        self.ends_block[:-1] |= (_BEGINS_QUOTATION[beginning] | self.is_code | (self.sizes == 0))[1:]
        self.ends_block[:-1] |= np.diff(self.is_comment)


class _Sentences:
    """The sentences of some texts. A range of them is a column of two numbers: its first, and its stop."""

    def __init__(self, lines: _Lines) -> None:
        has_letters = lines.sizes > 0
        ends = has_letters & (lines.ends_block | lines.ends_sentence | (lines.sizes < _SHORT_LINE))
        self.stops = np.flatnonzero(ends) + 1
        self.firsts = np.flatnonzero(has_letters & np.roll(ends | ~has_letters, 1))
        self.texts = np.searchsorted(lines.firsts, self.firsts, "right") - 1

        def totals(values: NDArray[np.generic]) -> Numbers:
            return np.concatenate([[0], np.cumsum(values * has_letters, dtype=np.int64)[self.stops - 1]])

        self.offsets = totals(lines.sizes)  # in `lines.letters`, with the end at the end
        self._prose = totals(lines.is_prose)
        self._is_comment = lines.is_comment[self.firsts]
        self.of_text = _extents(np.diff(self.texts) > 0, len(self.texts))
        is_code = np.diff(totals(lines.signs)) * _LETTERS_A_SIGN > np.diff(self.offsets)
        is_code |= lines.is_code[self.firsts]
        # What is indented after code belongs to a function, as its docstring does.
        code_before = np.concatenate([[0], np.cumsum(is_code & ~self._is_comment)])
        is_in_body = code_before[:-1] > code_before[self.of_text[0]]
        self._is_fixed = is_code | (lines.is_indented[self.firsts] & is_in_body)
        ends_run = (np.diff(self.texts) > 0) | np.diff(self._is_comment)
        ends_run |= self._is_fixed[1:] | self._is_fixed[:-1]
        self._run = _extents(ends_run, len(self.texts))  # blocks of one kind, without code between them
        self._block = _extents(ends_run | lines.ends_block[self.stops[:-1] - 1], len(self.texts))

    def long_enough(self) -> Numbers:
        """The shortest range of enough size that begins with each sentence, and the one that ends with it."""
        numbers = np.flatnonzero(~self._is_fixed)
        forward = np.stack([numbers, self._after(numbers)])
        backward = np.stack([self._before(numbers + 1), numbers + 1])
        is_new = self._after(backward[0].clip(0)) != backward[1]
        fits_forward = forward[1] <= self._block[1, numbers]
        fits_backward = backward[0] >= self._block[0, numbers]
        ranges = np.concatenate([forward[:, fits_forward], backward[:, fits_backward & is_new]], axis=1)
        return ranges[:, self._are_prose(ranges)]

    def short_blocks(self) -> tuple[Numbers, Numbers]:
        """Each short block, and its context. It recurs only where what is on both sides of it does."""
        numbers = np.flatnonzero((self._block[0] == np.arange(len(self.texts))) & ~self._is_fixed)
        numbers = numbers[self._sizes(self._block[:, numbers]) < _LEAST_SIZE]
        blocks = self._block[:, numbers]
        run = self._run[:, numbers]
        wanted = np.stack([self._before(blocks[0]), self._after(blocks[1])])
        context = wanted.clip(run[0], run[1])
        is_whole = (context == wanted) | (context == self.of_text[:, numbers]) | self._is_comment[numbers]
        chosen = is_whole.all(axis=0) & (self._sizes(context) >= _LEAST_SIZE) & self._are_prose(context)
        return blocks[:, chosen], context[:, chosen]

    def _after(self, firsts: Numbers) -> Numbers:
        return np.searchsorted(self.offsets, self.offsets[firsts] + _LEAST_SIZE)

    def _before(self, stops: Numbers) -> Numbers:
        return np.searchsorted(self.offsets, self.offsets[stops] - _LEAST_SIZE, "right") - 1

    def _sizes(self, ranges: Numbers) -> Numbers:
        return np.asarray(self.offsets[ranges[1]] - self.offsets[ranges[0]])

    def _are_prose(self, ranges: Numbers) -> Flags:
        return np.asarray(self._prose[ranges[1]] > self._prose[ranges[0]])


def _line_starts(ends_line: Flags) -> Numbers:
    """With the end at the end."""
    return np.concatenate([[0], np.flatnonzero(ends_line) + 1])


def _bytes_at(codes: NDArray[np.uint8], places: Numbers, step: int) -> tuple[NDArray[np.uint8], ...]:
    return codes.take(places, mode="wrap"), codes.take(places + step, mode="wrap")


def _extents(cuts: Flags, count: int) -> Numbers:
    """For each of `count` things, the range of its group. `cuts` says which neighbours are in two groups."""
    edges = np.concatenate([[0], np.flatnonzero(cuts) + 1, [count]])
    return np.repeat(np.stack([edges[:-1], edges[1:]]), np.diff(edges), axis=1)
