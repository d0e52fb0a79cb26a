"""The tokenizer that the data pipeline uses: batch encoding, byte counts and fingerprints."""

import hashlib
import json
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from lmstream.data.texts.records import WORD_GAP, Text
from lmstream.data.tokenizer.fast import Encoded, FastEncoder
from lmstream.data.tokenizer.files import EXTENSION
from lmstream.data.tokenizer.fim import markers_in
from lmstream.data.tokenizer.fingerprint import Fingerprint, pipeline_digest
from lmstream.data.tokenizer.ru_transformers import LINE_BREAK
from lmstream.data.tokenizer.token_bytes import BYTE_TOKEN, spell_vocabulary

# Runs store a digest of these texts' ids, so changing the texts would make every resume fail.
_PROBES = (
    "It is one of the things that we can do in the end as well",
    "Don't panic:  1234.5 items,\n\n\tindented\n    twice <b>über</b> café.\n",
    "Привет, мир! 你好，世界 🙂",
)
_CHUNK_CHARACTERS = 16_384
_ANCHOR = "a"  # a word put before a fragment, so that the fragment is treated as the middle of a text
_LAYOUT_PROBES = {
    "spaces": "a b a",
    "line breaks": "a\nb\n\na",
    "indentation": "a\n    b\n\ta",
    "runs of spaces": "a   b",
}


