"""Trains a new tokenizer, with the same special tokens as the model that it is for."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors, trainers

from lmstream.base import phrases
from lmstream.base.cgroups import usable_cores
from lmstream.base.errors import InputError
from lmstream.data.tokenizer.files import ROLES, LoadedTokenizer
from lmstream.data.tokenizer.patterns import SPACE_MARK
from lmstream.data.tokenizer.sentence_piece import SentencePiece
from lmstream.data.tokenizer.special import settings_of, with_special_tokens

_END = "<|endoftext|>"
_BYTES = 256
_LONGEST_TOKEN = 64  # bytes; a ruled line would otherwise take up a token for each of its lengths
_MIN_MARK_SHARE = 0.005  # combining marks above this share of all characters select the pattern below
_PASSAGES_COUNTED = 2000
# Qwen 3.5's pre-tokenizer pattern, which gigatoken also supports.
WORDS_WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class SpecialTokenLayout:
    """A tokenizer's special tokens, in the order of their ids, and how it uses them."""

    special: list[str] = field(default_factory=lambda: [_END])
    settings: dict[str, Any] = field(default_factory=lambda: {"bos_token": _END, "eos_token": _END})
    adds_bos: bool = False  # a text begins with the beginning token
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
        # Keep the old order, so that RoBERTa's special ids do not move: its positions count from the pad id.
        special = sorted(dict.fromkeys(names), key=lambda name: ids.get(name, len(ids)))
        return cls(special, settings, not framed and frame[:1] == [pretrained.bos_token_id], framed)

    def apply_to(self, backend: tokenizers.Tokenizer) -> LoadedTokenizer:
        """Adds these special tokens and their post-processing to a newly trained tokenizer."""
        mask = self.settings.get("mask_token")
        backend.add_special_tokens(
            [AddedToken(name, lstrip=name == mask, normalized=False, special=True) for name in self.special]
        )
        if self.adds_bos:
            begin = self.settings["bos_token"]
            backend.post_processor = processors.TemplateProcessing(
                single=[begin, "$A"],
                pair=[begin, "$A", begin, "$B"],
                special_tokens=[(begin, backend.token_to_id(begin))],
            )
        settings = self.settings | {"clean_up_tokenization_spaces": False}
        loaded = LoadedTokenizer.from_definition(backend.to_str().encode(), settings)
        return with_special_tokens(loaded, {}, self.framed)


def train_bpe(passages: Sequence[str], size: int, layout: SpecialTokenLayout) -> LoadedTokenizer:
    _check_size(size, _BYTES + len(layout.special))
    backend = tokenizers.Tokenizer(models.BPE())
    # GPT-2's pattern shares the most tokens with existing models, but cuts Hindi or Thai at every vowel.
    if _has_combining_marks(passages):
        split = pre_tokenizers.Split(Regex(WORDS_WITH_MARKS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=layout.special,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    backend.train_from_iterator(passages, trainer)
    return layout.apply_to(backend)


def train_sentencepiece(passages: Sequence[str], size: int, layout: SpecialTokenLayout) -> LoadedTokenizer:
    unknown = layout.settings.get("unk_token")
    # SentencePiece requires an unknown token with no other role, though with byte fallback it never emits it.
    if [layout.settings.get(role) for role in ROLES].count(unknown) != 1 or not unknown:
        unknown = "<unk>" if "<unk>" not in layout.special else "<|unknown|>"
        settings = layout.settings | {"unk_token": unknown}
        layout = replace(layout, special=[*layout.special, unknown], settings=settings)
    _check_size(size, _BYTES + len(layout.special) + 1)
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
            control_symbols=[name for name in layout.special if name != unknown],
            unk_id=layout.special.index(unknown),
            unk_piece=unknown,
            bos_id=-1,
            eos_id=-1,
            bos_piece=layout.settings.get("bos_token", "<s>"),
            eos_piece=layout.settings.get("eos_token", "</s>"),
            pad_piece=layout.settings.get("pad_token", "<pad>"),
            num_threads=usable_cores(),
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            _check_size(size, int(needed[1]))
        raise InputError(
            f"SentencePiece cannot learn from this sample: {phrases.first_line(error)}",
            "give it more text, or use --kind bpe",
        ) from None
    # Put real spaces in the tokens, so that a ▁ in a text is encoded as bytes and does not become a space.
    definition = SentencePiece(model.getvalue()).build(as_ru_transformers=False).to_str()
    return layout.apply_to(tokenizers.Tokenizer.from_str(_with_real_spaces(definition, layout.special)))


def _with_real_spaces(definition: str, special: Sequence[str]) -> str:
    names = [re.escape(name) for name in special if SPACE_MARK in name]  # DeepSeek's special tokens hold ▁
    pattern = "|".join([*names, SPACE_MARK])
    return re.sub(pattern, lambda match: " " if match[0] == SPACE_MARK else match[0], definition)


def _check_size(size: int, least: int) -> None:
    if size < least:
        raise InputError(
            f"--size is {size:,}, but the bytes, letters and special tokens alone take {least:,}",
            "raise it: 32000 is usual",
        )


def _has_combining_marks(passages: Sequence[str]) -> bool:
    letters = Counter("".join(passages[:: len(passages) // _PASSAGES_COUNTED + 1]))
    marks = sum(number for letter, number in letters.items() if unicodedata.category(letter)[0] == "M")
    return marks > _MIN_MARK_SHARE * letters.total()
