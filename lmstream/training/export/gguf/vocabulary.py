"""Describes a tokenizer in the terms of GGUF.

llama.cpp has its pre-tokenizers built in, by name. Its converter knows a tokenizer by a hash of its output,
and so refuses a new vocabulary. This goes by the pre-tokenizer's definition, which a new vocabulary shares.
"""

import json
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType

from lmstream.data.tokenizer.patterns import SPACE_MARK
from lmstream.data.tokenizer.token_bytes import BYTE_TOKEN
from lmstream.data.tokenizer.tokenizer import Tokenizer
from lmstream.data.tokenizer.train import WORDS_WITH_MARKS

_QWEN2 = WORDS_WITH_MARKS.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
# llama.cpp's name for each way of splitting text before byte-level BPE.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_QWEN2,): "qwen2",
    (WORDS_WITH_MARKS,): "qwen35",
    (_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
}
_UNLIKELY = -1e9  # the score of a token that no merge makes


class GgufVocabulary:
    """A byte-level BPE, a SentencePiece BPE or a unigram tokenizer. For any other, `kind` is None."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        definition = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
        self._model = definition["model"]
        self._added = {each["id"]: each for each in definition.get("added_tokens", ())}
        steps = _steps(definition.get("pre_tokenizer"), "pretokenizers")
        changes = {each["type"] for each in _steps(definition.get("normalizer"), "normalizers")}
        self._pre = _PRE_TOKENIZERS.get(tuple(filter(None, map(_signature, steps))))
        self.kind: str | None = None
        self.warning: str | None = None
        if self._model.get("type") == "BPE" and self._pre and changes <= {"NFC"}:
            self.kind = "gpt2"
        elif (
            self._model.get("byte_fallback")
            and changes <= {"Prepend", "Replace"}
            and tokenizer.round_trip_loss() is None
        ):
            self.kind = "llama" if self._model["type"] == "BPE" else "t5"
        if self.kind == "t5":
            self.warning = (
                "llama.cpp reads a letter that a unigram vocabulary lacks as unknown, where transformers"
                " spells it in bytes; a tokenizer of --kind bpe has no such gap"
            )

    def add_to(self, writer: gguf.GGUFWriter, rows: int) -> None:
        """`rows` is the size of the embedding table, which may have spare rows."""
        assert self.kind
        pretrained, names = self._tokenizer.pretrained, {}
        for name, token in pretrained.get_vocab().items():
            # lmstream's own unigram tokenizers hold real spaces.
            names[token] = (
                name if self.kind == "gpt2" or token in self._added else name.replace(" ", SPACE_MARK)
            )
        writer.add_tokenizer_model(self.kind)
        writer.add_tokenizer_pre(self._pre or "default")
        writer.add_token_list([names.get(token, f"[PAD{token}]") for token in range(rows)])
        writer.add_token_types([self._type_of(token, names.get(token)) for token in range(rows)])
        if self.kind == "gpt2":
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:
            scores = self._scores()
            writer.add_token_scores([scores.get(token, _UNLIKELY) for token in range(rows)])
            writer.add_remove_extra_whitespaces(False)
        for add, token in [
            (writer.add_unk_token_id, pretrained.unk_token_id),
            (writer.add_pad_token_id, pretrained.pad_token_id),
        ]:
            if token is not None:
                add(token)

    def restore_added_tokens(self, names: list[str], types: list[int]) -> None:
        """Mends the lists of llama.cpp's converter, which misses tokens that only tokenizer.json adds."""
        for token, added in self._added.items():
            is_missed = token < len(names) and types[token] in (TokenType.NORMAL, TokenType.UNUSED)
            if is_missed and added["content"].strip(SPACE_MARK):
                names[token] = added["content"]
                types[token] = self._type_of(token, added["content"])

    def pre_tokenizer(self, converted: str) -> str:
        """The converter names the split that a vocabulary was published with. The run's may differ."""
        return self._pre if self._pre and converted in _PRE_TOKENIZERS.values() else converted

    def _type_of(self, token: int, name: str | None) -> TokenType:
        if name is None:
            return TokenType.UNUSED
        if self.kind != "gpt2" and token == self._tokenizer.pretrained.unk_token_id:
            return TokenType.UNKNOWN
        if token in self._tokenizer.marker_ids:  # or `/infill` would take their names in a file for markers
            return TokenType.CONTROL
        if token in self._added:
            is_control = self._added[token]["special"] or token in self._stop_ids
            return TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        return TokenType.BYTE if self.kind != "gpt2" and BYTE_TOKEN.fullmatch(name) else TokenType.NORMAL

    def _scores(self) -> dict[int, float]:
        """A unigram model has scores. For BPE, llama.cpp first merges the pair with the highest score."""
        if self.kind == "t5":
            return {token: score for token, (_, score) in enumerate(self._model["vocab"])}
        ranked = reversed(list(enumerate(self._model["merges"])))
        return {self._model["vocab"]["".join(pair)]: -float(rank) for rank, pair in ranked}


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if not part:
        return []
    return (
        [step for each in part[key] for step in _steps(each, key)] if part["type"] == "Sequence" else [part]
    )


def _signature(step: dict[str, Any]) -> str | None:
    """What a pre-tokenizer's step splits by, or None if it does not split."""
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "ByteLevel" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    return str(step.get("pattern", {}).get("Regex", step))
