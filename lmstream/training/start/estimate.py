"""Measures a run's workload, to pick its last `auto` settings and to estimate its memory, disk and time."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial

from lmstream.base.config.resolved import Resolved, SizedConfig
from lmstream.base.errors import LmstreamError
from lmstream.base.progress import ProgressCallback
from lmstream.data.cache import open_cache
from lmstream.data.loader import DataLoader, Position
from lmstream.data.shard import Arrays, rows, tokens_in, typical_block
from lmstream.data.source import NoTextLeftError
from lmstream.engine import sizing
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.engine.model.weights import stored_itemsize
from lmstream.engine.planning.run_size import run_bytes
from lmstream.training.checkpoint.contents import checkpoint_bytes
from lmstream.training.loop import schedule
from lmstream.training.loop.optimizer import Optimizer
from lmstream.training.start.default_rate import rate_settings

_FORWARD_SHARE = 1 / 3  # of the time of a forward and backward pass
_SAVE_BYTES_A_SECOND = 300e6  # written, checksummed and synced, on an ordinary disk
_SAVE_OVERHEAD_SECONDS = 0.05
_SAMPLED_BLOCKS = 32


@dataclass(frozen=True, kw_only=True)
class RunEstimate:
    """The needs of a run. `lmstream check --json` prints these fields."""

    steps: int | None  # None for an endless run
    step_seconds: float | None = None  # None until a step has been timed, and if not one block fits
    epoch_seconds: float | None = None
    evaluation_seconds: float | None = None
    save_seconds: float
    state_bytes: int
    memory_bytes: int | None  # None if it was not measured
    device_bytes: int
    checkpoint_bytes: int
    run_bytes: int
    cache_bytes: int

    def seconds_left(self, fraction_done: float) -> float | None:
        return self.step_seconds and self.steps and self.step_seconds * self.steps * (1 - fraction_done)


class Workload:
    """How many steps and blocks a run has, with a sample of its blocks from `position` on."""

    def __init__(self, config: SizedConfig, engine: Engine, loader: DataLoader, position: Position) -> None:
        self._config = config
        self._engine = engine
        self._batch_size = config.train.batch_size
        self._epoch_blocks = loader.blocks_per_epoch(position)
        if not loader.replay:  # a dry run writes no pool
            self._epoch_blocks = round(self._epoch_blocks / (1 - config.data.replay_share))
        try:
            self._blocks: Arrays | None = engine.objective.augment(
                loader.batch_at(position, _SAMPLED_BLOCKS).arrays
            )
        except NoTextLeftError:
            if not config.data.follow:
                raise
            self._blocks = None  # the run will wait for text
        self._planned_steps = schedule.expected_steps(config, self._epoch_blocks, engine.task.block_size)
        # Choices that depend on the run's length take an endless run to be one epoch long.
        self.steps = self._planned_steps or -(-self._epoch_blocks // self._batch_size)

    @property
    def _sample(self) -> Arrays:
        if self._blocks is None:
            raise LmstreamError(
                "the run must measure a block's memory again, and data.train has no text left",
                "start again when a file has arrived, or set train.micro_batch",
            )
        return self._blocks

    @cached_property
    def _longest(self) -> Arrays:
        return self._engine.objective.worst_case_blocks(rows(self._sample, 0, 1))

    def measure_block(self, on_progress: ProgressCallback) -> int | None:
        """The memory that the longest block adds to a step, as rank 0 finds it. It takes a forward pass."""
        return self._engine.dist.broadcast(sizing.bytes_per_block(self._engine, self._longest, on_progress))

    def time_block(self, micro_batch: int, on_progress: ProgressCallback) -> float | None:
        """The seconds that a typical block takes, in a dry run in this process."""
        block, size = typical_block(self._sample), min(micro_batch, self._batch_size)
        return sizing.seconds_per_block(self._engine, block, size, on_progress)

    def time_offloaded_block(self, config: Resolved, on_progress: ProgressCallback) -> float | None:
        """Like `time_block`, with the copies of the gradients and the block's share of the CPU's update.

        It takes the main memory that the run will. A rate of 0 leaves the weights as they are.
        """
        engine, block = self._engine, typical_block(self._sample)
        show = partial(on_progress, "timing the update")
        optimizer = Optimizer(engine, config.train)
        optimizer.allocate_state()

        def time_update() -> float:
            engine.forward_backward(block, micro_batch=1, factor=0.0, seed_of=lambda _: 0, show=show)
            engine.device.synchronize()
            started = time.monotonic()
            optimizer.step(lr=0.0, weight_decay=0.0, clip_norm=None, norm=0.0, skip=False, seed=0)
            engine.device.synchronize()
            return time.monotonic() - started

        update = engine.run_unless_oom(lambda: min(time_update(), time_update()))  # the first is slower
        passes = self.time_block(config.train.micro_batch, on_progress)
        return None if update is None or passes is None else passes + update / self._batch_size

    @property
    def tokens_per_block(self) -> float:
        if self._blocks is None:
            return self._engine.task.block_size
        return tokens_in(self._sample) / len(self._sample["tokens"])

    def resolve(self, block_bytes: int | None) -> Resolved:
        """Picks the last `auto` settings: those that depend on the size of the model and of the run."""
        config = self._config
        picked = sizing.step_settings(config.train, self._engine, self.steps, block_bytes)
        picked |= rate_settings(config, self._engine.parameters, self._engine.weight_rms)
        picked |= schedule.warmup_settings(config.train, self.steps)
        return Resolved.of(config, picked)

    def estimate(self, config: Resolved, block_bytes: int | None) -> RunEstimate:
        """Estimates memory and disk. `with_times` then adds the times."""
        engine, settings = self._engine, config.train
        micro_batch = min(settings.micro_batch, -(-self._batch_size // engine.dist.world_size))
        memory = MemoryEstimate.of(engine, settings.optimizer)
        checkpoint = checkpoint_bytes(engine, memory)
        model_bytes = (memory.weights + memory.carried) * stored_itemsize(engine.task.spec.config)
        blocks_read = min(self._epoch_blocks, (self.steps + 1) * self._batch_size)
        stored_block = sum(array.nbytes for array in self._longest.values()) if self._blocks else 0
        return RunEstimate(
            steps=self._planned_steps,
            save_seconds=_SAVE_OVERHEAD_SECONDS + checkpoint / _SAVE_BYTES_A_SECOND,
            state_bytes=memory.state_bytes,
            memory_bytes=block_bytes and memory.state_bytes + block_bytes * micro_batch,
            device_bytes=engine.device.memory(),
            checkpoint_bytes=checkpoint,
            run_bytes=run_bytes(config, self.steps, checkpoint, model_bytes),
            cache_bytes=min(open_cache(config.data).limit, blocks_read * stored_block),
        )

    def with_times(self, estimate: RunEstimate, block_seconds: float | None, eval_blocks: int) -> RunEstimate:
        return replace(
            estimate,
            step_seconds=block_seconds and block_seconds * self._batch_size,
            epoch_seconds=block_seconds and block_seconds * self._epoch_blocks,
            evaluation_seconds=block_seconds and block_seconds * _FORWARD_SHARE * eval_blocks,
        )
