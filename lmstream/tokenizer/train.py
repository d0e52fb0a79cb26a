"""Learns a new tokenizer, whose special tokens follow those of the model that it is for."""

import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors, trainers

from lmstream import phrases
from lmstream.errors import InputError
from lmstream.tokenizer.files import ROLES, LoadedTokenizer
from lmstream.tokenizer.patterns import SPACE_MARK
from lmstream.tokenizer.sentence_piece import SentencePiece
from lmstream.tokenizer.special import settings_of, with_special_tokens

_END = "<|endoftext|>"
_BYTES = 256
_LONGEST_TOKEN = 64  # bytes; a ruled line would otherwise take up a token for each of its lengths
_MARKS_THAT_MATTER = 0.005  # of all characters
_PASSAGES_COUNTED = 2000
# Qwen 3.5's rule, which the fast encoder knows too.
_WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class SpecialTokenLayout:
    """All of a tokenizer but its words: the special tokens, in the order of their ids, and their uses."""

    special: list[str] = field(default_factory=lambda: [_END])
    settings: dict[str, Any] = field(default_factory=lambda: {"bos_token": _END, "eos_token": _END})
    opens: bool = False  # a text begins with the beginning token
    framed: bool = False  # a text lies between cls and sep

    @classmethod
    def of(cls, pretrained: Any) -> Self:
        settings = settings_of(pretrained)
        if not settings.keys() & {"eos_token", "sep_token"}:
            settings["eos_token"] = _END
        template, ids = str(settings.get("chat_template", "")), pretrained.get_vocab()
        names = [
            *(settings[role] for role in ROLES if role in settings),
            *settings.get("extra_special_tokens", []),
            *(name for name in pretrained.get_added_vocab() if name.strip() and name in template),
        ]
        frame = pretrained("")["input_ids"]
        framed = frame == [pretrained.cls_token_id, pretrained.sep_token_id]
        # In their old order RoBERTa's keep their ids, and its positions count from the pad id.
        special = sorted(dict.fromkeys(names), key=lambda name: ids.get(name, len(ids)))
        return cls(special, settings, not framed and frame[:1] == [pretrained.bos_token_id], framed)

    def given_to(self, backend: tokenizers.Tokenizer) -> LoadedTokenizer:
        mask = self.settings.get("mask_token")
        backend.add_special_tokens(
            [AddedToken(name, lstrip=name == mask, normalized=False, special=True) for name in self.special]
        )
        if self.opens:
            begin = self.settings["bos_token"]
            backend.post_processor = processors.TemplateProcessing(
                single=[begin, "$A"],
                pair=[begin, "$A", begin, "$B"],
                special_tokens=[(begin, backend.token_to_id(begin))],
            )
        settings = self.settings | {"clean_up_tokenization_spaces": False}
        loaded = LoadedTokenizer.from_definition(backend.to_str().encode(), settings)
        return with_special_tokens(loaded, {}, self.framed)


def train_bpe(passages: Sequence[str], size: int, manners: SpecialTokenLayout) -> LoadedTokenizer:
    _check_size(size, _BYTES + len(manners.special))
    backend = tokenizers.Tokenizer(models.BPE())
    # GPT-2's rule shares the most tokens with existing models, but cuts Hindi or Thai at every vowel.
    backend.pre_tokenizer = (
        pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_WORDS_WITH_MARKS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        if _is_written_with_marks(passages)
        else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=manners.special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    backend.train_from_iterator(passages, trainer)
    return manners.given_to(backend)


def train_sentencepiece(passages: Sequence[str], size: int, manners: SpecialTokenLayout) -> LoadedTokenizer:
    unknown = manners.settings.get("unk_token")
    # SentencePiece must have one, with no other role. Falling back on bytes, it never gives it.
    if [manners.settings.get(role) for role in ROLES].count(unknown) != 1 or not unknown:
        unknown = "<unk>" if "<unk>" not in manners.special else "<|unknown|>"
        manners = replace(
            manners, special=[*manners.special, unknown], settings=manners.settings | {"unk_token": unknown}
        )
    _check_size(size, _BYTES + len(manners.special) + 1)
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=iter(passages),
            model_writer=model,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            user_defined_symbols=["\n"],
            control_symbols=[name for name in manners.special if name != unknown],
            unk_id=manners.special.index(unknown),
            unk_piece=unknown,
            bos_id=-1,
            eos_id=-1,
            bos_piece=manners.settings.get("bos_token", "<s>"),
            eos_piece=manners.settings.get("eos_token", "</s>"),
            pad_piece=manners.settings.get("pad_token", "<pad>"),
            num_threads=os.cpu_count() or 1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            _check_size(size, int(needed[1]))
        raise InputError(
            f"SentencePiece cannot learn from this sample: {phrases.first_line(error)}",
            "give it more text, or use --kind bpe",
        ) from None
    # With real spaces in its pieces, a text's own ▁ falls back on bytes instead of turning into a space.
    definition = SentencePiece(model.getvalue()).build(as_ru_transformers=False).to_str()
    return manners.given_to(tokenizers.Tokenizer.from_str(_with_real_spaces(definition, manners.special)))


def _with_real_spaces(definition: str, special: Sequence[str]) -> str:
    names = [re.escape(name) for name in special if SPACE_MARK in name]  # as DeepSeek's have
    pattern = "|".join([*names, SPACE_MARK])
    return re.sub(pattern, lambda match: " " if match[0] == SPACE_MARK else match[0], definition)


def _check_size(size: int, least: int) -> None:
    if size < least:
        raise InputError(
            f"--size is {size:,}, but the bytes, letters and special tokens alone take {least:,}",
            "raise it: 32000 is usual",
        )


def _is_written_with_marks(passages: Sequence[str]) -> bool:
    letters = Counter("".join(passages[:: len(passages) // _PASSAGES_COUNTED + 1]))
    marks = sum(number for letter, number in letters.items() if unicodedata.category(letter)[0] == "M")
    return marks > _MARKS_THAT_MATTER * letters.total()
