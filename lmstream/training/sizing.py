"""How many blocks fit the device at once, and about how long a step takes."""

import time

import torch

from lmstream.stream.shard import Arrays, rows
from lmstream.tasks.engine import Engine
from lmstream.watch import Watch

_STATE_BYTES_A_PARAMETER = 16  # the weight, its gradient and AdamW's two moments
# What is left covers the allocator's waste and, on a CPU, the rest of the machine.
_GPU_SHARE = 0.85
_CPU_SHARE = 0.5
_CPU_TOKENS = 2048  # more at once is no faster on a CPU
_LOGIT_COPIES = 2  # beside the one kept, made and dropped around the loss
_REHEARSED_TOKENS = 256  # keeps a CPU about as busy as a whole micro-batch does
_WARM_UP_SECONDS = 3.0  # a first pass that takes longer is hardly slowed by being first


def even_micro_batch(batch_size: int, fitting: int) -> int:
    """The smallest size that needs no more micro-batches than `fitting` does."""
    parts = -(-batch_size // max(1, min(fitting, batch_size)))
    return -(-batch_size // parts)


def fit_micro_batch(engine: Engine, block: Arrays, batch_size: int, watch: Watch) -> int:
    """From sizes alone, never from timing: two equal runs must choose alike."""
    device = engine.device
    most = min(batch_size, _CPU_TOKENS // engine.task.block_size) if device.is_cpu else batch_size
    if most <= 1:
        return 1
    # Two lengths tell what grows with the tokens from what does not, such as the weights.
    stub = {name: array[:, :2] if array.ndim == 2 else array for name, array in block.items()}
    activations = sum(_kept_for_backward(engine, block, watch)) - sum(_kept_for_backward(engine, stub, watch))
    logits = 4 * engine.task.block_size * engine.model.get_input_embeddings().weight.shape[0]
    a_block = activations + _LOGIT_COPIES * logits
    lowered_weights = 0 if device.precision == "fp32" else 2 * engine.parameters
    fixed = engine.parameters * _STATE_BYTES_A_PARAMETER + lowered_weights
    room = device.memory() * (_CPU_SHARE if device.is_cpu else _GPU_SHARE) - fixed
    return even_micro_batch(batch_size, min(most, int(room // max(1, a_block))))


def seconds_a_block(engine: Engine, block: Arrays, micro_batch: int, watch: Watch) -> float:
    """Times a rehearsal that changes no weight."""
    enough = -(-_REHEARSED_TOKENS // engine.task.block_size)
    size = min(micro_batch, enough) if engine.device.is_cpu else micro_batch
    blocks = {name: array.repeat(size, axis=0) for name, array in rows(block, 0, 1).items()}
    engine.set_training(True)
    for _ in range(2):
        started = time.monotonic()
        with engine.layers.telling(lambda passes: watch("timing a step", min(1, passes / 2))):
            loss = engine.losses(blocks).mean() / engine.task.block_size
            loss.backward()
        loss.item()  # waits for the device
        seconds = time.monotonic() - started
        engine.model.zero_grad()
        if engine.device.is_cpu and seconds > _WARM_UP_SECONDS:
            break
    return seconds / size


def _kept_for_backward(engine: Engine, block: Arrays, watch: Watch) -> list[int]:
    """The size of each tensor that a forward pass would keep. Nothing is really kept."""
    sizes: list[int] = []
    engine.set_training(True)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), _never),
        engine.layers.telling(lambda passes: watch("sizing the micro-batch", min(1, passes))),
    ):
        engine.losses(block)
    return sizes


def _never(_: object) -> torch.Tensor:
    raise AssertionError("the measured pass has no backward pass")
