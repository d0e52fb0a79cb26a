"""Turns pieces into shards in the background: one thread reads while another encodes."""

import hashlib
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Protocol, Self

from lmstream.corpus.plan import Plan
from lmstream.corpus.reader import PieceReader
from lmstream.corpus.records import BadText, PortableSample, ReadOptions, Record, Text
from lmstream.data.cache import KEY_LENGTH, ShardCache
from lmstream.data.portable import ShardSettings, read_portable
from lmstream.data.shard import Shard, merge
from lmstream.errors import InputError, StopRequested
from lmstream.formats import SHARD_FORMAT
from lmstream.progress import ProgressCallback

_POLL_SECONDS = 0.1
_PIECES_IN_HAND = 3
_CLAIM_SECONDS = 60.0  # a process that holds a claim for longer may be frozen


class Encoder(Protocol):
    """A task's way from texts to blocks."""

    @property
    def block_size(self) -> int: ...

    @property
    def cache_key(self) -> str:
        """Covers the tokenizer, and every setting that changes the blocks."""

    @property
    def shard_settings(self) -> ShardSettings:
        """What portable shards must have been made with."""

    def encode(self, texts: Sequence[Text]) -> Shard: ...


class ShardBuilder:
    def __init__(
        self,
        corpus: str,
        plan: Plan,
        root: str,
        reading: ReadOptions,
        encoder: Encoder,
        cache: ShardCache,
        on_progress: ProgressCallback,
        unpadded: bool = False,
    ) -> None:
        """`unpadded` is for a caller that keeps a window of shards, and takes single blocks from them."""
        self.corpus = corpus  # for messages
        self.plan = plan
        self.encoder = encoder
        self._identity = encoder.cache_key
        self._cache, self._claims = cache, cache.open_claims()
        self._on_progress = on_progress
        self._unpadded = unpadded
        self._reader = PieceReader(root, reading, plan.piece_bytes, self._note_detour)
        self._reading, self._encoding = (ThreadPoolExecutor(1, name) for name in ("reading", "encoding"))
        self._room = threading.Semaphore(_PIECES_IN_HAND)
        self._requested: dict[int, Future[Shard | None]] = {}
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
        self._claims.close()

    def request(self, pieces: Sequence[int]) -> None:
        """Starts on these pieces, in this order, without waiting."""
        for index in pieces:
            if index not in self._requested:
                self._start(index, despite_claims=False)

    def get(self, pieces: Sequence[int], part_of: range | None = None) -> list[Shard]:
        """Waits for these pieces. Progress is through them, or through `part_of` where that is given."""
        self.request(pieces)
        shards = [
            self._await(index, part_of.index(index) / len(part_of) if part_of else done / len(pieces))
            for done, index in enumerate(pieces)
        ]
        for index in pieces:
            del self._requested[index]
        return shards

    def path(self, index: int) -> Path:
        """Of a piece that has been got."""
        return self._cache.path(self._keys[index])

    def nothing_to_train_on(self) -> InputError:
        return InputError(
            f"every block of {self.corpus} is held out", "add text, or set data.eval in a new run"
        )

    def _start(self, index: int, despite_claims: bool) -> None:
        read = self._reading.submit(self._read, index, despite_claims)
        self._requested[index] = self._encoding.submit(self._finish, index, read)

    def _await(self, index: int, fraction: float) -> Shard:
        self._on_progress("tokenizing", fraction)
        while not wait([self._requested[index]], _POLL_SECONDS).done:
            self._on_progress(*(self._detour or ("tokenizing", fraction)))
        if (shard := self._requested[index].result()) is not None:
            return shard
        key, deadline = self._keys[index], time.monotonic() + _CLAIM_SECONDS
        while (shard := self._cache.find(key)) is None:
            if self._claims.take(key) or time.monotonic() > deadline:
                self._start(index, despite_claims=True)
                return self._await(index, fraction)
            self._on_progress("tokenizing", fraction)
            time.sleep(_POLL_SECONDS / 10)
        return self._to_keep(shard)

    def _read(self, index: int, despite_claims: bool) -> Shard | list[Record] | None:
        """None if another process is at work on it."""
        self._room.acquire()
        if self._closed:
            raise StopRequested
        # A known key spares reading the piece's files again, but only for a shard that is there.
        if index in self._keys and (known := self._cache.find(self._keys[index])) is not None:
            return known
        piece = self.plan.piece(index)
        covered = f"{SHARD_FORMAT} {self._identity} {self._reader.stamp(piece)}"
        key = self._keys[index] = hashlib.sha256(covered.encode()).hexdigest()[:KEY_LENGTH]
        # The claim first: a shard is stored before its claim is released.
        claimed, shard = self._claims.take(key) or despite_claims, self._cache.find(key)
        found = self._reader.records(piece) if shard is None and claimed else shard
        self._detour = None
        return found

    def _finish(self, index: int, read: Future[Shard | list[Record] | None]) -> Shard | None:
        try:
            found = read.result()
            if isinstance(found, list):
                found = self._build(found, self.plan.size_of([index]))
                self._cache.store(self._keys[index], found)
            return None if found is None else self._to_keep(found)
        finally:
            if index in self._keys:
                self._claims.release(self._keys[index])
            self._room.release()

    def _to_keep(self, shard: Shard) -> Shard:
        return shard.unpadded() if self._unpadded else shard

    def _build(self, records: list[Record], stored_bytes: int) -> Shard:
        prepared = [
            read_portable(each, self.encoder.shard_settings)
            for each in records
            if isinstance(each, PortableSample)
        ]
        shard = self.encoder.encode([each for each in records if isinstance(each, Text)])
        shard.counts.stored_bytes = 0 if prepared else stored_bytes  # a portable shard brings its own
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
