"""What a run will need in memory, disk and time, and what is worrying about that."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from lmstream import disk, phrases
from lmstream.checkpoint.store import Retention
from lmstream.checkpoint.writer import checkpoint_bytes
from lmstream.config import dotted
from lmstream.config.schema import Cadence, Config, resolved_int
from lmstream.config.values import duration_seconds
from lmstream.data.cache import open_cache
from lmstream.data.loader import DataLoader, Position
from lmstream.data.shard import Arrays, rows, tokens_in, usual_row
from lmstream.engine import sizing
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.progress import ProgressCallback
from lmstream.tasks.task import Task
from lmstream.training import schedule

_FORWARD_SHARE = 1 / 3  # of a training pass
_SAVE_BYTES_A_SECOND = 300e6  # written, checksummed and synced, on an ordinary disk
_SAVE_OVERHEAD_SECONDS = 0.05
_TOO_MUCH_TIME = 0.2
_SAMPLED_BLOCKS = 32
_BESIDE_THE_NEWEST = 2  # the best, and the one being written


@dataclass(frozen=True)
class RunEstimate:
    steps: int
    step_seconds: float | None  # None until a step has been timed, and if not one block fits
    epoch_seconds: float | None
    evaluation_seconds: float | None
    save_seconds: float
    state_bytes: int
    memory_bytes: int | None  # None where it was not measured
    device_bytes: int
    checkpoint_bytes: int
    run_bytes: int
    cache_bytes: int


@dataclass(frozen=True)
class Workload:
    """The blocks that a run will go through, which turn a speed into times."""

    batch_size: int
    epoch_blocks: int
    evaluation_blocks: int
    sample: Arrays  # some of the next blocks

    @classmethod
    def of(
        cls, config: Config, task: Task, loader: DataLoader, position: Position, evaluation_blocks: int
    ) -> Self:
        epoch_blocks = loader.blocks_per_epoch(position)
        sample = task.augment(loader.batch_at(position, _SAMPLED_BLOCKS).arrays)
        return cls(config.train.batch_size, epoch_blocks, evaluation_blocks, sample)

    def rehearsed(
        self, estimate: RunEstimate, engine: Engine, micro_batch: int, on_progress: ProgressCallback
    ) -> RunEstimate:
        """With the times of a rehearsal in one process. Of padded blocks, the usual one takes the time."""
        size = min(micro_batch, self.batch_size)
        return self._timed(
            estimate, sizing.seconds_per_block(engine, usual_row(self.sample), size, on_progress)
        )

    def at_speed(self, estimate: RunEstimate, tokens_per_second: float) -> RunEstimate:
        return self._timed(estimate, tokens_in(self.sample) / len(self.sample["tokens"]) / tokens_per_second)

    def _timed(self, estimate: RunEstimate, a_block: float | None) -> RunEstimate:
        return replace(
            estimate,
            step_seconds=a_block and a_block * self.batch_size,
            epoch_seconds=a_block and a_block * self.epoch_blocks,
            evaluation_seconds=a_block and a_block * _FORWARD_SHARE * self.evaluation_blocks,
        )


def size_up(
    config: Config, engine: Engine, workload: Workload, on_progress: ProgressCallback, measure: bool = False
) -> tuple[Config, RunEstimate]:
    """Settles what depends on the run's size, and times nothing.

    A block's memory takes a forward pass to find, so that is done only for an automatic micro-batch, or
    if asked to `measure`.
    """
    settings, block_size, blocks = config.train, engine.task.block_size, workload.epoch_blocks
    block = engine.task.longest(rows(workload.sample, 0, 1))  # of padded blocks, the longest must fit
    steps = schedule.expected_steps(settings, blocks, block_size)
    a_block = engine.dist.broadcast(
        sizing.bytes_per_block(engine, block, on_progress)
        if settings.micro_batch == "auto" or measure
        else None
    )
    share = -(-settings.batch_size // engine.dist.world_size)
    settling: dotted.Settings = {}
    if settings.warmup_steps == "auto":
        settling["train.warmup_steps"] = schedule.automatic_warmup(steps)
    if settings.micro_batch == "auto":
        settling["train.micro_batch"] = sizing.fit_micro_batch(engine, a_block, share, settings.optimizer)
    if settings.compile == "auto":
        settling["train.compile"] = engine.dist.broadcast(
            sizing.worth_compiling(engine, steps * settings.batch_size, settings.deterministic)
        )
    if engine.dist.world_size > 1:
        settling["train.parallel"] = engine.parallel.name
    config = dotted.with_changes(config, settling)
    micro_batch = min(resolved_int(config.train.micro_batch), share)
    checkpoint, footprint = (
        checkpoint_bytes(engine, settings.optimizer),
        MemoryEstimate.of(engine, settings.optimizer),
    )
    milestones = Retention(config.checkpoint.keep, config.checkpoint.milestones).milestones_within(steps)
    models = 4 * footprint.weights * (2 if config.lora.rank else 1)  # the finished one, and LoRA's base
    blocks_read = min(blocks, (steps + 1) * settings.batch_size)
    return config, RunEstimate(
        steps=steps,
        step_seconds=None,
        epoch_seconds=None,
        evaluation_seconds=None,
        save_seconds=_SAVE_OVERHEAD_SECONDS + checkpoint / _SAVE_BYTES_A_SECOND,
        state_bytes=footprint.state_bytes,
        memory_bytes=a_block and footprint.state_bytes + a_block * micro_batch,
        device_bytes=engine.device.memory(),
        checkpoint_bytes=checkpoint,
        run_bytes=checkpoint * (config.checkpoint.keep + milestones + _BESIDE_THE_NEWEST) + models,
        cache_bytes=min(
            open_cache(config.data).limit, blocks_read * sum(array.nbytes for array in block.values())
        ),
    )


def time_share(every: Cadence, work_seconds: float, step_seconds: float) -> float:
    """The share of the time that a cadence gives to its work; 0 for those that space themselves."""
    if every in ("auto", "off"):
        return 0.0
    steps = every if isinstance(every, int) else math.ceil(duration_seconds(every) / step_seconds)
    return work_seconds / (work_seconds + steps * step_seconds)


def obstacles(config: Config, engine: Engine, estimate: RunEstimate, processes: int = 1) -> list[str]:
    """What will end the run, unless it changes. The engine may stand for one of several `processes`."""
    found, settings = [], config.train
    footprint = MemoryEstimate.of(engine, settings.optimizer)
    if processes > 1 and settings.parallel != "ddp" and settings.optimizer == "adamw":
        footprint = min(footprint, replace(footprint, shards=processes), key=lambda each: each.state_bytes)
    if footprint.state_bytes > estimate.device_bytes:
        when = " at the last stage of unfreezing" if config.unfreeze.at is not None else ""
        need = (
            f"weights, gradients and optimizer state need {phrases.size(footprint.state_bytes)}{when}, and"
            f" {settings.device} has {phrases.size(estimate.device_bytes)}"
        )
        found.append(f"{need}: {'; '.join(footprint.remedies(engine.device))}")
    if (free := disk.free_bytes(Path(config.run))) < estimate.checkpoint_bytes:
        found.append(
            f"a checkpoint needs {phrases.size(estimate.checkpoint_bytes)}, and {config.run} has"
            f" {phrases.size(free)} free: make room, or set `run` to another disk"
        )
    return found


def worries(config: Config, estimate: RunEstimate, stored_checkpoints: int) -> list[str]:
    found = []
    if estimate.memory_bytes and estimate.state_bytes <= estimate.device_bytes < estimate.memory_bytes:
        found.append(
            f"a step needs about {phrases.size(estimate.memory_bytes)}, and will be split further to fit"
        )
    run, cache = Path(config.run), open_cache(config.data).folder
    to_come = estimate.run_bytes - stored_checkpoints * estimate.checkpoint_bytes
    for path, needed, remedy in [
        (run, to_come, "lower checkpoint.keep or checkpoint.milestones"),
        (cache, estimate.cache_bytes, "lower data.cache_size, or move data.cache"),
    ]:
        if needed > (free := disk.free_bytes(path)):
            found.append(
                f"{path} may grow by {phrases.size(needed)}, and has {phrases.size(free)} free: {remedy}"
            )
    return found


def costly_cadences(config: Config, estimate: RunEstimate) -> list[str]:
    found = []
    for key, every, seconds, doing in [
        ("eval.every", config.eval.every, estimate.evaluation_seconds, "evaluating"),
        ("checkpoint.every", config.checkpoint.every, estimate.save_seconds, "saving"),
    ]:
        if seconds and estimate.step_seconds:
            share = time_share(every, seconds, estimate.step_seconds)
            if share > _TOO_MUCH_TIME:
                better = math.ceil(20 * seconds / estimate.step_seconds)
                found.append(
                    f"{key}={every} spends about {share:.0%} of the time {doing}: {key}={better} spends 5%"
                )
    return found
