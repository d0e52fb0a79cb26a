"""Turns pieces into shards on a background thread, which cannot outlive the process."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol, Self

from lmstream.corpus.plan import Piece, Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.texts import BadText, Text
from lmstream.errors import StopRequested
from lmstream.formats import SHARD_FORMAT
from lmstream.stream.cache import KEY_LENGTH, ShardCache
from lmstream.stream.shard import Shard
from lmstream.watch import Watch

_POLL_SECONDS = 0.1


class Encoder(Protocol):
    """A task's way from texts to blocks."""

    @property
    def block_size(self) -> int: ...

    @property
    def identity(self) -> str:
        """Covers the tokenizer, and every setting that changes the blocks."""

    def encode(self, texts: Sequence[Text]) -> Shard: ...


class ShardBuilder:
    def __init__(
        self, plan: Plan, root: Path, text_field: str, encoder: Encoder, cache: ShardCache, watch: Watch
    ) -> None:
        self.plan = plan
        self.root = root
        self.encoder = encoder
        self._cache = cache
        self._watch = watch
        self._reader = PieceReader(root, text_field, self._note_detour)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="shards")
        self._requested: dict[int, Future[Shard]] = {}
        self._detour: tuple[str, float] | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._thread.shutdown(cancel_futures=True)

    def request(self, pieces: Sequence[int]) -> None:
        """Starts on these pieces, in this order, without waiting."""
        for index in pieces:
            if index not in self._requested:
                self._requested[index] = self._thread.submit(self._shard, index)

    def get(self, pieces: Sequence[int], part_of: range | None = None) -> list[Shard]:
        """Waits for these pieces. Progress is through them, or through `part_of` where that is given."""
        self.request(pieces)
        for done, index in enumerate(pieces):
            fraction = part_of.index(index) / len(part_of) if part_of else done / len(pieces)
            while not wait([self._requested[index]], _POLL_SECONDS).done:
                self._watch(*(self._detour or ("tokenizing", fraction)))
        return [self._requested.pop(index).result() for index in pieces]

    def path(self, index: int) -> Path:
        return self._cache.path(self._key(self.plan.piece(index)))

    def _shard(self, index: int) -> Shard:
        piece = self.plan.piece(index)
        return self._cache.get(self._key(piece), lambda: self._build(piece))

    def _key(self, piece: Piece) -> str:
        covered = f"{SHARD_FORMAT} {self.encoder.identity} {self._reader.stamp(piece)}"
        return hashlib.sha256(covered.encode()).hexdigest()[:KEY_LENGTH]

    def _build(self, piece: Piece) -> Shard:
        read = list(self._reader.texts(piece))
        self._detour = None
        shard = self.encoder.encode([text for text in read if isinstance(text, Text)])
        for text in read:
            if isinstance(text, BadText):
                shard.counts.reject(text.reason, text.size, text.problem)
        return shard

    def _note_detour(self, activity: str, fraction: float) -> None:
        if self._closed:
            raise StopRequested
        self._detour = (activity, fraction)
