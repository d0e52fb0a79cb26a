"""Puts the glyphs of a line in the order of reading. A PDF has them in the order in which they are drawn."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache

_OPENING, _CLOSING = "([{«", ")]}»"
# These match a line's classes, one letter for each glyph. See `_class_of`.
_LEFT_TO_RIGHT_RUN = re.compile(r"L(?:[^RB]*(?:[LD]|B[^RB]*[LD]B))*|D+(?:SD+)*%?")
_RIGHT_TO_LEFT_RUN = re.compile(r"R(?:[^L]*R)?")
_ARABIC = re.compile("[\u0620-\u06ff]")


def direction_of(glyphs: Sequence[str]) -> bool | None:
    """Whether a line reads from right to left. None if its two ends disagree."""
    letters = [each for each in map(_class_of, glyphs) if each in "LR"]
    return letters[0] == "R" if letters and letters[0] == letters[-1] else None


def is_mostly_right_to_left(glyphs: Sequence[str]) -> bool:
    classes = list(map(_class_of, glyphs))
    return classes.count("R") > classes.count("L")


def reading_order(glyphs: Sequence[str], right_to_left: bool) -> str:
    """`glyphs` has the text of each glyph, from left to right. A ligature's letters stay in their order."""
    if right_to_left:
        return _from_the_right(glyphs)
    text = ""
    done = 0
    for run in _RIGHT_TO_LEFT_RUN.finditer("".join(map(_class_of, glyphs))):
        text += "".join(glyphs[done : run.start()]) + _from_the_right(glyphs[run.start() : run.end()])
        done = run.end()
    return text + "".join(glyphs[done:])


def _from_the_right(glyphs: Sequence[str]) -> str:
    classes = "".join(map(_class_of, glyphs))
    if "-" in glyphs and _ARABIC.search("".join(glyphs)):  # there a hyphen does not hold two numbers together
        classes = "".join("N" if text == "-" else each for text, each in zip(glyphs, classes, strict=True))
    units = list(glyphs)
    for run in reversed(list(_LEFT_TO_RIGHT_RUN.finditer(classes))):
        units[run.start() : run.end()] = ["".join(glyphs[run.start() : run.end()])]
    units = [" ", *reversed(units), " "]
    if "B" not in classes:
        return "".join(units[1:-1])
    return "".join(map(_facing_its_word, units, units[1:], units[2:]))


def _facing_its_word(before: str, glyph: str, after: str) -> str:
    """Some programs store the bracket that is meant and others its mirror image, so its place decides."""
    if len(glyph) != 1 or glyph not in _OPENING + _CLOSING:
        return glyph
    pair = (_OPENING + _CLOSING).index(glyph) % len(_OPENING)
    if before.isspace() != after.isspace():
        return _OPENING[pair] if before.isspace() else _CLOSING[pair]
    return _CLOSING[pair] if after in (".", ",", "،", ":", "؛", "؟", "?", "!") else glyph


@cache
def _class_of(glyph: str) -> str:
    """L or R for a letter, D for a digit, S for a separator of digits, B for a bracket, % or else N."""
    if glyph[0] in _OPENING + _CLOSING:
        return "B"
    classes = {"L": "L", "R": "R", "AL": "R", "EN": "D", "AN": "D", "CS": "S", "ES": "S", "ET": "%"}
    return classes.get(unicodedata.bidirectional(glyph[0]), "N")
