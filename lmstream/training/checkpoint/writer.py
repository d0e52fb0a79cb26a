"""Writes a checkpoint's files, in a background thread if there is memory for a copy of its tensors."""

import errno
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from safetensors import SafetensorError

from lmstream.base import disk, phrases
from lmstream.engine.device.device import is_out_of_memory
from lmstream.engine.device.host_memory import spare_memory
from lmstream.engine.device.pinned import PinnedCopier
from lmstream.engine.distributed.context import DistContext
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.metrics_log import MetricsLog
from lmstream.training.checkpoint.contents import (
    CheckpointContents,
    CheckpointSource,
    Copy,
    TensorFiles,
    cpu_copies,
)

Failure = tuple[str, ...]  # a cause and a remedy; empty after a success

_MEMORY_MARGIN = 2  # a background save needs this many times its size in RAM, as training continues
_SMALL_BYTES = 1 << 15


@dataclass
class AsyncCheckpointWriter:
    """Writes one checkpoint at a time, either blocking or in a thread while training continues."""

    store: CheckpointStore
    source: CheckpointSource
    metrics_log: MetricsLog
    make_room: Callable[[], None]  # frees disk space
    keep_alive: Callable[[], None]

    def __post_init__(self) -> None:
        self._pending: Future[None] | None = None
        self.copied = threading.Event()  # clear while the thread is still reading the live tensors
        self.copied.set()
        engine = self.source.engine
        device = engine.device.torch_device
        # Under train.offload=[optimizer], what is saved is in main memory already.
        self._pinned = PinnedCopier(device) if device.type == "cuda" and not engine.weights.masters else None

    @property
    def is_busy(self) -> bool:
        return bool(self._pending and not self._pending.done())

    def wait(self) -> bool:
        """Waits for a background save to end. Returns whether one was under way."""
        busy, pending, self._pending = self.is_busy, self._pending, None
        if pending:
            pending.result()
        return busy

    def write(self, step: int, background: bool, on_done: Callable[[Failure], None]) -> None:
        """Every process calls this. Only rank 0 calls `on_done`, perhaps from the background thread."""
        engine, size = self.source.engine, self.source.size
        contents = self.source.contents(step, self.metrics_log.logged_step)
        sharded = engine.parallel.shards > 1
        free_memory = spare_memory() + (self._pinned.nbytes if self._pinned else 0)
        background = background and engine.dist.is_main and free_memory > _MEMORY_MARGIN * size
        if sharded and engine.dist.broadcast(background):
            # Only the gathering holds up training. It leaves rank 0 with a copy of every tensor.
            copy = CheckpointContents(contents.documents, dict(contents.gathered(engine.dist, copy=True)))
            if engine.dist.is_main:
                self._in_thread(lambda: on_done(self._write(step, size, copy, copy.gathered(DistContext()))))
            return
        if background:
            # Copy the small tensors now, because the next forward pass may change a buffer.
            contents = contents.copied(range(_SMALL_BYTES))
            if self._pinned:
                self._pinned.wait_for_current_stream()
            self.copied.clear()
            self._in_thread(partial(self._copy_and_write, step, size, contents, on_done))
            return
        gathered = contents.gathered(engine.dist)
        if engine.dist.is_main:
            on_done(self._write(step, size, contents, gathered))
        if sharded:
            deque(gathered, maxlen=0)  # every rank must finish the gathers, even if rank 0 failed to write

    def _in_thread(self, work: Callable[[], None]) -> None:
        thread = ThreadPoolExecutor(1, "saving")
        self._pending = thread.submit(work)
        thread.shutdown(wait=False)

    def _copy_and_write(
        self, step: int, size: int, live: CheckpointContents, on_done: Callable[[Failure], None]
    ) -> None:
        """Copies the tensors during the next forward and backward passes, which do not change them."""
        try:
            if copy := _copy_if_it_fits(live, self._pinned.copy if self._pinned else cpu_copies):
                self.copied.set()
            contents = copy or live
            on_done(self._write(step, size, contents, contents.gathered(DistContext())))
        finally:
            self.copied.set()

    def _write(self, step: int, size: int, contents: CheckpointContents, gathered: TensorFiles) -> Failure:
        store = self.store
        try:
            if disk.free_bytes(store.folder) < size:
                self.make_room()
            if (free := disk.free_bytes(store.folder)) < size:
                raise OSError(errno.ENOSPC, f"only {phrases.size(free)} are free")
            # A resume keeps the records up to its checkpoint, so they must be on disk first.
            self.metrics_log.sync()
            with store.writing(step, self.keep_alive) as folder:
                contents.write(folder, gathered)
                contents.tensor_files.clear()  # free the copy before the slow checksums and fsync
        except (OSError, SafetensorError, MemoryError) as error:
            if disk.is_full(error):
                self.make_room()
            cause = f"cannot write {store.path(step)}: {phrases.first_line(error)}"
            return cause, f"it needs {size:,} bytes ({phrases.size(size)}): make room on that disk"
        return ()


def _copy_if_it_fits(contents: CheckpointContents, copy: Copy) -> CheckpointContents | None:
    try:
        return contents.copied(range(_SMALL_BYTES, sys.maxsize), copy)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return None
