"""A SentencePiece model's table of character replacements, as normalizers of `tokenizers`."""

import unicodedata
from collections.abc import Sequence
from functools import cache

from tokenizers import normalizers

from lmstream.vocab.patterns import literal, replacing

# A noncharacter, and the last private-use plane: no table replaces them.
_DIVIDER = "\ufdd0"
_LAST_STAND_IN = 0x10FFFD
_JOINING = r"[\p{M}\x{200c}\x{200d}\x{ff9e}\x{ff9f}]"
_HANGUL_ENDINGS = r"\x{1161}-\x{11c2}"


def charsmap_steps(table: bytes, protected: Sequence[str], composes: bool) -> list[normalizers.Normalizer]:
    """`protected` are the user's symbols, which SentencePiece leaves as they are."""
    if not table:
        return []
    lookup = normalizers.Precompiled(table)
    altered = sorted(
        (each for each in protected if lookup.normalize_str(each) != each), key=len, reverse=True
    )
    stand_ins = {symbol: chr(_LAST_STAND_IN - index) for index, symbol in enumerate(altered)}
    # Composed only where it can be, since NFC would also reorder the vowel signs of Arabic or Hebrew.
    composition = [replacing(f"{_DIVIDER}(?=[{_composing_marks()}])", ""), normalizers.NFC()]
    return [
        *(normalizers.Replace(symbol, stand_in) for symbol, stand_in in stand_ins.items()),
        # Precompiled replaces a letter and its marks by what the letter alone becomes, losing the marks.
        replacing(rf"(?<=[\s\S])(?={_JOINING})|(?<=\r)(?=\n)", _DIVIDER),
        lookup,
        *(composition if composes else []),
        normalizers.Replace(_DIVIDER, ""),
        *(normalizers.Replace(stand_in, symbol) for symbol, stand_in in stand_ins.items()),
    ]


@cache
def _composing_marks() -> str:
    # Unicode 3.2 is frozen, so the tokenizer's definition does not change with the version of Python.
    unicode = unicodedata.ucd_3_2_0
    letters = (each for each in map(chr, range(0x3100)) if unicode.normalize("NFC", each) == each)
    marks = {mark for letter in letters for mark in unicode.normalize("NFD", letter)[1:]}
    return literal("".join(sorted(marks))) + _HANGUL_ENDINGS
