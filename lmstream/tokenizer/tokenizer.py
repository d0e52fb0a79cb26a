"""A model's tokenizer, as the pipeline needs it."""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from lmstream.corpus.records import WORD_GAP, Text
from lmstream.tokenizer.fast import Encoded, FastEncoder
from lmstream.tokenizer.ru_transformers import LINE_BREAK
from lmstream.tokenizer.token_bytes import BYTE_TOKEN, spell_vocabulary

# Runs store the digest of these texts' ids: changing them would refuse every resume.
_PROBES = (
    "It is one of the things that we can do in the end as well",
    "Don't panic:  1234.5 items,\n\n\tindented\n    twice <b>über</b> café.\n",
    "Привет, мир! 你好，世界 🙂",
)
_CHUNK_CHARACTERS = 16_384
_ANCHOR = "a"
_LAYOUT_PROBES = {
    "spaces": "a b a",
    "line breaks": "a\nb\n\na",
    "indentation": "a\n    b\n\ta",
    "runs of spaces": "a   b",
}


class Tokenizer:
    def __init__(self, pretrained: Any, end_id: int) -> None:
        self.pretrained = pretrained
        self._definition = ""
        self._backend = None
        if hasattr(pretrained, "backend_tokenizer"):
            # A copy for the background thread, without the truncation or padding a file may ask for.
            self._backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
            self._definition = self._backend.to_str()
            self._backend.encode_special_tokens = pretrained.split_special_tokens
        self._names_are_text = bool(self._definition and pretrained.split_special_tokens)
        self._fast = FastEncoder(
            _without_special_tokens(self._definition) if self._names_are_text else self._definition, self._ids
        )
        self._encoding = threading.Lock()
        self._vocabulary: dict[str, int] = pretrained.get_vocab()
        self._token_bytes = dict.fromkeys([end_id, *pretrained.all_special_ids], 0)
        self._anchor_ids = self._ids([_ANCHOR])[0]
        self.size = max(self._vocabulary.values()) + 1
        self.end_id = end_id
        begin_id = pretrained.bos_token_id
        self.opening: list[int] = [begin_id] if pretrained(_ANCHOR)["input_ids"][:1] == [begin_id] else []

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the same text would get other ids."""
        return _digest(self._ids(_PROBES), self.opening, self.end_id, self.size)

    @cached_property
    def cache_key(self) -> str:
        """Changes with anything in the tokenizer's definition."""
        return _digest(self.fingerprint, self._definition or sorted(self._vocabulary.items()))

    def encode(self, texts: Sequence[Text]) -> Encoded:
        """The ids of the texts, without special tokens, as if each one's whole file were encoded at once."""
        firsts: list[int] = []
        anchored: list[int] = []
        chunks: list[str] = []
        for text in texts:
            firsts.append(len(chunks))
            if text.begins and len(text.content) <= _CHUNK_CHARACTERS:
                chunks.append(text.content)
                continue
            for index, chunk in enumerate(self._chunks(text.content)):
                # After a word, a leading space is encoded as it is in the middle of a text.
                if (index or not text.begins) and chunk.startswith(" ") and self._needs_anchor:
                    anchored.append(len(chunks))
                    chunk = _ANCHOR + chunk
                chunks.append(chunk)
        with self._encoding:  # each source of a mix has its own thread
            fast = self._fast.encode(chunks, _PROBES) if self._definition and self._splits_at_gaps else None
            ids, lengths = fast or Encoded.of(self._ids(chunks))
        if anchored:
            starts = (np.cumsum(lengths) - lengths)[anchored]
            ids = np.delete(ids, np.add.outer(starts, np.arange(len(self._anchor_ids))).ravel())
            lengths[anchored] -= len(self._anchor_ids)
        return Encoded(ids, np.add.reduceat(lengths, firsts) if texts else lengths)

    def encode_prompt(self, prompt: str) -> list[int]:
        return [*self.opening, *self._ids([prompt])[0]] or [self.end_id]

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        text: str = self.pretrained.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def count_bytes(self, ids: Sequence[int]) -> int:
        """The UTF-8 bytes of text that these tokens stand for; special tokens stand for none."""
        if self._adds_spaces:
            text = self.decode([*self._anchor_ids, *ids], special=False)
            return len(text.removeprefix(self.decode(self._anchor_ids, special=False)).encode())
        for token in set(ids) - self._token_bytes.keys():
            self._token_bytes[token] = self._measure(token)
        return sum(self._token_bytes[token] for token in ids)

    def spellings(self) -> list[bytes | None]:
        """By id, the bytes that it stands for in the middle of a text; None if special, unknown or unused."""
        return spell_vocabulary(self.pretrained, self._anchor_ids)

    def round_trip_loss(self) -> str | None:
        """What encoding and decoding loses of a text's layout, as a phrase."""
        lost = [name for name, probe in _LAYOUT_PROBES.items() if not self._keeps_layout(probe)]
        if "spaces" in lost or "indentation" in lost:  # which says it already
            lost = [name for name in lost if name != "runs of spaces"]
        return " and ".join(filter(None, [", ".join(lost[:-1]), *lost[-1:]])) or None

    def _keeps_layout(self, probe: str) -> bool:
        probe = probe.replace("a", self._known_letter).replace("b", self._known_letter)
        return self.decode(self._ids([probe])[0]).strip() == probe

    @cached_property
    def _known_letter(self) -> str:
        """A tokenizer for another script may have no Latin letters."""
        letters = [_ANCHOR, *sorted(name for name in self._vocabulary if len(name) == 1 and name.isalpha())]
        return next((each for each in letters if self.decode(self._ids([each])[0]).strip() == each), _ANCHOR)

    @cached_property
    def _adds_spaces(self) -> bool:
        """ru_transformers' tokens hold spaces that the text did not have, and only decoding tells which."""
        return LINE_BREAK in "".join(self.pretrained.convert_ids_to_tokens(self._ids(["a\na"])[0]))

    def _measure(self, token: int) -> int:
        text = self.decode([*self._anchor_ids, token]).removeprefix(self.decode(self._anchor_ids))
        spelling: str = self.pretrained.convert_ids_to_tokens(token)
        if "\ufffd" not in text or "\ufffd" in spelling:
            return len(text.encode())
        # Part of a character: byte-level vocabularies spell each byte with one letter.
        return 1 if BYTE_TOKEN.fullmatch(spelling) else len(spelling)

    def _chunks(self, content: str) -> Iterator[str]:
        """Short chunks are encoded on all cores, and in a fraction of the memory."""
        start = 0
        while self._splits_at_gaps and (gap := WORD_GAP.search(content, start + _CHUNK_CHARACTERS)):
            yield content[start : gap.start()]
            start = gap.start()
        yield content[start:]

    @cached_property
    def _needs_anchor(self) -> bool:
        """Some tokenizers add a space of their own at a text's start."""
        alone, anchored = self._ids([" word", f"{_ANCHOR} word"])
        return self._splits_at_gaps and alone != anchored[len(self._anchor_ids) :]

    @cached_property
    def _splits_at_gaps(self) -> bool:
        first, *others = _PROBES[0].split()
        whole, joined, *anchored = self._ids([_PROBES[0], first, *(f"{_ANCHOR} {word}" for word in others)])
        return whole == joined + [token for ids in anchored for token in ids[len(self._anchor_ids) :]]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            return [self.pretrained.encode(text, add_special_tokens=False) for text in texts]
        return [each.ids for each in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]


def _without_special_tokens(definition: str) -> str:
    """gigatoken would otherwise find their names in a text."""
    document = json.loads(definition)
    document["added_tokens"] = [token for token in document["added_tokens"] if not token["special"]]
    return json.dumps(document)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
