"""Decides whether a reply holds a reference answer."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from lmstream.data.documents.scripts import find_words

_OPENING_WORDS = 12  # a reply that does not end must reach its answer within these, and its question's length
_ECHO_WORDS = 3  # with so many of the question's words around it, an answer is only the question repeated
_ARTICLES = ("a", "an", "the")
_SMALL = (
    "zero one two three four five six seven eight nine ten"
    " eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: number for number, word in enumerate(_SMALL.split())}
_NUMBER_WORDS |= {word: 10 * number for number, word in enumerate(_TENS.split(), 2)}
_SCALES = {"hundred": 100, "thousand": 1000, "million": 10**6, "billion": 10**9}
_COUNT = re.compile(r"-?\d{1,12}(\.\d{1,9})?")
_NUMBER = re.compile(
    r"((?<![\w)])-)?"
    r"(?:([1-9]\d{0,2}([,.' ])\d{3}(?:\3\d{3})*(?!\d))|(\d+))"  # with its thousands in groups, or without
    r"((?:[.,]\d+)*)(?:(?:st|nd|rd|th)\b)?"
)
_HANGUL = re.compile("[가-힣]")  # Korean joins particles to a word, so each syllable counts as one
_SENTENCE = re.compile(r"(?<=[.!?])\s+|(?<=[。！？\n])")
_SIGNS = re.compile(r"(?<=[^\W\d])[+#]+(?!\w)")  # C, C++ and C# are three answers


class Verdict(NamedTuple):
    """How a reply compares with the references."""

    correct: bool
    mentioned: bool  # it holds one anywhere, if only in rambling on or in repeating the question


def judge(question: str, reply: str, ended: bool, references: Sequence[str]) -> Verdict:
    """A model that recites all that it knows would pass any quiz, so a reply that goes on must begin well."""
    said, asked = words_of(reply), words_of(_asking_part(question))
    last_start = len(said) if ended else len(asked) + _OPENING_WORDS
    found = [(start, len(words)) for words in map(key_words, references) for start in _starts(words, said)]
    correct = any(start < last_start and not _is_echo(said, start, size, asked) for start, size in found)
    return Verdict(correct, bool(found))


def gives_away(question: str, references: Sequence[str]) -> bool:
    asked = words_of(_asking_part(question))
    return any(_starts(key_words(each), asked) for each in references)


def key_words(reference: str) -> list[str]:
    """The words that a correct reply must hold, in a row."""
    words = words_of(reference)
    return words[1:] if len(words) > 1 and words[0] in _ARTICLES else words


def words_of(text: str) -> list[str]:
    """Splits a text into words without case or punctuation. Each number is one word, in one spelling."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").replace("’", "'")
    text = "".join(str(unicodedata.decimal(each, each)) for each in text)
    words, done = list[str](), 0
    for number in _NUMBER.finditer(text):
        words += [*_plain_words(text[done : number.start()]), *_spelled(number)]
        done = number.end()
    return _with_scales(words + _plain_words(text[done:]))


def _with_scales(words: list[str]) -> list[str]:
    """Makes one number of "2.5 million", and of "two hundred", which is not 2."""
    joined: list[str] = []
    for word in words:
        if word in _SCALES:
            count = Decimal(joined.pop() if joined and _COUNT.fullmatch(joined[-1]) else 1)
            word = f"{(count * _SCALES[word]).normalize():f}"
        joined.append(word)
    return joined


def _plain_words(text: str) -> list[str]:
    text = _SIGNS.sub(lambda signs: signs[0].replace("+", "plus").replace("#", "sharp"), text)
    letters = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in text)
    words, tens = list[str](), 0
    for word in find_words(_HANGUL.sub(r" \g<0> ", letters)):
        number = _NUMBER_WORDS.get(word[0])
        if tens and number and number < 10:
            words[-1] = str(tens + number)
        else:
            words.append(word[0] if number is None else str(number))
        tens = number if number and number >= 20 else 0
    return words


def _spelled(number: re.Match[str]) -> list[str]:
    sign, grouped, separator, plain, rest = number.groups("")
    if separator == "." and grouped.count(".") == 1 and not rest:  # 3.141 is no thousand
        whole, _, decimals = grouped.partition(".")
    else:
        whole, decimals = plain or grouped.replace(separator, ""), rest[1:]
    if "," in decimals:  # a list
        return re.split(",", f"{sign}{whole}{rest}")
    if not decimals.isdecimal() and decimals:  # a version or a date
        return [f"{whole}{rest}"]
    fraction = decimals.rstrip("0")
    return [f"{sign}{whole.lstrip('0') or 0}{'.' * bool(fraction)}{fraction}"]


def _asking_part(question: str) -> str:
    """The sentence that asks. A reply may well copy its answer from a passage that comes with it."""
    sentences = [each for each in _SENTENCE.split(question) if each.strip()] or [""]
    return next((each for each in reversed(sentences) if "?" in each or "？" in each), sentences[-1])


def _starts(words: list[str], within: list[str]) -> list[int]:
    return [start for start in range(len(within)) if words and within[start : start + len(words)] == words]


def _is_echo(said: list[str], start: int, size: int, asked: list[str]) -> bool:
    """Whether these words of the reply lie in a longer run that is copied from the question."""
    length = min(size + _ECHO_WORDS, len(asked))
    runs = (said[first : first + length] for first in range(max(0, start + size - length), start + 1))
    return length > size and any(len(run) == length and _starts(run, asked) for run in runs)
