"""What a step needs in memory, how many blocks fit at once, and about how long they take."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from lmstream.cluster.device import is_out_of_memory
from lmstream.stream.shard import Arrays, rows
from lmstream.tasks.engine import Engine
from lmstream.watch import Watch

_STATE_BYTES_A_PARAMETER = 16  # the weight, its gradient and AdamW's two moments
# What is left covers the allocator's waste and, on a CPU, the libraries and the rest of the machine.
_GPU_SHARE = 0.85
_CPU_SHARE = 0.5
_CPU_TOKENS = 2048  # more at once is no faster on a CPU
_LOGIT_COPIES = 2  # beside the one kept, made and dropped around the loss
_REHEARSED_TOKENS = 256  # keeps a CPU about as busy as a whole micro-batch does
_WARM_UP_SECONDS = 3.0  # a first pass that takes longer is hardly slowed by being first

Result = TypeVar("Result")


def even_micro_batch(batch_size: int, fitting: int) -> int:
    """The smallest size that needs no more micro-batches than `fitting` does."""
    parts = -(-batch_size // max(1, min(fitting, batch_size)))
    return -(-batch_size // parts)


def state_bytes(engine: Engine) -> int:
    lowered_weight = 0 if engine.device.precision == "fp32" else 2
    return engine.parameters * (_STATE_BYTES_A_PARAMETER + lowered_weight)


def bytes_a_block(engine: Engine, block: Arrays, watch: Watch) -> int | None:
    """What one block adds to a step's memory. None if not even the measuring fits."""

    def measure() -> int:
        # Two lengths tell what grows with the tokens from what does not, such as the weights.
        activations = _kept_for_backward(engine, block, watch) - _kept_for_backward(
            engine, _cut(block, 2), watch
        )
        logits = 4 * engine.task.block_size * engine.model.get_input_embeddings().weight.shape[0]
        return int(activations + _LOGIT_COPIES * logits)

    return _if_it_fits(engine, measure)


def fit_micro_batch(engine: Engine, a_block: int | None, batch_size: int) -> int:
    """From sizes alone, never from timing: two equal runs must choose alike."""
    device = engine.device
    most = _CPU_TOKENS // engine.task.block_size if device.is_cpu else batch_size
    room = device.memory() * (_CPU_SHARE if device.is_cpu else _GPU_SHARE) - state_bytes(engine)
    return even_micro_batch(batch_size, min(most, int(room // a_block))) if a_block else 1


def seconds_a_block(engine: Engine, block: Arrays, micro_batch: int, watch: Watch) -> float | None:
    """Times a rehearsal that changes no weight. None if not one block fits."""
    size = (
        min(micro_batch, -(-_REHEARSED_TOKENS // engine.task.block_size))
        if engine.device.is_cpu
        else micro_batch
    )
    blocks = {name: array.repeat(size, axis=0) for name, array in block.items()}
    seconds = _rehearse(engine, blocks, "timing a step", watch)
    if seconds is None:
        return seconds_a_block(engine, block, size // 2, watch) if size > 1 else None
    if not engine.device.is_cpu or seconds < _WARM_UP_SECONDS:
        seconds = _rehearse(engine, blocks, "timing a step", watch) or seconds
    return seconds / size


def longest_fitting(engine: Engine, blocks: Arrays, watch: Watch) -> int | None:
    """Halves the block until a pass really fits."""
    length = engine.task.block_size
    while (length := length // 2) >= 2:
        if (
            _rehearse(engine, _cut(rows(blocks, 0, 1), length), f"trying blocks of {length}", watch)
            is not None
        ):
            return length
    return None


def _rehearse(engine: Engine, blocks: Arrays, activity: str, watch: Watch) -> float | None:
    def timed() -> float:
        started = time.monotonic()
        with engine.layers.telling(lambda passes: watch(activity, min(1, passes / 2))):
            loss = engine.losses(blocks).mean() / engine.task.block_size
            loss.backward()
        engine.device.synchronize()
        return time.monotonic() - started

    return _if_it_fits(engine, timed)


def _if_it_fits(engine: Engine, work: Callable[[], Result]) -> Result | None:
    engine.set_training(True)
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        engine.model.zero_grad()
    gc.collect()
    engine.device.release()
    return None


def _cut(blocks: Arrays, length: int) -> Arrays:
    return {name: array[:, :length] if array.ndim == 2 else array for name, array in blocks.items()}


def _kept_for_backward(engine: Engine, block: Arrays, watch: Watch) -> int:
    """The bytes that a forward pass would keep. Nothing is really kept."""
    sizes: list[int] = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), _never),
        engine.layers.telling(lambda passes: watch("measuring a block", min(1, passes))),
    ):
        engine.losses(block)
    return sum(sizes)


def _never(_: object) -> torch.Tensor:
    raise AssertionError("the measured pass has no backward pass")
