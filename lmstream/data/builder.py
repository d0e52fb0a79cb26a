"""Turns pieces into shards in the background: one thread reads while another encodes."""

import hashlib
import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from lmstream.base.config.conditions import is_excluded
from lmstream.base.errors import StopRequested
from lmstream.base.progress import ProgressCallback
from lmstream.data.accounting import sampled_hashes, stored_by_outcome
from lmstream.data.cache import KEY_LENGTH, ShardCache
from lmstream.data.files.plan import Piece, Plan
from lmstream.data.formats.reader import PieceReader
from lmstream.data.portable import ShardSettings, read_portable
from lmstream.data.rules import code_digest
from lmstream.data.shard import Shard, merge
from lmstream.data.texts.records import BadText, PortableSample, ReadOptions, Record, RecordSelector, Text

_POLL_SECONDS = 0.1
_PIECES_IN_FLIGHT = 3  # being read or encoded at once
_LOCK_WAIT_SECONDS = 60.0  # a process that holds a shard's lock for longer may be frozen
_NUMBERED = re.compile(r"\(\d+\) (?=[^/]*$)")  # see `KnownFiles.unused_name`


def is_excluded_file(name: str, selection: RecordSelector | None) -> bool:
    """Whether data.exclude matches a file of a plan, as it may once the setting has changed."""
    patterns = selection.exclude if selection else ()
    return bool(patterns) and (is_excluded(name, patterns) or is_excluded(_NUMBERED.sub("", name), patterns))


class Encoder(Protocol):
    """What a builder needs of a task's encoder, whose package lies above this one."""

    @property
    def block_size(self) -> int: ...

    @property
    def cache_key(self) -> str:
        """Identifies the tokenizer and every setting that changes the blocks."""

    @property
    def shard_settings(self) -> ShardSettings:
        """The settings that a portable shard must have been prepared with."""

    def encode(self, texts: Sequence[Text]) -> Shard: ...


class _Read(NamedTuple):
    piece: Piece
    records: list[list[Record]]  # of each span


