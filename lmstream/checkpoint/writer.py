"""Writes a checkpoint, in the background where there is memory for a copy of it."""
# MERGED: """What goes into a checkpoint."""

import errno
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from safetensors import SafetensorError

from lmstream import disk, phrases
from lmstream.checkpoint.contents import (
    CheckpointContents,
    Copy,
    Snapshot,
    TensorFile,
    plain_copies,
)
from lmstream.checkpoint.store import CheckpointStore
from lmstream.device.device import is_out_of_memory
from lmstream.device.host_memory import spare_memory
from lmstream.device.pinned import PinnedCopier
from lmstream.distributed.context import DistContext
from lmstream.run.metrics_log import MetricsLog

Failure = tuple[str, ...]  # a cause and a remedy; empty after a success

_ROOM_FOR_A_COPY = 2  # times its size, since steps go on beside it
_SMALL_BYTES = 1 << 15


class AsyncCheckpointWriter:
    def __init__(
        self,
        store: CheckpointStore,
        snapshot: Snapshot,
        metrics_log: MetricsLog,
        make_room: Callable[[], None],
        keep_alive: Callable[[], None],
    ) -> None:
        self._store, self._snapshot, self._metrics_log = store, snapshot, metrics_log
        self._make_room, self._keep_alive = make_room, keep_alive
        self._pending: Future[None] | None = None
        self.copied = threading.Event()  # of the live tensors
        self.copied.set()
        where = snapshot.engine.device.torch_device
        self._pinned = PinnedCopier(where) if where.type == "cuda" else None

    @property
    def is_busy(self) -> bool:
        return bool(self._pending and not self._pending.done())

    def wait(self) -> bool:
        """Returns whether there was anything to wait for."""
        busy, pending, self._pending = self.is_busy, self._pending, None
        if pending:
            pending.result()
        return busy

    def write(self, step: int, background: bool, on_done: Callable[[Failure], None]) -> None:
        """Every process calls this. `then` is called in the leader, perhaps from another thread."""
        engine, size = self._snapshot.engine, self._snapshot.size
        contents = self._snapshot.contents(step, self._metrics_log.logged_step)
        sharded = engine.parallel.shards > 1
        room = spare_memory() + (self._pinned.nbytes if self._pinned else 0)
        # A copy of a sharded model would put all of it in one process.
        if background and engine.dist.is_main and not sharded and room > _ROOM_FOR_A_COPY * size:
            # A forward pass may change a buffer, so the small tensors cannot wait for the thread.
            contents, thread = contents.copied(range(_SMALL_BYTES)), ThreadPoolExecutor(1, "saving")
            if self._pinned:
                self._pinned.follow_training()
            self.copied.clear()
            self._pending = thread.submit(self._write_a_copy, step, size, contents, on_done)
            thread.shutdown(wait=False)
            return
        gathered = contents.gathered(engine.dist)
        if engine.dist.is_main:
            self._write(step, size, contents, gathered, on_done)
        if sharded:
            deque(gathered, maxlen=0)  # to the end in every process, even if the leader's disk has failed

    def _write_a_copy(
        self, step: int, size: int, live: CheckpointContents, on_done: Callable[[Failure], None]
    ) -> None:
        """Copies while the next step's passes run, as only its update changes weights and optimizer state."""
        try:
            if copy := _copy_of(live, self._pinned.copy if self._pinned else plain_copies):
                self.copied.set()
            contents = copy or live
            self._write(step, size, contents, contents.gathered(DistContext()), on_done)
        finally:
            self.copied.set()

    def _write(
        self,
        step: int,
        size: int,
        contents: CheckpointContents,
        gathered: Iterator[TensorFile],
        on_done: Callable[[Failure], None],
    ) -> None:
        store = self._store
        try:
            if disk.free_bytes(store.folder) < size:
                self._make_room()
            if (free := disk.free_bytes(store.folder)) < size:
                raise OSError(errno.ENOSPC, f"only {phrases.size(free)} are free")
            # A resume keeps the records up to its checkpoint, so they must be on disk first.
            self._metrics_log.sync()
            with store.writing(step, self._keep_alive) as folder:
                contents.write(folder, gathered)
                contents.tensor_files.clear()  # a copy's memory is free before the slow part begins
        except (OSError, SafetensorError, MemoryError) as error:
            if disk.is_full(error):
                self._make_room()
            return on_done(
                (
                    f"cannot write {store.path(step)}: {phrases.first_line(error)}",
                    f"it needs {size:,} bytes ({phrases.size(size)}): make room on that disk",
                )
            )
        return on_done(())


def _copy_of(contents: CheckpointContents, copy: Copy) -> CheckpointContents | None:
    try:
        return contents.copied(range(_SMALL_BYTES, sys.maxsize), copy)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None
