"""Describes a tokenizer in the terms of GGUF.

llama.cpp has its pre-tokenizers built in, by name. Its converter knows a tokenizer by a hash of its output,
and so refuses a new vocabulary. This goes by the pre-tokenizer's definition, which a new vocabulary shares.
"""

import json
from collections.abc import Sequence
from typing import Any

import gguf
from gguf import TokenType

from lmstream.errors import InputError
from lmstream.tokenizer.patterns import SPACE_MARK
from lmstream.tokenizer.token_bytes import BYTE_TOKEN
from lmstream.tokenizer.tokenizer import Tokenizer
from lmstream.tokenizer.train import WORDS_WITH_MARKS

OTHER_WAY = "export with --format hf, and try llama.cpp's convert_hf_to_gguf.py on that folder"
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
    """A byte-level BPE, a SentencePiece BPE or a unigram tokenizer. Any other raises InputError."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, list(dict.fromkeys([*stop_ids, tokenizer.end_id]))
        backend = getattr(tokenizer.pretrained, "backend_tokenizer", None)
        definition = json.loads(backend.to_str()) if backend else {"model": {}}
        self._model = definition["model"]
        self._added = {each["id"]: each for each in definition.get("added_tokens", ())}
        steps = _steps(definition.get("pre_tokenizer"), "pretokenizers")
        changes = {each["type"] for each in _steps(definition.get("normalizer"), "normalizers")}
        self._pre = _PRE_TOKENIZERS.get(tuple(filter(None, map(_signature, steps))))
        self.warning: str | None = None
        if self._model.get("type") == "BPE" and self._pre and changes <= {"NFC"}:
            self._kind = "gpt2"
        elif (
            self._model.get("byte_fallback")
            and changes <= {"Prepend", "Replace"}
            and tokenizer.round_trip_loss() is None
        ):
            self._kind = "llama" if self._model["type"] == "BPE" else "t5"
        else:
            raise InputError("lmstream cannot describe this model's tokenizer to llama.cpp", OTHER_WAY)
        if self._kind == "t5":
            self.warning = (
                "llama.cpp reads a letter that a unigram vocabulary lacks as unknown, where transformers"
                " spells it in bytes; a tokenizer of --kind bpe has no such gap"
            )

    def add_to(self, writer: gguf.GGUFWriter, rows: int) -> None:
        """`rows` is the size of the embedding table, which may have spare rows."""
        pretrained, names = self._tokenizer.pretrained, {}
        for name, token in pretrained.get_vocab().items():
            # lmstream's own unigram tokenizers hold real spaces.
            names[token] = (
                name if self._kind == "gpt2" or token in self._added else name.replace(" ", SPACE_MARK)
            )
        writer.add_tokenizer_model(self._kind)
        writer.add_tokenizer_pre(self._pre or "default")
        writer.add_token_list([names.get(token, f"[PAD{token}]") for token in range(rows)])
        writer.add_token_types([self._type_of(token, names.get(token)) for token in range(rows)])
        if self._kind == "gpt2":
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        else:
            scores = self._scores()
            writer.add_token_scores([scores.get(token, _UNLIKELY) for token in range(rows)])
            writer.add_add_space_prefix(pretrained.tokenize("a")[0].startswith((SPACE_MARK, " ")))
            writer.add_remove_extra_whitespaces(False)
        for add, token in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id),
            self._stop_ids,
            strict=False,
        ):
            add(token)
        writer.add_bos_token_id(
            self._tokenizer.end_id if pretrained.bos_token_id is None else pretrained.bos_token_id
        )
        for add, token in [
            (writer.add_unk_token_id, pretrained.unk_token_id),
            (writer.add_pad_token_id, pretrained.pad_token_id),
        ]:
            if token is not None:
                add(token)
        writer.add_add_bos_token(bool(self._tokenizer.opening))
        writer.add_add_eos_token(False)
        if pretrained.chat_template:
            writer.add_chat_template(pretrained.get_chat_template())

    def _type_of(self, token: int, name: str | None) -> TokenType:
        if name is None:
            return TokenType.UNUSED
        if self._kind != "gpt2" and token == self._tokenizer.pretrained.unk_token_id:
            return TokenType.UNKNOWN
        if token in self._added:
            is_control = self._added[token]["special"] or token in self._stop_ids
            return TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        return TokenType.BYTE if self._kind != "gpt2" and BYTE_TOKEN.fullmatch(name) else TokenType.NORMAL

    def _scores(self) -> dict[int, float]:
        """A unigram model has scores. For BPE, llama.cpp first merges the pair with the highest score."""
        if self._kind == "t5":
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
