"""Reads a SentencePiece .model file, and builds the tokenizer that encodes as that library does."""
# MERGED: """A SentencePiece model's table of character replacements, as normalizers of `tokenizers`."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from lmstream.tokenizer import ru_transformers
from lmstream.tokenizer.patterns import SPACE_MARK, any_of, literal, replacing
from lmstream.tokenizer.unigram_prefix import words_after_a_bare_mark

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_UNIGRAM, _BPE, _WORD, _CHARACTER = range(1, 5)
_NO_LETTER = "\ufdd1"
_PROBES = ("It is one  of the things, isn't it? ", " Привет,\tмир!\n你好 🙂 café")
# A noncharacter, and the last private-use plane: no table replaces them.
_DIVIDER = "\ufdd0"
_LAST_STAND_IN = 0x10FFFD
_JOINING = r"[\p{M}\x{200c}\x{200d}\x{ff9e}\x{ff9f}]"
_HANGUL_ENDINGS = r"\x{1161}-\x{11c2}"


class SentencePiece:
    def __init__(self, content: bytes) -> None:
        """Raises ValueError with the cause."""
        self._proto: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        try:
            self._proto.ParseFromString(content)
            self._library = sentencepiece.SentencePieceProcessor()
            self._library.LoadFromSerializedProto(content)
        except Exception:
            raise ValueError("it is damaged, or is not a tokenizer") from None
        if not self._proto.HasField("normalizer_spec"):  # the file's last part
            raise ValueError("it is cut short")
        self._kind = self._proto.trainer_spec.model_type
        self._spaces = self._proto.normalizer_spec
        self._mark_ends_words = self._proto.trainer_spec.treat_whitespace_as_suffix
        self._symbols = self._of_type(_USER_DEFINED)
        self._learned = self._of_type(_NORMAL)
        self._special = self._of_type(_UNKNOWN, _CONTROL, _UNUSED)

    @property
    def roles(self) -> dict[str, str]:
        ids = {
            f"{role}_token": getattr(self._library, f"{role}_id")() for role in ("unk", "bos", "eos", "pad")
        }
        return {role: self._proto.pieces[token].piece for role, token in ids.items() if token >= 0}

    @property
    def has_line_break_token(self) -> bool:
        return ru_transformers.LINE_BREAK in self._symbols

    def build(self, as_ru_transformers: bool) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(self._model())
        composes = self._library.Normalize("и\u0306").strip(SPACE_MARK) == "й"
        replacements = charsmap_steps(self._spaces.precompiled_charsmap, list(self._symbols), composes)
        splits: list[pre_tokenizers.PreTokenizer]
        if as_ru_transformers:
            steps = [*ru_transformers.preparation(), *replacements, *self._marks_unless_bare()]
            splits = [pre_tokenizers.Split(" ", "removed")]
        else:
            steps, splits = [*replacements, *self._marks()], self._word_splits()
        disguises = [normalizers.Replace(name, disguise) for name, disguise in self._disguises().items()]
        backend.normalizer = normalizers.Sequence([*steps, *disguises])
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
            ignore_merges=bool(self._symbols),  # no merge leads to a user's symbol
        )

    def _marks(self) -> list[normalizers.Normalizer]:
        steps = []
        if self._spaces.remove_extra_whitespaces:
            steps += [replacing(" {2,}", " "), replacing(rf"\A |[ {SPACE_MARK}]+\z", "")]
        if self._spaces.add_dummy_prefix:
            steps += [
                replacing(r"(?<=[\s\S])\z", SPACE_MARK)
                if self._mark_ends_words
                else normalizers.Prepend(SPACE_MARK)
            ]
        return [*steps, normalizers.Replace(" ", SPACE_MARK)]

    def _marks_unless_bare(self) -> list[normalizers.Normalizer]:
        if (
            self._kind != _UNIGRAM
            or SPACE_MARK not in self._learned
            or any(SPACE_MARK in piece[1:] for piece in self._learned)
        ):
            raise ValueError(
                "ru_transformers' conventions need a unigram model whose pieces lie within words"
            )
        bare = words_after_a_bare_mark(self._learned | self._symbols)
        return [
            normalizers.Prepend(" "),
            replacing(f"[ {SPACE_MARK}]+", " "),
            replacing(f" (?=[^ ])(?!{bare})", f" {SPACE_MARK}"),
        ]

    def _word_splits(self) -> list[pre_tokenizers.PreTokenizer]:
        """Only for speed, so only where no piece crosses from one word to the next."""
        pieces = self._learned | self._symbols
        if SPACE_MARK not in pieces or any(SPACE_MARK in piece.lstrip(SPACE_MARK) for piece in pieces):
            return []
        return [pre_tokenizers.Split(Regex(f"(?<=[^{SPACE_MARK}]){SPACE_MARK}"), "merged_with_next")]

    def _symbol_splits(self) -> list[pre_tokenizers.PreTokenizer]:
        """A user's symbol is always one token; the text `<s>` or `<0x41>` never is."""
        splits: list[pre_tokenizers.PreTokenizer] = []
        if self._symbols:
            splits.append(pre_tokenizers.Split(Regex(any_of(self._symbols)), "isolated"))
        names = sorted(name for name in self._special.keys() - self._disguises() if name[1:])
        endings = [f"(?<={any_of([name[:-1]])}){any_of([name[-1]])}" for name in names]
        endings += [r"(?<=<0x\h\h)>"] if self._of_type(_BYTE) else []
        if endings and (self._kind == _UNIGRAM or self._symbols):
            splits.append(pre_tokenizers.Split(Regex("|".join(endings)), "merged_with_next"))
        return splits

    def _disguises(self) -> dict[str, str]:
        """A split would make two unknown ids of one, so such a name gets other unknown letters instead."""
        if self._of_type(_BYTE):
            return {}
        known = set("".join(self._learned)) | self._symbols.keys()
        return {
            name: "".join(letter if letter in known else _NO_LETTER for letter in name)
            for name in self._special
            if not known.issuperset(name)
        }

    def _decoder(self) -> decoders.Decoder:
        steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._spaces.add_dummy_prefix:
            steps.append(decoders.Replace(Regex(r" \z" if self._mark_ends_words else r"\A "), ""))
        return decoders.Sequence(steps)

    def _check(self, backend: tokenizers.Tokenizer) -> None:
        for probe in _PROBES:
            # Sorted: pieces in another order can have the same score, and rounding then decides.
            if sorted(backend.encode(probe).ids) != sorted(self._library.EncodeAsIds(probe)):
                raise ValueError("it uses a feature of SentencePiece that tokenizer.json cannot express")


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