@dataclass(eq=False)
class ShardBuilder:
    """Provides the shards of one corpus, from the cache or by reading and encoding its pieces."""

    corpus: str  # its name, for messages
    plan: Plan
    root: str
    options: ReadOptions
    encoder: Encoder
    cache: ShardCache
    on_progress: ProgressCallback
    unpadded: bool = False  # saves memory for a caller that keeps a window of shards and takes single blocks

    def __post_init__(self) -> None:
        self._encoder_key = self.encoder.cache_key
        self._locks = self.cache.open_locks()
        self._reader = PieceReader(self.root, self.options, self.plan.piece_bytes, self._on_read_progress)
        self._read_thread = ThreadPoolExecutor(1, "reading")
        self._encode_thread = ThreadPoolExecutor(1, "encoding")
        self._free_slots = threading.Semaphore(_PIECES_IN_FLIGHT)
        self._requested: dict[int, Future[Shard | None]] = {}
        self._keys: dict[int, str] = {}
        self._read_progress: tuple[str, float] | None = None
        self._closed = False
        self.gone: Collection[str] = ()  # the files that a following run has lost
        # Called on the encoding thread, with the key and the records of each piece that was not cached.
        self.on_read: Callable[[str, Piece, list[list[Record]]], None] = lambda *_: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._free_slots.release(len(self._requested) + 1)
        for thread in (self._read_thread, self._encode_thread):
            thread.shutdown(cancel_futures=True)
        self._locks.close()
        self._reader.extractor.close()

    def request(self, pieces: Sequence[int]) -> None:
        """Starts building these pieces, in this order, without waiting."""
        for index in pieces:
            if index not in self._requested:
                self._start(index, ignore_lock=False)

    def get(self, pieces: Sequence[int], part_of: range | None = None) -> list[Shard]:
        """Waits for the shards of these pieces. Progress is measured against `part_of`, if given."""
        self.request(pieces)
        shards = [
            self._await(index, part_of.index(index) / len(part_of) if part_of else done / len(pieces))
            for done, index in enumerate(pieces)
        ]
        for index in pieces:
            del self._requested[index]
        return shards

    def leave_out(self, gone: Collection[str]) -> None:
        """Builds all later shards without these files, even those that were requested already."""
        while wait(self._requested.values(), _POLL_SECONDS).not_done:
            self.on_progress("tokenizing", 0)
        self._requested, self._keys, self.gone = {}, {}, gone

    def select(self, selection: RecordSelector | None) -> None:
        """Builds all later shards from the texts that `selection` chooses."""
        if selection is not self.options.selection:
            self.leave_out(self.gone)
            self._reader.extractor.close()
            self.options = replace(self.options, selection=selection)
            self._reader = PieceReader(self.root, self.options, self.plan.piece_bytes, self._on_read_progress)

    def key(self, index: int) -> str:
        """Returns the cache key of a piece's shard. Call `get` for that piece first."""
        return self._keys[index]

    def cached(self, key: str) -> Shard | None:
        shard = self.cache.find(key)
        return None if shard is None else self._maybe_unpad(shard)

    def is_cached(self, index: int) -> bool:
        self.on_progress("tokenizing", 0)
        key = self._read_thread.submit(self._key_of, self._piece(index)).result()
        return self.cache.path(key).exists()

    def texts(self, index: int) -> list[Text]:
        """Reads a piece again, with a new reader, so that the usual one keeps its place in each file."""
        reader = PieceReader(self.root, self.options, self.plan.piece_bytes, self.on_progress)
        try:
            return [each for each in reader.records(self._piece(index)) if isinstance(each, Text)]
        finally:
            reader.extractor.close()

    def path(self, index: int) -> Path:
        return self.cache.path(self.key(index))

    def _start(self, index: int, ignore_lock: bool) -> None:
        read = self._read_thread.submit(self._read, index, ignore_lock)
        self._requested[index] = self._encode_thread.submit(self._encode_and_store, index, read)

    def _await(self, index: int, fraction: float) -> Shard:
        self.on_progress("tokenizing", fraction)
        while not wait([self._requested[index]], _POLL_SECONDS).done:
            self.on_progress(*(self._read_progress or ("tokenizing", fraction)))
        if (shard := self._requested[index].result()) is not None:
            return shard
        key, deadline = self._keys[index], time.monotonic() + _LOCK_WAIT_SECONDS
        while (shard := self.cache.find(key)) is None:
            if self._locks.take(key) or time.monotonic() > deadline:
                self._start(index, ignore_lock=True)
                return self._await(index, fraction)
            self.on_progress("tokenizing", fraction)
            time.sleep(_POLL_SECONDS / 10)
        return self._maybe_unpad(shard)

    def _read(self, index: int, ignore_lock: bool) -> Shard | _Read | None:
        """Returns the cached shard, or the piece's records, or None if another process is building it."""
        self._free_slots.acquire()
        if self._closed:
            raise StopRequested
        # Computing a key reads the piece's files, so reuse a known key if its shard is still cached.
        if index in self._keys and (known := self.cache.find(self._keys[index])) is not None:
            return known
        piece = self._piece(index)
        key = self._keys[index] = self._key_of(piece)
        # Lock first and look second, because a shard is stored before its lock is released.
        locked, shard = self._locks.take(key) or ignore_lock, self.cache.find(key)
        found = _Read(piece, self._reader.records_by_span(piece)) if shard is None and locked else shard
        self._read_progress = None
        return found

    def _piece(self, index: int) -> Piece:
        present = (span for span in self.plan.piece(index) if span.file.name not in self.gone)
        return tuple(span for span in present if not is_excluded_file(span.file.name, self.options.selection))

    def _key_of(self, piece: Piece) -> str:
        key_text = f"{code_digest()} {self._encoder_key} {self._reader.stamp(piece)}"
        return hashlib.sha256(key_text.encode()).hexdigest()[:KEY_LENGTH]

    def _encode_and_store(self, index: int, read: Future[Shard | _Read | None]) -> Shard | None:
        try:
            found = read.result()
            if isinstance(found, _Read):
                self.on_read(self._keys[index], *found)
                found = self._build(found, self.plan.size_of([index]))
                self.cache.store(self._keys[index], found)
            return None if found is None else self._maybe_unpad(found)
        finally:
            if index in self._keys:
                self._locks.release(self._keys[index])
            self._free_slots.release()

    def _maybe_unpad(self, shard: Shard) -> Shard:
        return shard.unpadded() if self.unpadded else shard

    def _build(self, read: _Read, stored_bytes: int) -> Shard:
        records = [record for own in read.records for record in own]
        samples = [each for each in records if isinstance(each, PortableSample)]
        portable = [read_portable(sample, self.encoder.shard_settings) for sample in samples]
        shard = self.encoder.encode(texts := [each for each in records if isinstance(each, Text)])
        shard.counts.left_out_characters = sum(text.left_out for text in texts)
        outcomes = stored_by_outcome(*read, shard.counts)
        shard.counts.stored_bytes = 0 if portable else stored_bytes  # portable shards carry their own count
        if portable:
            shard = merge([shard, *(each for each in portable if isinstance(each, Shard))])
        shard.counts.stored_by_outcome, shard.counts.text_hashes = outcomes, sampled_hashes(texts)
        for each in [*records, *portable]:
            if isinstance(each, BadText):
                shard.counts.reject_bad(each)
        return shard

    def _on_read_progress(self, activity: str, fraction: float) -> None:
        if self._closed:
            raise StopRequested
        self._read_progress = (activity, fraction)
