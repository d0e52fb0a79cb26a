"""Measures a block's memory and time, and picks the `auto` settings that depend on the hardware."""

import time
from collections.abc import Callable, Collection
from functools import partial

from lmstream.base.config import dotted
from lmstream.base.config.dotted import Settings
from lmstream.base.config.resolved import SizedTrain
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.progress import ProgressCallback
from lmstream.data.shard import Arrays, rows, tokens_in
from lmstream.engine.device.device import Device, is_out_of_memory
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.devices import choose_device
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate, usable_memory
from lmstream.engine.tasks.build import task_kind
from lmstream.engine.tasks.isolation import OneTextPerRow

_CPU_SHARE = 0.5  # the rest of the machine needs some too
_CPU_TOKENS = 2048  # more at once is no faster on a CPU
_TIMED_TOKENS = 256  # keeps a CPU about as busy as a whole micro-batch does
_WARM_UP_SECONDS = 3.0  # if the first pass takes longer than this, warming up hardly matters
_WORTH_COMPILING = 3e16  # FLOPs, or 100 s on an H100; from here on, compiling saves more than it costs
_CPU_EVAL_BLOCKS = 32
_GPU_EVAL_BLOCKS = 256


def outdated_settings(
    config: Config,
    automatic: Collection[str],
    changed: Collection[str],
    hardware: str | None,
    dist: DistContext,
) -> Settings:
    """Sets back to `auto` the values that were picked for other `hardware`, or for another need of memory."""
    device = choose_device("auto" if "train.device" in automatic else config.train.device, "auto", dist)
    stale = []
    if device.hardware != hardware or "train.device" in changed:
        stale = dotted.keys_with(Trait.HARDWARE)
    elif set(changed) & set(dotted.keys_with(Trait.MEMORY)):
        stale = ["train.micro_batch", "train.parallel"]
    if {"lora.base", "train.weights"} & set(changed):  # weights in half precision set the precision too
        stale = [*stale, "train.precision"]
    if {"train.precision", "train.fast_path", "train.compile", "lora.base", "train.weights"} & set(changed):
        stale = [*stale, "train.cpu_kernels"]
    # Whether compiling pays depends on the run's length, and on a compiler that may be newly installed.
    return {key: "auto" for key in [*stale, "train.compile", "lora.base"] if key in automatic}


def precision_for(config: Config, automatic: Collection[str], warn: Callable[[str], None]) -> str:
    """`train.precision`, except that weights in half precision always compute in their own dtype."""
    key, dtype = (
        ("lora.base", config.lora.base) if config.lora.rank else ("train.weights", config.train.weights)
    )
    if dtype not in ("bf16", "fp16"):
        return config.train.precision
    if config.train.precision not in ("auto", dtype) and "train.precision" not in automatic:
        warn(f"train.precision={config.train.precision} has no effect: {key}={dtype} computes in {dtype}")
    return dtype


def device_settings(config: Config, device: Device) -> Settings:
    """The device, the precision, the processes, and the sizes of the batch and the evaluation set."""
    scale = task_kind(config.task).objective.eval_scale
    blocks = (_CPU_EVAL_BLOCKS if device.is_cpu else _GPU_EVAL_BLOCKS) * scale
    base = device.precision if config.lora.rank and config.lora.base == "auto" else config.lora.base
    return {
        "lora.base": base,
        "train.batch_size": config.train.batch_size_on(device.processes),
        "train.device": device.name,
        "train.precision": device.precision,
        "train.processes": device.processes,
        "eval.blocks": blocks if config.eval.blocks == "auto" else config.eval.blocks,
    }


def precision_settings(config: Config, device: Device) -> Settings:
    """What differs from `device_settings` after a TooCoarseError."""
    keys = {"train.precision": config.train.precision, "lora.base": config.lora.base}
    return {key: device.precision for key, value in keys.items() if value == "bf16" and device.is_auto}


