"""Converts a YouTokenToMe .model file to a `tokenizers` tokenizer."""

import re
import sys
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from lmstream.data.tokenizer import ru_transformers
from lmstream.data.tokenizer.patterns import SPACE_MARK, replacing

_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*\d+[ \t]+\d+[ \t]*[\r\n]")
_SPECIAL = {"unk_token": "<UNK>", "pad_token": "<PAD>", "bos_token": "<BOS>", "eos_token": "<EOS>"}
_ABSENT = -1


def is_youtokentome(content: bytes) -> bool:
    return bool(_HEADER.match(content))


@dataclass(frozen=True)
class YouTokenToMe:
    """A parsed YouTokenToMe model. `build` makes a tokenizer that encodes as that library does."""

    vocabulary: dict[str, int]
    merges: list[tuple[str, str]]
    roles: dict[str, str]

    @classmethod
    def parse(cls, content: bytes) -> "YouTokenToMe":
        """Parses a .model file. Raises ValueError with the cause if it cannot."""
        characters, merges, special = _sections(content)
        tokens: dict[int, str] = {}

        def define(token: int, spelling: str) -> None:
            if token in tokens:
                raise ValueError(f"id {token} is given twice")
            tokens[token] = spelling

        for codepoint, token in characters:
            if not 0 <= codepoint <= sys.maxunicode or 0xD800 <= codepoint <= 0xDFFF:
                raise ValueError(f"{codepoint} is not a character")
            define(token, chr(codepoint))
        budget = 1000 * len(content)  # a cap on all tokens' letters, as each merge may double a length
        for left, right, token in merges:
            if left not in tokens or right not in tokens:
                raise ValueError(f"id {token} is merged from an id that is not defined before it")
            if (budget := budget - len(tokens[left]) - len(tokens[right])) < 0:
                raise ValueError("its tokens are longer than any text would give")
            define(token, tokens[left] + tokens[right])
        roles, spelt = {}, set(tokens.values())
        for (role, name), token in zip(_SPECIAL.items(), special, strict=True):
            while name in spelt:  # the model learned this name as ordinary text
                name = f"<{name}>"
            if token != _ABSENT:
                define(token, name)
                roles[role] = name
        vocabulary = {spelling: token for token, spelling in tokens.items()}
        if sorted(vocabulary.values()) != list(range(len(tokens))):
            raise ValueError("its ids have gaps, or two of them spell the same text")
        if "unk_token" not in roles or SPACE_MARK not in vocabulary:
            raise ValueError(f"it has no id for unknown characters, or none for {SPACE_MARK}")
        return cls(vocabulary, [(tokens[left], tokens[right]) for left, right, _ in merges], roles)

    @property
    def has_line_break_token(self) -> bool:
        return SPACE_MARK + ru_transformers.LINE_BREAK in self.vocabulary

    def build(self, as_ru_transformers: bool) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(
            models.BPE(self.vocabulary, self.merges, unk_token=self.roles["unk_token"], fuse_unk=True)
        )
        steps = ru_transformers.normalizer_steps() if as_ru_transformers else []
        backend.normalizer = normalizers.Sequence([*steps, replacing(rf"[\t-\r{SPACE_MARK}]", " ")])
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(" +"), "removed"), pre_tokenizers.Metaspace(split=False)]
        )
        backend.decoder = ru_transformers.decoder() if as_ru_transformers else decoders.Metaspace()
        backend.add_special_tokens(list(self.roles.values()))
        return backend


def _sections(content: bytes) -> tuple[list[list[int]], list[list[int]], list[int]]:
    """Splits the file's numbers into characters, merges and special token ids."""
    try:
        characters, merges, *numbers = map(int, content.decode("utf-8-sig").split())
    except ValueError:
        raise ValueError("it holds something other than whole numbers") from None
    first_merge, first_special = 2 * characters, 2 * characters + 3 * merges
    if len(numbers) != first_special + len(_SPECIAL):
        raise ValueError(
            f"its first line promises {first_special + len(_SPECIAL):,} numbers, and {len(numbers):,} follow"
        )
    return (
        [numbers[at : at + 2] for at in range(0, first_merge, 2)],
        [numbers[at : at + 3] for at in range(first_merge, first_special, 3)],
        numbers[first_special:],
    )
