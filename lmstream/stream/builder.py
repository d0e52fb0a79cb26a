"""Turns pieces into shards in the background: one thread reads while another encodes."""

import hashlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol, Self

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.texts import BadText, Prepared, Reading, Record, Text
from lmstream.errors import InputError, StopRequested
from lmstream.formats import SHARD_FORMAT
from lmstream.stream.cache import KEY_LENGTH, ShardCache
from lmstream.stream.portable import MadeWith, read_portable
from lmstream.stream.shard import Shard, merge
from lmstream.watch import Watch

_POLL_SECONDS = 0.1
_PIECES_IN_HAND = 3


class Encoder(Protocol):
    """A task's way from texts to blocks."""

    @property
    def block_size(self) -> int: ...

    @property
    def identity(self) -> str:
        """Covers the tokenizer, and every setting that changes the blocks."""

    @property
    def made_with(self) -> MadeWith:
        """What portable shards must have been made with."""

    def encode(self, texts: Sequence[Text]) -> Shard: ...


class ShardBuilder:
    def __init__(
        self,
        corpus: str,
        plan: Plan,
        root: str,
        reading: Reading,
        encoder: Encoder,
        cache: ShardCache,
        watch: Watch,
    ) -> None:
        self.corpus = corpus  # for messages
        self.plan = plan
        self.encoder = encoder
        self._identity = encoder.identity
        self._cache = cache
        self._watch = watch
        self._reader = PieceReader(root, reading, plan.piece_bytes, self._note_detour)
        self._reading, self._encoding = (ThreadPoolExecutor(1, name) for name in ("reading", "encoding"))
        self._room = threading.Semaphore(_PIECES_IN_HAND)
        self._requested: dict[int, Future[Shard]] = {}
        self._keys: dict[int, str] = {}
        self._detour: tuple[str, float] | None = None
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._room.release(len(self._requested) + 1)
        for thread in (self._reading, self._encoding):
            thread.shutdown(cancel_futures=True)

    def request(self, pieces: Sequence[int]) -> None:
        """Starts on these pieces, in this order, without waiting."""
        for index in pieces:
            if index not in self._requested:
                self._requested[index] = self._encoding.submit(
                    self._finish, index, self._reading.submit(self._read, index)
                )

    def get(self, pieces: Sequence[int], part_of: range | None = None) -> list[Shard]:
        """Waits for these pieces. Progress is through them, or through `part_of` where that is given."""
        self.request(pieces)
        for done, index in enumerate(pieces):
            fraction = part_of.index(index) / len(part_of) if part_of else done / len(pieces)
            self._watch("tokenizing", fraction)
            while not wait([self._requested[index]], _POLL_SECONDS).done:
                self._watch(*(self._detour or ("tokenizing", fraction)))
        return [self._requested.pop(index).result() for index in pieces]

    def path(self, index: int) -> Path:
        """Of a piece that has been got."""
        return self._cache.path(self._keys[index])

    def nothing_to_train_on(self) -> InputError:
        return InputError(
            f"every block of {self.corpus} is held out", "add text, or set data.eval in a new run"
        )

    def _read(self, index: int) -> Shard | list[Record]:
        self._room.acquire()
        if self._closed:
            raise StopRequested
        # A known key spares reading the piece's files again, but only for a shard that is there.
        if index in self._keys and (known := self._cache.find(self._keys[index])) is not None:
            return known
        piece = self.plan.piece(index)
        covered = f"{SHARD_FORMAT} {self._identity} {self._reader.stamp(piece)}"
        self._keys[index] = hashlib.sha256(covered.encode()).hexdigest()[:KEY_LENGTH]
        shard = self._cache.find(self._keys[index])
        found = self._reader.records(piece) if shard is None else shard
        self._detour = None
        return found

    def _finish(self, index: int, read: Future[Shard | list[Record]]) -> Shard:
        try:
            found = read.result()
            return (
                found
                if isinstance(found, Shard)
                else self._cache.store(self._keys[index], self._build(found))
            )
        finally:
            self._room.release()

    def _build(self, records: list[Record]) -> Shard:
        prepared = [
            read_portable(each, self.encoder.made_with) for each in records if isinstance(each, Prepared)
        ]
        shard = self.encoder.encode([each for each in records if isinstance(each, Text)])
        if prepared:
            shard = merge([shard, *(each for each in prepared if isinstance(each, Shard))])
        for each in [*records, *prepared]:
            if isinstance(each, BadText):
                shard.counts.reject_bad(each)
        return shard

    def _note_detour(self, activity: str, fraction: float) -> None:
        if self._closed:
            raise StopRequested
        self._detour = (activity, fraction)
