"""The scripts that put no spaces between words, and how text in any script is split and joined."""

import re
import unicodedata
from collections.abc import Iterator

# Several letters make a word: Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
UNSPACED_ALPHABETS = (
    (0x0E00, 0x109F),
    (0x1780, 0x17FF),
    (0x1950, 0x1AAF),
    (0x1B00, 0x1B7F),
    (0xA980, 0xA9FF),
    (0xAA60, 0xAADF),
)
# A character is a syllable or a word: Chinese, Japanese and Yi, with their punctuation and their wide forms.
UNSPACED_SYLLABLES = ((0x3000, 0xA4CF), (0xF900, 0xFAFF), (0xFF00, 0xFF9F), (0x20000, 0x3FFFF))

_RANGES = "".join(f"{chr(first)}-{chr(last)}" for first, last in UNSPACED_ALPHABETS + UNSPACED_SYLLABLES)
_UNSPACED = re.compile(f"[{_RANGES}]")
_MARKS = "".join(
    chr(code)
    for first, last in (*UNSPACED_ALPHABETS, (0x3099, 0x309A))
    for code in range(first, last + 1)
    if unicodedata.category(chr(code))[0] == "M"
)
_WORD = re.compile(rf"[^\s\u200b{_RANGES}][^\s{_RANGES}]*|(?!\s)[{_RANGES}][{_MARKS}]*")
_UNSPACED_PAIR = re.compile(f"[{_RANGES}][{_RANGES}“”‘’…—]|[“”‘’…—][{_RANGES}]")


def find_words(text: str) -> Iterator[re.Match[str]]:
    """Words lie between spaces. In a script without them, each character counts as one, with its marks."""
    return _WORD.finditer(text)


def is_unspaced(text: str) -> bool:
    """Whether the text is in a script without spaces. An English sentence may quote a name in one."""
    words = [bool(_UNSPACED.match(word[0])) for word in find_words(text)]
    return 3 * sum(words) > 2 * len(words)


def space_between(line: str, following: str) -> str:
    """What joins two lines of one paragraph."""
    return "" if _UNSPACED_PAIR.match(line[-1:] + following[:1]) else " "
