"""Works out the bytes of text that each token of a vocabulary stands for."""

import json
import re
from collections.abc import Sequence
from typing import Any

BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

_PLACEHOLDER = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d{4}")
# A byte-level vocabulary spells a visible byte as itself, and the others with the letters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = {0x100 + index: byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


def spell_vocabulary(pretrained: Any, anchor: Sequence[int]) -> list[bytes | None]:
    """Returns each id's bytes. A token is decoded after the word `anchor`, to keep its leading space."""
    tokens = {token: name for name, token in pretrained.get_vocab().items()}
    spellings: list[bytes | None] = [None] * (max(tokens) + 1)
    added = pretrained.added_tokens_decoder
    backend = getattr(pretrained, "backend_tokenizer", None)
    special = {*pretrained.all_special_ids, *(token for token, each in added.items() if each.special)}
    unknown = backend and getattr(backend.model, "unk_token", None)
    steps = _decoder_steps(backend)
    to_decode = []
    for token, name in tokens.items():
        if token in special or name == unknown or _PLACEHOLDER.fullmatch(name):
            continue
        if "WordPiece" in steps:  # not decoded, as its decoder drops the space before punctuation
            prefix = backend and getattr(backend.model, "continuing_subword_prefix", None)
            inner = name.removeprefix(prefix or "##")
            spellings[token] = (inner if inner and inner != name else f" {name}").encode()
        elif "ByteLevel" in steps:
            spellings[token] = name.encode() if token in added else _byte_level(name)
        elif byte := BYTE_TOKEN.fullmatch(name):
            spellings[token] = bytes.fromhex(byte[1])
        else:
            to_decode.append(token)
    before, *texts = _decode(pretrained, [list(anchor), *([*anchor, token] for token in to_decode)])
    for token, text in zip(to_decode, texts, strict=True):
        spelling, name = text.removeprefix(before).encode(), tokens[token]
        # ByT5 names a byte by the character of that number, and decodes half a character to nothing.
        is_byte = not spelling and len(name) == 1 and ord(name) < 256
        spellings[token] = bytes([ord(name)]) if is_byte else spelling or None
    return spellings


def _byte_level(name: str) -> bytes:
    try:
        return name.translate(_HIDDEN).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()


def _decoder_steps(backend: Any) -> set[str]:
    if backend is None or backend.decoder is None:
        return set()
    decoder = json.loads(backend.decoder.__getstate__())
    return {step["type"] for step in decoder.get("decoders", [decoder])}


def _decode(pretrained: Any, lists: list[list[int]]) -> list[str]:
    if hasattr(pretrained, "backend_tokenizer"):
        return list(pretrained.backend_tokenizer.decode_batch(lists, skip_special_tokens=False))
    return [pretrained.decode(ids, clean_up_tokenization_spaces=False) for ids in lists]
