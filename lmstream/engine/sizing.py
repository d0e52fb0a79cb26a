"""What a step needs in memory, how many blocks fit at once, and about how long they take."""

import time

from lmstream.data.shard import Arrays, rows, tokens_in
from lmstream.device.device import is_out_of_memory
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate, usable_memory
from lmstream.progress import ProgressCallback

_CPU_SHARE = 0.5  # the rest of the machine needs some too
_CPU_TOKENS = 2048  # more at once is no faster on a CPU
_REHEARSED_TOKENS = 256  # keeps a CPU about as busy as a whole micro-batch does
_WARM_UP_SECONDS = 3.0  # a first pass that takes longer is hardly slowed by being first
_WORTH_COMPILING = 3e16  # operations: 100 s on an H100, of which compiling saves more than it takes


def even_micro_batch(batch_size: int, fitting: int) -> int:
    """The smallest size that needs no more micro-batches than `fitting` does."""
    parts = -(-batch_size // max(1, min(fitting, batch_size)))
    return -(-batch_size // parts)


def bytes_per_block(engine: Engine, block: Arrays, on_progress: ProgressCallback) -> int | None:
    """What one block adds to a step's memory. None if not even the measuring fits."""

    def kept(blocks: Arrays) -> int:
        return engine.activation_bytes(blocks, lambda along: on_progress("measuring a block", along))

    def measure() -> int:
        # Two lengths tell what grows with the tokens from what does not, such as the weights.
        whole = kept(block) + engine.loss_fn.temporary_bytes(engine.task.block_size)
        try:
            return whole - kept(engine.task.truncate(block, 2))
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return whole  # Funnel and Reformer take no block that short; too much is the safe side

    if (size := engine.if_it_fits(measure)) is None:
        engine.check_gpu_not_shared()  # or the micro-batch would be settled at 1 for the rest of the run
    return size


def worth_compiling(engine: Engine, blocks: int, deterministic: bool) -> bool:
    """What `train.compile=auto` becomes in a run of so many blocks."""
    length = engine.task.block_size
    operations = engine.cost.for_batch(blocks, length, blocks * length) / engine.dist.world_size
    suits = engine.fast and engine.task.fills_blocks and not deterministic  # it picks kernels by timing them
    return suits and engine.device.is_ampere_or_later and operations > _WORTH_COMPILING


def fit_micro_batch(engine: Engine, a_block: int | None, batch_size: int, optimizer: str = "adamw") -> int:
    """From sizes alone, never from timing: two equal runs must choose alike."""
    device = engine.device
    most = _CPU_TOKENS // engine.task.block_size if device.is_cpu else batch_size
    usable = device.memory() * _CPU_SHARE if device.is_cpu else usable_memory(device)
    room = usable - MemoryEstimate.of(engine, optimizer).state_bytes
    return even_micro_batch(batch_size, min(most, int(room // a_block))) if a_block else 1


def seconds_per_block(
    engine: Engine, block: Arrays, micro_batch: int, on_progress: ProgressCallback
) -> float | None:
    """Times a rehearsal that changes no weight. None if not one block fits."""
    size = (
        min(micro_batch, -(-_REHEARSED_TOKENS // tokens_in(block))) if engine.device.is_cpu else micro_batch
    )
    blocks = {name: array.repeat(size, axis=0) for name, array in block.items()}
    seconds = _rehearse(engine, blocks, "timing a step", on_progress)
    if seconds is None:
        return seconds_per_block(engine, block, size // 2, on_progress) if size > 1 else None
    if not engine.device.is_cpu or seconds < _WARM_UP_SECONDS:
        seconds = _rehearse(engine, blocks, "timing a step", on_progress) or seconds
    return seconds / size


def longest_fitting(engine: Engine, blocks: Arrays, on_progress: ProgressCallback) -> int | None:
    """Halves the block until a pass really fits."""
    length = engine.task.block_size
    while (length := length // 2) >= 2:
        if (
            _rehearse(
                engine,
                engine.task.truncate(rows(blocks, 0, 1), length),
                f"trying blocks of {length}",
                on_progress,
            )
            is not None
        ):
            return length
    return None


def _rehearse(engine: Engine, blocks: Arrays, activity: str, on_progress: ProgressCallback) -> float | None:
    def timed() -> float:
        started = time.monotonic()
        engine.dry_run(blocks, lambda along: on_progress(activity, along))
        return max(engine.dist.all_gather(time.monotonic() - started))

    return engine.if_it_fits(timed)