def step_settings(settings: SizedTrain, engine: Engine, steps: int, block_bytes: int | None) -> Settings:
    """The micro-batch, compiling and the parallel strategy, for a run of `steps` steps."""
    picked: Settings = {}
    if settings.micro_batch == "auto":
        local_batch = -(-settings.batch_size // engine.dist.world_size)
        picked["train.micro_batch"] = fit_micro_batch(engine, block_bytes, local_batch, settings.optimizer)
    if settings.compile == "auto":
        pays = worth_compiling(engine, steps * settings.batch_size, settings.deterministic)
        picked["train.compile"] = engine.dist.broadcast(pays)
    if engine.cpu_kernels.backends is not None and picked.get("train.compile", settings.compile) is False:
        picked["train.cpu_kernels"] = engine.cpu_kernels.backends
    if engine.dist.world_size > 1:
        picked["train.parallel"] = engine.parallel.name
    return picked


def even_micro_batch(batch_size: int, fitting: int) -> int:
    """The smallest micro-batch size that needs no more passes than a size of `fitting` does."""
    parts = -(-batch_size // max(1, min(fitting, batch_size)))
    return -(-batch_size // parts)


def bytes_per_block(engine: Engine, block: Arrays, on_progress: ProgressCallback) -> int | None:
    """The memory that one block adds to a step. Returns None if even measuring it runs out of memory."""

    def saved(blocks: Arrays) -> int:
        return engine.activation_bytes(blocks, partial(on_progress, "measuring a block"))

    def measure() -> int:
        # Subtracting a block of two tokens removes what does not grow with the tokens, such as the weights.
        whole = saved(block) + engine.loss_fn.temporary_bytes(engine.task.block_size)
        try:
            return whole - saved(engine.objective.truncate(block, 2))
        except (RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return whole  # Funnel and Reformer refuse so short a block; overestimating is safe

    if (size := engine.run_unless_oom(measure)) is None:
        engine.check_gpu_not_shared()  # otherwise the micro-batch would stay 1 for the rest of the run
    return size


def worth_compiling(engine: Engine, blocks: int, deterministic: bool) -> bool:
    """Decides `train.compile=auto` for a run of so many blocks."""
    length = engine.task.block_size
    operations = engine.cost.for_batch(blocks, length, blocks * length) / engine.dist.world_size
    suits = engine.fast and engine.objective.fills_blocks and not deterministic  # compiling times its kernels
    unpacked = isinstance(engine.loss_fn, OneTextPerRow)  # padding to a few shapes would undo the gain
    return suits and not unpacked and engine.device.is_ampere_or_later and operations > _WORTH_COMPILING


def fit_micro_batch(
    engine: Engine, block_bytes: int | None, batch_size: int, optimizer: str = "adamw"
) -> int:
    """Decides `train.micro_batch=auto`. It uses sizes and never timing, so equal runs choose alike."""
    device = engine.device
    most = _CPU_TOKENS // engine.task.block_size if device.is_cpu else batch_size
    usable = device.memory() * _CPU_SHARE if device.is_cpu else usable_memory(device)
    room = usable - MemoryEstimate.of(engine, optimizer).state_bytes
    return even_micro_batch(batch_size, min(most, int(room // block_bytes))) if block_bytes else 1


def seconds_per_block(
    engine: Engine, block: Arrays, micro_batch: int, on_progress: ProgressCallback
) -> float | None:
    """Times a forward and backward pass that changes no weight. Returns None if not one block fits."""
    size = min(micro_batch, -(-_TIMED_TOKENS // tokens_in(block))) if engine.device.is_cpu else micro_batch
    blocks = {name: array.repeat(size, axis=0) for name, array in block.items()}
    seconds = _time_dry_run(engine, blocks, "timing a step", on_progress)
    if seconds is None:
        return seconds_per_block(engine, block, size // 2, on_progress) if size > 1 else None
    if not engine.device.is_cpu or seconds < _WARM_UP_SECONDS:
        seconds = _time_dry_run(engine, blocks, "timing a step", on_progress) or seconds
    return seconds / size


def longest_fitting(engine: Engine, blocks: Arrays, on_progress: ProgressCallback) -> int | None:
    """Halves the block size until a pass fits in memory, and returns that size."""
    length = engine.task.block_size
    while (length := length // 2) >= 2:
        block = engine.objective.truncate(rows(blocks, 0, 1), length)
        if _time_dry_run(engine, block, f"trying blocks of {length}", on_progress) is not None:
            return length
    return None


def _time_dry_run(
    engine: Engine, blocks: Arrays, activity: str, on_progress: ProgressCallback
) -> float | None:
    def timed() -> float:
        started = time.monotonic()
        engine.dry_run(blocks, partial(on_progress, activity))
        return max(engine.dist.all_gather(time.monotonic() - started))

    return engine.run_unless_oom(timed)
