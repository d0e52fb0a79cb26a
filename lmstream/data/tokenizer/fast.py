"""Fast tokenizing with gigatoken, spot-checked against Hugging Face `tokenizers`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import psutil
from numpy.typing import NDArray

from lmstream.data.texts.records import WORD_GAP

_CHECKED_CHARACTERS = 256
_MAX_MEMORY_GROWTH = 250 * 10**6  # bytes; gigatoken caches every distinct word, so it is reloaded after this


class Encoded(NamedTuple):
    """The token ids of several texts, end to end, and the number of ids in each text."""

    ids: NDArray[np.uint32]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> Self:
        ids = np.concatenate([np.array(each, np.uint32) for each in [(), *lists]])
        return cls(ids, np.array([len(each) for each in lists], np.int64))


class FastEncoder:
    """Encodes with gigatoken, given a tokenizer.json's content and a `reference` encoder to check it by."""

    def __init__(self, definition: str, reference: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._definition = definition
        self._reference = reference
        self._backend: Any = None
        self._memory_growth = 0
        self._unsupported = False
        self._process = psutil.Process()

    def encode(self, texts: Sequence[str], probes: Sequence[str]) -> Encoded | None:
        """Returns the ids, or None if gigatoken fails or a sample of its ids differs from the reference.

        The outcome depends on these texts alone, so a piece's ids never depend on the pieces before it.
        """
        try:
            if self._backend is None and not self._unsupported:
                self._load(probes)
            if self._unsupported or not texts:
                return None
            before = self._memory()
            layout = self._backend.encode_batch(list(texts)).layout
            edges, ids = np.asarray(layout.offsets.data, np.int64), np.asarray(layout.content.data)
            self._memory_growth += self._memory() - before - ids.nbytes
        except BaseException as error:
            # A panic in Rust arrives as a BaseException.
            is_failure = isinstance(error, Exception) or "Panic" in type(error).__name__
            if isinstance(error, MemoryError) or not is_failure:
                raise
            self._backend = None
            return None
        if self._memory_growth > _MAX_MEMORY_GROWTH:
            self._backend = None
        return Encoded(ids[edges[0] : edges[-1]], np.diff(edges)) if self._agrees(texts, ids, edges) else None

    def _load(self, probes: Sequence[str]) -> None:
        self._unsupported, self._memory_growth = True, 0
        import gigatoken

        backend = gigatoken.Tokenizer.from_json(self._definition)
        if backend.encode_batch_list(list(probes)) == self._reference(probes):
            self._backend, self._unsupported = backend, False

    def _agrees(self, texts: Sequence[str], ids: NDArray[np.uint32], edges: NDArray[np.int64]) -> bool:
        """Compares the beginnings of up to four texts with the reference, one non-ASCII if there is any."""
        non_ascii = next((index for index, text in enumerate(texts) if not text.isascii()), 0)
        chosen = list({0, len(texts) // 2, len(texts) - 1, non_ascii})
        gaps = [WORD_GAP.search(texts[index], _CHECKED_CHARACTERS) for index in chosen]
        prefixes = [
            texts[index][: gap.start() if gap else None] for index, gap in zip(chosen, gaps, strict=True)
        ]
        return all(
            ids[edges[index] : edges[index + 1]][: len(expected) if gap else None].tolist() == expected
            for index, gap, expected in zip(chosen, gaps, self._reference(prefixes), strict=True)
        )

    def _memory(self) -> int:
        return self._process.memory_info().rss
