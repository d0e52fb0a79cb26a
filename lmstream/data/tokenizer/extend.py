"""Adds tokens to a BPE tokenizer by continuing its merges on new text. Every old id keeps its meaning."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from lmstream.base.errors import InputError
from lmstream.data.tokenizer.files import EXTENSION, LoadedTokenizer
from lmstream.data.tokenizer.patterns import SPACE_MARK
from lmstream.data.tokenizer.special import settings_of
from lmstream.data.tokenizer.token_bytes import BYTE_TOKEN

_FIRST_SYMBOL = 0x10000  # the trainer merges characters, so each old token is written as one, from here on
_LONGEST_TOKEN = 64  # old tokens
_SPARE_MERGES = 1.1  # some merges spell a token that exists, and are not used
_LEAST_USES = 2
_PASSAGES_AT_ONCE = 1000
# A model's arithmetic rests on how it spells numbers, and the rule for splitting words does not always keep
# that: transformers loads SmolLM2's without the step that parts digits.
_DIGIT = re.compile("[0-9]")

Merge = tuple[str, str]


def check_extendable(base: LoadedTokenizer) -> None:
    model = getattr(getattr(base.pretrained, "backend_tokenizer", None), "model", None)
    if not isinstance(model, models.BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        raise InputError(
            "--extend can only continue plain BPE merges, and this model's tokenizer is of another kind",
            "leave --extend out, to train a new tokenizer",
        )


def extend_bpe(base: LoadedTokenizer, passages: Sequence[str], size: int) -> LoadedTokenizer:
    """New merges rank below all old ones, so no text takes more tokens than it did."""
    definition = json.loads(base.pretrained.backend_tokenizer.to_str())
    definition |= {"truncation": None, "padding": None}
    model = definition["model"]
    # Added tokens outside the model's table would be renumbered to follow the new ones.
    vocabulary: dict[str, int] = model["vocab"]
    vocabulary |= {each["content"]: each["id"] for each in definition["added_tokens"]}
    next_id = max(vocabulary.values()) + 1
    for letter in _missing_letters(definition, passages)[: size - next_id]:
        vocabulary[letter], next_id = next_id, next_id + 1
    for left, right in _learn_merges(definition, passages, int(_SPARE_MERGES * (size - next_id)) + 1):
        # A merge that gave an old token would set off old merges, and could cut new tokens off.
        if next_id < size and left in vocabulary and right in vocabulary and left + right not in vocabulary:
            vocabulary[left + right], next_id = next_id, next_id + 1
            model["merges"].append([left, right])
    mark = {EXTENSION: hashlib.sha256(json.dumps(model["merges"]).encode()).hexdigest()[:16]}
    return LoadedTokenizer.from_definition(
        json.dumps(definition).encode(), settings_of(base.pretrained) | mark
    )


def _missing_letters(definition: Mapping[str, Any], passages: Sequence[str]) -> list[str]:
    """The letters that a SentencePiece vocabulary spells as bytes, which cannot be merged."""
    if not definition["model"].get("byte_fallback"):
        return []
    normalizer, uses = tokenizers.Tokenizer.from_str(json.dumps(definition)).normalizer, Counter[str]()
    for passage in passages:
        uses.update(normalizer.normalize_str(passage) if normalizer else passage)
    known = definition["model"]["vocab"]
    return [
        letter
        for letter, number in uses.most_common()
        if number >= _LEAST_USES and letter not in known and not (letter.isspace() or _DIGIT.match(letter))
    ]


def _learn_merges(definition: Mapping[str, Any], passages: Sequence[str], number: int) -> list[Merge]:
    old = tokenizers.Tokenizer.from_str(json.dumps(definition))
    names = {chr(_FIRST_SYMBOL + token): name for name, token in old.get_vocab().items()}
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.BpeTrainer(
        vocab_size=len(names) + number,
        min_frequency=_LEAST_USES,
        initial_alphabet=list(names),
        max_token_length=_LONGEST_TOKEN,
        show_progress=False,
    )
    learner.train_from_iterator(_as_symbols(old, passages), trainer)
    spelling = str.maketrans(names)
    return [
        (left.translate(spelling), right.translate(spelling))
        for left, right in json.loads(learner.to_str())["model"]["merges"]
    ]


def _as_symbols(old: tokenizers.Tokenizer, passages: Sequence[str]) -> Iterator[str]:
    """Writes each passage with a symbol for each old token, and a space wherever no merge may cross."""
    apart = {*old.get_added_tokens_decoder(), old.token_to_id(old.model.unk_token or "")}
    symbols = {
        token: " "
        if token in apart or BYTE_TOKEN.fullmatch(name) or _DIGIT.search(name)
        else " " * name.startswith(SPACE_MARK) + chr(_FIRST_SYMBOL + token)
        for name, token in old.get_vocab().items()
    }
    for first in range(0, len(passages), _PASSAGES_AT_ONCE):
        for each in old.encode_batch(passages[first : first + _PASSAGES_AT_ONCE], add_special_tokens=False):
            words = each.word_ids
            yield "".join(
                symbols[token] if word == before else f" {symbols[token]}"
                for token, word, before in zip(each.ids, words, [None, *words], strict=False)
            )
