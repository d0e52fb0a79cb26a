"""The scripts that put no spaces between words, as ranges of code points."""

import re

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
_UNSPACED_PAIR = re.compile(f"[{_RANGES}][{_RANGES}“”‘’…—]|[“”‘’…—][{_RANGES}]")


def space_between(line: str, following: str) -> str:
    """What joins two lines of one paragraph."""
    return "" if _UNSPACED_PAIR.match(line[-1:] + following[:1]) else " "
