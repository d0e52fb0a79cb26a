"""What a run will need in memory, disk and time, and what is worrying about that."""

from dataclasses import dataclass, replace
from typing import Self

from lmstream.checkpoint.contents import checkpoint_bytes
from lmstream.checkpoint.store import Retention
from lmstream.config.schema import Config, TrainSettings, resolved_int
from lmstream.data.cache import open_cache
from lmstream.data.loader import DataLoader, Position
from lmstream.data.shard import Arrays, rows, tokens_in, typical_block
from lmstream.engine import sizing
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.progress import ProgressCallback
from lmstream.tasks.task import Task
from lmstream.training import schedule

_FORWARD_SHARE = 1 / 3  # of a training pass
_SAVE_BYTES_A_SECOND = 300e6  # written, checksummed and synced, on an ordinary disk
_SAVE_OVERHEAD_SECONDS = 0.05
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

    steps: int
    batch_size: int
    epoch_blocks: int
    evaluation_blocks: int
    sample: Arrays  # some of the next blocks

    @classmethod
    def of(
        cls,
        settings: TrainSettings,
        task: Task,
        loader: DataLoader,
        position: Position,
        evaluation_blocks: int,
    ) -> Self:
        epoch_blocks = loader.blocks_per_epoch(position)
        sample = task.augment(loader.batch_at(position, _SAMPLED_BLOCKS).arrays)
        steps = schedule.expected_steps(settings, epoch_blocks, task.block_size)
        return cls(steps, settings.batch_size, epoch_blocks, evaluation_blocks, sample)

    def longest_block(self, task: Task) -> Arrays:
        """The block that a step is sized for: if blocks are padded, the longest must fit."""
        return task.worst_case_blocks(rows(self.sample, 0, 1))

    def timed(
        self, estimate: RunEstimate, engine: Engine, micro_batch: int, on_progress: ProgressCallback
    ) -> RunEstimate:
        """With the times of a rehearsal in one process. Of padded blocks, the usual one takes the time."""
        size = min(micro_batch, self.batch_size)
        return self._timed(
            estimate, sizing.seconds_per_block(engine, typical_block(self.sample), size, on_progress)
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


def measure_block(engine: Engine, workload: Workload, on_progress: ProgressCallback) -> int | None:
    """The memory that one block adds to a step, as rank 0 finds it. It takes a forward pass."""
    return engine.dist.broadcast(
        sizing.bytes_per_block(engine, workload.longest_block(engine.task), on_progress)
    )


def estimate_run(config: Config, engine: Engine, workload: Workload, block_bytes: int | None) -> RunEstimate:
    """Estimates memory and disk. `Workload.timed` or `Workload.at_speed` then adds the times."""
    settings, saving, steps = config.train, config.checkpoint, workload.steps
    micro_batch = min(resolved_int(settings.micro_batch), -(-settings.batch_size // engine.dist.world_size))
    checkpoint, memory = (
        checkpoint_bytes(engine, settings.optimizer),
        MemoryEstimate.of(engine, settings.optimizer),
    )
    milestones = Retention(saving.keep, saving.milestones).milestones_within(steps)
    models = 4 * memory.weights * (2 if config.lora.rank else 1)  # the finished model, and LoRA's base
    blocks_read = min(workload.epoch_blocks, (steps + 1) * settings.batch_size)
    stored_block = sum(array.nbytes for array in workload.longest_block(engine.task).values())
    return RunEstimate(
        steps=steps,
        step_seconds=None,
        epoch_seconds=None,
        evaluation_seconds=None,
        save_seconds=_SAVE_OVERHEAD_SECONDS + checkpoint / _SAVE_BYTES_A_SECOND,
        state_bytes=memory.state_bytes,
        memory_bytes=block_bytes and memory.state_bytes + block_bytes * micro_batch,
        device_bytes=engine.device.memory(),
        checkpoint_bytes=checkpoint,
        run_bytes=checkpoint * (saving.keep + milestones + _BESIDE_THE_NEWEST) + models,
        cache_bytes=min(open_cache(config.data).limit, blocks_read * stored_block),
    )
