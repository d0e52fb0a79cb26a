"""Reads a GGUF file's tokenizer back, and applies it by llama.cpp's rules where llama.cpp is absent."""

import math
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import Regex, models, pre_tokenizers

from lmstream.data.tokenizer.patterns import SPACE_MARK

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[LETTER]+|NUMBER"
    r"| ?[^\sLETTER\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# A file only names its way of splitting words. These are the patterns that llama.cpp has for the names.
_SPLITS = {
    "gpt-2": [_GPT2_WORDS],
    "smollm": [r"\p{N}", _GPT2_WORDS],
    "qwen2": [_WORDS.replace("LETTER", r"\p{L}").replace("NUMBER", r"\p{N}")],
    "qwen35": [_WORDS.replace("LETTER", r"\p{L}\p{M}").replace("NUMBER", r"\p{N}")],
    "llama-bpe": [_WORDS.replace("LETTER", r"\p{L}").replace("NUMBER", r"\p{N}{1,3}")],
}


class StoredTokenizer:
    """The tokenizer in a GGUF file. `original` splits the words, if the file's way has an unknown name."""

    def __init__(self, path: Path, original: tokenizers.Tokenizer) -> None:
        fields = gguf.GGUFReader(path).fields
        self._values = {
            name.removeprefix("tokenizer.").removeprefix("ggml."): field.contents()
            for name, field in fields.items()
            if name.startswith("tokenizer.")
        }
        self._original = original
        self._kind: str = self._values["model"]
        self.tokens: list[str] = self._values["tokens"]
        self._ids = {name: token for token, name in enumerate(self.tokens)}
        self.template: str | None = self._values.get("chat_template")
        self.adds_bos: bool = self._values.get("add_bos_token", self._kind == "llama")

    @property
    def can_tokenize(self) -> bool:
        return self._kind in ("llama", "t5") or "merges" in self._values

    @property
    def borrows_splitting(self) -> bool:
        return "merges" in self._values and self._values.get("pre") not in _SPLITS

    @cached_property
    def unspelled_ids(self) -> set[int]:
        """llama.cpp's unigram model gives the unknown token where others give bytes. These are both kinds."""
        typed = enumerate(self._values["token_type"] if self._kind == "t5" else ())
        return {token for token, kind in typed if kind in (TokenType.BYTE, TokenType.UNKNOWN)}

    def id_of(self, role: str) -> int | None:
        return self._values.get(f"{role}_token_id")

    def tokenize(self, text: str, parse_special: bool) -> list[int]:
        """Returns the ids of a prompt, with the beginning token if the file asks for one."""
        kinds = (TokenType.USER_DEFINED, *(_CONTROL if parse_special else ()))
        typed = zip(self.tokens, self._values["token_type"], strict=True)
        names = sorted(
            (name for name, kind in typed if kind in kinds and name in text), key=len, reverse=True
        )
        parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
        ids = [self._values["bos_token_id"]] if self.adds_bos else []
        for number, part in enumerate(parts):
            if number % 2:
                ids.append(self._ids[part])
            elif part:
                ids += self._encode(part)
        return ids

    @cached_property
    def _encode(self) -> Callable[[str], list[int]]:
        """Encodes a stretch of text between special tokens."""
        if self._kind == "llama":
            return lambda text: self._merge_by_score(self._with_space_marks(text))
        if self._kind == "t5":
            scored = list(zip(self.tokens, self._values["scores"], strict=True))
            unigram = models.Unigram(scored, self.id_of("unknown"), False)
            return lambda text: [each.id for each in unigram.tokenize(self._with_space_marks(text))]
        backend = self._bpe()
        return lambda text: list(backend.encode(text).ids)

    def _with_space_marks(self, text: str) -> str:
        prefix = " " if self._values.get("add_space_prefix", self._kind == "llama") else ""
        return (prefix + text).replace(" ", SPACE_MARK)

    def _merge_by_score(self, text: str) -> list[int]:
        """SentencePiece's BPE: joins the neighbours that make the best token, until none make a token."""
        pieces = list(text)

        def score(left: int) -> float:
            token = self._ids.get(pieces[left] + pieces[left + 1])
            return -math.inf if token is None else float(self._values["scores"][token])

        scores = [score(left) for left in range(len(pieces) - 1)]
        while (best := max(scores, default=-math.inf)) > -math.inf:
            place = scores.index(best)
            pieces[place] += pieces.pop(place + 1)
            del scores[place]
            for left in range(max(0, place - 1), min(place + 1, len(scores))):
                scores[left] = score(left)
        spelled = (
            [each] if each in self._ids else [f"<0x{b:02X}>" for b in each.encode()] for each in pieces
        )
        return [self._ids.get(name, -1) for names in spelled for name in names]

    def _bpe(self) -> tokenizers.Tokenizer:
        pairs = (tuple(each.split(" ")) for each in self._values["merges"])
        merges: list[Any] = [pair for pair in pairs if {*pair, "".join(pair)} <= self._ids.keys()]
        if self.borrows_splitting:
            whole_words = getattr(self._original.model, "ignore_merges", False)
            model = models.BPE(self._ids, merges, byte_fallback=True, ignore_merges=whole_words)
            backend = tokenizers.Tokenizer(model)
            backend.normalizer = self._original.normalizer
            backend.pre_tokenizer = self._original.pre_tokenizer
            return backend
        name = self._values["pre"]
        backend = tokenizers.Tokenizer(models.BPE(self._ids, merges, ignore_merges=name == "llama-bpe"))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return backend
