"""Converts a SentencePiece .model file, with its normalization table, to a `tokenizers` tokenizer."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from lmstream.data.tokenizer import ru_transformers
from lmstream.data.tokenizer.patterns import SPACE_MARK, any_of, literal, replacing
from lmstream.data.tokenizer.unigram_prefix import words_after_a_bare_mark

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_UNIGRAM, _BPE, _WORD, _CHARACTER = range(1, 5)
_NO_LETTER = "\ufdd1"
_PROBES = ("It is one  of the things, isn't it? ", " Привет,\tмир!\n你好 🙂 café")
# A noncharacter and the last private-use code point. No normalization table replaces these.
_DIVIDER = "\ufdd0"
_LAST_PLACEHOLDER = 0x10FFFD
_JOINING = r"[\p{M}\x{200c}\x{200d}\x{ff9e}\x{ff9f}]"
_HANGUL_ENDINGS = r"\x{1161}-\x{11c2}"


class SentencePiece:
    """A parsed SentencePiece model. `build` makes a tokenizer that encodes as that library does."""

    def __init__(self, content: bytes) -> None:
        """Parses a .model file. Raises ValueError with the cause if it cannot."""
        self._proto: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            self._proto.ParseFromString(content)
            self._library = sentencepiece.SentencePieceProcessor()
            self._library.LoadFromSerializedProto(content)
        except Exception:
            raise ValueError("it is damaged, or is not a tokenizer") from None
        if not self._proto.HasField("normalizer_spec"):  # it comes last in the file
            raise ValueError("it is cut short")
        self._kind = self._proto.trainer_spec.model_type
        self._spec = self._proto.normalizer_spec
        self._mark_ends_words = self._proto.trainer_spec.treat_whitespace_as_suffix
        self._user_symbols = self._of_type(_USER_DEFINED)
        self._learned = self._of_type(_NORMAL)
        self._special = self._of_type(_UNKNOWN, _CONTROL, _UNUSED)

    @property
    def roles(self) -> dict[str, str]:
        names = ("unk", "bos", "eos", "pad")
        ids = {f"{name}_token": getattr(self._library, f"{name}_id")() for name in names}
        return {role: self._proto.pieces[token].piece for role, token in ids.items() if token >= 0}

    @property
    def has_line_break_token(self) -> bool:
        return ru_transformers.LINE_BREAK in self._user_symbols

    def build(self, as_ru_transformers: bool) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(self._model())
        composes = self._library.Normalize("и\u0306").strip(SPACE_MARK) == "й"
        replacements = _charsmap_steps(self._spec.precompiled_charsmap, list(self._user_symbols), composes)
        splits: list[pre_tokenizers.PreTokenizer]
        if as_ru_transformers:
            steps = [*ru_transformers.normalizer_steps(), *replacements, *self._ru_space_steps()]
            splits = [pre_tokenizers.Split(" ", "removed")]
        else:
            steps, splits = [*replacements, *self._space_steps()], self._word_splits()
        steps += [normalizers.Replace(name, respelled) for name, respelled in self._respelled_names().items()]
        backend.normalizer = normalizers.Sequence(steps)
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, *self._symbol_splits()])
        backend.decoder = ru_transformers.decoder() if as_ru_transformers else self._decoder()
        backend.add_special_tokens(list(self._special))
        if not as_ru_transformers:
            self._check(backend)
        return backend

    def _of_type(self, *types: int) -> dict[str, float]:
        return {each.piece: each.score for each in self._proto.pieces if each.type in types}

    def _model(self) -> models.Model:
        pieces, falls_back = self._proto.pieces, self._proto.trainer_spec.byte_fallback
        if self._kind == _UNIGRAM:
            scored = [(each.piece, each.score) for each in pieces]
            return models.Unigram(scored, self._library.unk_id(), falls_back)
        if self._kind == _WORD:
            raise ValueError("it is a SentencePiece model of whole words, not unigram, bpe or char")
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(self._learned, key=lambda piece: -self._learned[piece])
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in self._learned and piece[cut:] in self._learned
        ]
        return models.BPE(
            {each.piece: token for token, each in enumerate(pieces)},
            merges,
            unk_token=self.roles["unk_token"],
            fuse_unk=True,
            byte_fallback=falls_back,
            ignore_merges=bool(self._user_symbols),  # no merge produces a user-defined symbol
        )

    def _space_steps(self) -> list[normalizers.Normalizer]:
        steps = []
        if self._spec.remove_extra_whitespaces:
            steps += [replacing(" {2,}", " "), replacing(rf"\A |[ {SPACE_MARK}]+\z", "")]
        if self._spec.add_dummy_prefix:
            append = replacing(r"(?<=[\s\S])\z", SPACE_MARK)
            steps.append(append if self._mark_ends_words else normalizers.Prepend(SPACE_MARK))
        return [*steps, normalizers.Replace(" ", SPACE_MARK)]

    def _ru_space_steps(self) -> list[normalizers.Normalizer]:
        """Puts ▁ before each word, unless it would be a token by itself: ru_transformers drops those."""
        crosses_words = any(SPACE_MARK in piece[1:] for piece in self._learned)
        if self._kind != _UNIGRAM or SPACE_MARK not in self._learned or crosses_words:
            raise ValueError(
                "ru_transformers' conventions need a unigram model whose pieces lie within words"
            )
        bare = words_after_a_bare_mark(self._learned | self._user_symbols)
        return [
            normalizers.Prepend(" "),
            replacing(f"[ {SPACE_MARK}]+", " "),
            replacing(f" (?=[^ ])(?!{bare})", f" {SPACE_MARK}"),
        ]

    def _word_splits(self) -> list[pre_tokenizers.PreTokenizer]:
        """Splits text into words, only for speed, and so only if no token spans two words."""
        pieces = self._learned | self._user_symbols
        if SPACE_MARK not in pieces or any(SPACE_MARK in piece.lstrip(SPACE_MARK) for piece in pieces):
            return []
        return [pre_tokenizers.Split(Regex(f"(?<=[^{SPACE_MARK}]){SPACE_MARK}"), "merged_with_next")]

    def _symbol_splits(self) -> list[pre_tokenizers.PreTokenizer]:
        """Splits text so that a user-defined symbol is one token, and the text `<s>` or `<0x41>` never is."""
        splits: list[pre_tokenizers.PreTokenizer] = []
        if self._user_symbols:
            splits.append(pre_tokenizers.Split(Regex(any_of(self._user_symbols)), "isolated"))
        names = sorted(name for name in self._special.keys() - self._respelled_names() if name[1:])
        endings = [f"(?<={any_of([name[:-1]])}){any_of([name[-1]])}" for name in names]
        endings += [r"(?<=<0x\h\h)>"] if self._of_type(_BYTE) else []
        if endings and (self._kind == _UNIGRAM or self._user_symbols):
            splits.append(pre_tokenizers.Split(Regex("|".join(endings)), "merged_with_next"))
        return splits

    def _respelled_names(self) -> dict[str, str]:
        """Respells special token names that have unknown letters, as a split could double an unknown id."""
        if self._of_type(_BYTE):
            return {}
        known = set("".join(self._learned)) | self._user_symbols.keys()
        return {
            name: "".join(letter if letter in known else _NO_LETTER for letter in name)
            for name in self._special
            if not known.issuperset(name)
        }

    def _decoder(self) -> decoders.Decoder:
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._spec.add_dummy_prefix:
            steps.append(decoders.Replace(Regex(r" \z" if self._mark_ends_words else r"\A "), ""))
        return decoders.Sequence(steps)

    def _check(self, backend: tokenizers.Tokenizer) -> None:
        for probe in _PROBES:
            # Compare sorted: two orders of the same tokens can score the same, and rounding then decides.
            if sorted(backend.encode(probe).ids) != sorted(self._library.EncodeAsIds(probe)):
                raise ValueError("it uses a feature of SentencePiece that tokenizer.json cannot express")


def _charsmap_steps(table: bytes, protected: Sequence[str], composes: bool) -> list[normalizers.Normalizer]:
    """Turns a normalization table into normalizers that leave the user-defined `protected` symbols alone."""
    if not table:
        return []
    lookup = normalizers.Precompiled(table)
    altered = [each for each in protected if lookup.normalize_str(each) != each]
    altered.sort(key=len, reverse=True)
    placeholders = {symbol: chr(_LAST_PLACEHOLDER - index) for index, symbol in enumerate(altered)}
    # Let NFC see only marks that can compose, or it would also reorder Arabic and Hebrew vowel signs.
    composition = [replacing(f"{_DIVIDER}(?=[{_composing_marks()}])", ""), normalizers.NFC()]
    return [
        *(normalizers.Replace(symbol, placeholder) for symbol, placeholder in placeholders.items()),
        # Divide letters from their marks: Precompiled would replace both by the letter's entry alone.
        replacing(rf"(?<=[\s\S])(?={_JOINING})|(?<=\r)(?=\n)", _DIVIDER),
        lookup,
        *(composition if composes else []),
        normalizers.Replace(_DIVIDER, ""),
        *(normalizers.Replace(placeholder, symbol) for symbol, placeholder in placeholders.items()),
    ]


@cache
def _composing_marks() -> str:
    # Unicode 3.2 is frozen, so the tokenizer's definition does not change with the version of Python.
    unicode = unicodedata.ucd_3_2_0
    letters = (each for each in map(chr, range(0x3100)) if unicode.normalize("NFC", each) == each)
    marks = {mark for letter in letters for mark in unicode.normalize("NFD", letter)[1:]}
    return literal("".join(sorted(marks))) + _HANGUL_ENDINGS