class Tokenizer:
    """Wraps a transformers tokenizer. `end_id` ends each text, and `opening` has the ids that begin it."""

    def __init__(self, pretrained: Any, end_id: int) -> None:
        self.pretrained = pretrained
        self._definition = ""
        self._backend = None
        if hasattr(pretrained, "backend_tokenizer"):
            # The background thread gets a copy, without any truncation or padding that the file sets.
            self._definition = pretrained.backend_tokenizer.to_str()
            self._backend = tokenizers.Tokenizer.from_str(self._definition)
            if self._backend.truncation or self._backend.padding:
                self._backend.no_truncation()
                self._backend.no_padding()
                self._definition = self._backend.to_str()
            self._backend.encode_special_tokens = pretrained.split_special_tokens
        names_are_text = self._definition and pretrained.split_special_tokens
        fast_definition = _without_special_tokens(self._definition) if names_are_text else self._definition
        self._fast = FastEncoder(fast_definition, self._ids)
        self._lock = threading.Lock()
        self._vocabulary: dict[str, int] = pretrained.get_vocab()
        self.markers = markers_in(self._vocabulary)  # for filling in the middle
        self.marker_ids = [self._vocabulary[name] for name in self.markers.names] if self.markers else []
        self._token_bytes = dict.fromkeys([end_id, *pretrained.all_special_ids, *self.marker_ids], 0)
        self._anchor_ids = self._ids([_ANCHOR])[0]
        self.size = max(self._vocabulary.values()) + 1
        self.end_id = end_id
        begin_id = pretrained.bos_token_id
        self.opening: list[int] = [begin_id] if pretrained(_ANCHOR)["input_ids"][:1] == [begin_id] else []

    @cached_property
    def fingerprint(self) -> Fingerprint:
        """Changes when the same text would get different ids."""
        # Two extensions of one vocabulary may agree on every probe.
        extension = [mark] if (mark := self.pretrained.init_kwargs.get(EXTENSION)) else []
        ids = _digest(self._ids(_PROBES), self.opening, self.end_id, self.size, *extension)
        return Fingerprint(ids, pipeline_digest(self.pretrained))

    @cached_property
    def cache_key(self) -> str:
        """A digest that changes with anything in the tokenizer's definition."""
        return _digest(self.fingerprint.ids, self._definition or sorted(self._vocabulary.items()))

    def encode(self, texts: Sequence[Text]) -> Encoded:
        """Encodes texts without special tokens. A part of a file gets the ids it has in the whole file."""
        first_chunks: list[int] = []
        anchored: list[int] = []
        chunks: list[str] = []
        for text in texts:
            first_chunks.append(len(chunks))
            if text.begins and len(text.content) <= _CHUNK_CHARACTERS:
                chunks.append(text.content)
                continue
            for index, chunk in enumerate(self._chunks(text.content)):
                # After a word, a leading space is encoded as it is in the middle of a text.
                if (index or not text.begins) and chunk.startswith(" ") and self._needs_anchor:
                    anchored.append(len(chunks))
                    chunk = _ANCHOR + chunk
                chunks.append(chunk)
        with self._lock:  # each source of a mix has its own thread
            fast = self._fast.encode(chunks, _PROBES) if self._definition and self._splits_at_gaps else None
            ids, lengths = fast or Encoded.of(self._ids(chunks))
        if anchored:
            starts = (np.cumsum(lengths) - lengths)[anchored]
            ids = np.delete(ids, np.add.outer(starts, np.arange(len(self._anchor_ids))).ravel())
            lengths[anchored] -= len(self._anchor_ids)
        return Encoded(ids, np.add.reduceat(lengths, first_chunks) if texts else lengths)

    def plain_ids(self, text: str) -> list[int]:
        """The ids that `transformers` itself gives, without added special tokens."""
        return list(self.pretrained(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_prompt(self, prompt: str) -> list[int]:
        return [*self.opening, *self._ids([prompt])[0]] or [self.end_id]

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        text: str = self.pretrained.decode(
            list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def decode_each(self, ids: Sequence[int]) -> list[str]:
        """Decodes each token by itself. A special token gives an empty string."""
        if self._backend is None:
            return [self.decode([token], special=False) for token in ids]
        return list(self._backend.decode_batch([[token] for token in ids]))

    def count_bytes(self, ids: Sequence[int]) -> int:
        """Counts the UTF-8 bytes of text that these tokens stand for. Special tokens count as none."""
        if self.pads_line_breaks:
            text = self.decode([*self._anchor_ids, *ids], special=False)
            return len(text.removeprefix(self.decode(self._anchor_ids, special=False)).encode())
        for token in set(ids) - self._token_bytes.keys():
            self._token_bytes[token] = self._bytes_of_token(token)
        return sum(self._token_bytes[token] for token in ids)

    def spellings(self) -> list[bytes | None]:
        """Returns the bytes that each id stands for mid-text, or None if it is special, unknown or unused."""
        return spell_vocabulary(self.pretrained, self._anchor_ids)

    def round_trip_loss(self) -> str | None:
        """Names the whitespace that encoding and decoding loses, such as "line breaks", or returns None."""
        lost = [name for name, probe in _LAYOUT_PROBES.items() if not self._keeps_layout(probe)]
        if "spaces" in lost or "indentation" in lost:  # either implies that runs of spaces are lost
            lost = [name for name in lost if name != "runs of spaces"]
        return " and ".join(filter(None, [", ".join(lost[:-1]), *lost[-1:]])) or None

    def _keeps_layout(self, probe: str) -> bool:
        probe = probe.replace("a", self._known_letter).replace("b", self._known_letter)
        return self.decode(self._ids([probe])[0]).strip() == probe

    @cached_property
    def _known_letter(self) -> str:
        """A letter that survives a round trip. A tokenizer for another script may have no Latin letters."""
        letters = [_ANCHOR, *sorted(name for name in self._vocabulary if len(name) == 1 and name.isalpha())]
        return next((each for each in letters if self.decode(self._ids([each])[0]).strip() == each), _ANCHOR)

    @cached_property
    def pads_line_breaks(self) -> bool:
        """Whether tokens hold spaces that the text lacked, as in ru_transformers. Decoding drops them."""
        return LINE_BREAK in "".join(self.pretrained.convert_ids_to_tokens(self._ids(["a\na"])[0]))

    def _bytes_of_token(self, token: int) -> int:
        text = self.decode([*self._anchor_ids, token]).removeprefix(self.decode(self._anchor_ids))
        spelling: str = self.pretrained.convert_ids_to_tokens(token)
        if "\ufffd" not in text or "\ufffd" in spelling:
            return len(text.encode())
        # Part of a character: byte-level vocabularies spell each byte with one letter.
        return 1 if BYTE_TOKEN.fullmatch(spelling) else len(spelling)

    def _chunks(self, content: str) -> Iterator[str]:
        """Splits a text between words. Short chunks are encoded on all cores, and in far less memory."""
        start = 0
        while self._splits_at_gaps and (gap := WORD_GAP.search(content, start + _CHUNK_CHARACTERS)):
            yield content[start : gap.start()]
            start = gap.start()
        yield content[start:]

    @cached_property
    def _needs_anchor(self) -> bool:
        """Whether the tokenizer adds a space of its own at the start of a text."""
        alone, anchored = self._ids([" word", f"{_ANCHOR} word"])
        return self._splits_at_gaps and alone != anchored[len(self._anchor_ids) :]

    @cached_property
    def _splits_at_gaps(self) -> bool:
        """Whether cutting a text between words leaves its ids unchanged."""
        first, *others = _PROBES[0].split()
        whole, joined, *anchored = self._ids([_PROBES[0], first, *(f"{_ANCHOR} {word}" for word in others)])
        return whole == joined + [token for ids in anchored for token in ids[len(self._anchor_ids) :]]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if self._backend is None:
            return [self.pretrained.encode(text, add_special_tokens=False) for text in texts]
        return [each.ids for each in self._backend.encode_batch_fast(list(texts), add_special_tokens=False)]


def _without_special_tokens(definition: str) -> str:
    """Removes the special tokens from a tokenizer.json, or gigatoken would match their names in text."""
    document = json.loads(definition)
    document["added_tokens"] = [token for token in document["added_tokens"] if not token["special"]]
    return json.dumps(document)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
