"""Recovers from running out of memory, by changing the settings in the journal so that the step fits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.values import duration_seconds
from lmstream.base.errors import DoesNotFitError, PassFailedError
from lmstream.base.formats import SeedTag
from lmstream.data.loader import Batch
from lmstream.engine import sizing
from lmstream.engine.device.device import SharedGpuError
from lmstream.engine.engine import Engine
from lmstream.engine.memory import USE_LESS_MEMORY, MemoryEstimate
from lmstream.engine.model.compilation import CompileError
from lmstream.run.events import OutOfMemory, SettingsChanged
from lmstream.run.journal import Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training.checkpoint.checkpointer import Checkpointer
from lmstream.training.loop.state import TrainState

_POLL_SECONDS = 0.2


@dataclass
class OomRetry:
    """Halves the micro-batch, checkpoints the activations, offloads them, and then waits or gives up."""

    state: TrainState
    engine: Engine
    journal: Journal
    reporter: StatusReporter
    checkpointer: Checkpointer
    _compile_failure: str | None = None

    @contextmanager
    def catching_compile_errors(self) -> Iterator[None]:
        """Under train.compile=auto, a step that fails to compile is retried without compiling."""
        try:
            yield
        except CompileError as error:
            if "train.compile" not in self.journal.automatic:
                raise
            self._compile_failure = error.advice
            raise PassFailedError(error.advice) from None

    def prepare_retry(self, batch: Batch, started: float) -> None:
        """Changes something after a step's passes have failed, or raises if nothing is left to change."""
        engine = self.engine
        held = engine.held_at_failure()
        if failure := next(filter(None, engine.dist.all_gather(self._compile_failure)), None):
            self._compile_failure = None
            self.journal.append(SettingsChanged(step=self.state.step, settings={"train.compile": False}))
            self.reporter.warn(failure, topic="train.compile")
        # A background save holds memory only briefly, and its timing must not change the micro-batch.
        elif not engine.dist.any(self.checkpointer.wait()):
            self._use_less_memory(batch, held, started)

    def change_setting(self, key: str, value: Any, held: int = 0) -> None:
        """Journals the change. If other programs have `held` GPU memory, it lasts only while they do."""
        step = self.state.step
        former = dotted.settings_of(self.journal.config_after(step))[key] if held else None
        self.journal.append(OutOfMemory(step=step, settings={key: value}, former=former))
        until = f" while other programs hold {phrases.size(held)} of the GPU" if held else ""
        self.reporter.warn(
            f"out of memory after step {step:,}: going on with {key}={dotted.shown(value)}{until}", topic=key
        )

    def restore_settings(self) -> None:
        """Undoes the changes that were made for other programs, once those have left the GPU."""
        step = self.state.step
        if (former := self.journal.lowered_for_others(step)) and not self.engine.held_by_others():
            self.journal.append(SettingsChanged(step=step, settings=former))
            for key, value in former.items():
                self.reporter.set_warning(key, None)
                self.reporter.info(f"after step {step:,}, the GPU is free again: {key}={dotted.shown(value)}")

    def _use_less_memory(self, batch: Batch, held: int, started: float) -> None:
        settings, engine = self.state.settings, self.engine
        micro_batch = min(settings.micro_batch, -(-len(batch.blocks) // engine.dist.world_size))
        if micro_batch > 1:
            return self.change_setting("train.micro_batch", micro_batch // 2, held)
        is_offloading = "activations" in settings.offload and engine.can_offload_activations
        if engine.can_checkpoint_activations and not (settings.activation_checkpointing or is_offloading):
            return self.change_setting("train.activation_checkpointing", True, held)
        if engine.can_offload_activations and not is_offloading:
            return self.change_setting("train.offload", [*settings.offload, "activations"], held)
        if held:
            return self._wait_for_memory(held, started, duration_seconds(settings.stall_after))
        blocks = engine.objective.augment(batch.arrays, self.state.seeds(SeedTag.AUGMENT, batch))
        length = sizing.longest_fitting(engine, blocks, self.reporter.progress)
        memory, device = MemoryEstimate.of(engine, settings.optimizer), engine.device
        remedies = [
            f"a new run with data.block_size={length} would fit, or resume with more memory"
            if length
            else USE_LESS_MEMORY
        ]
        # The run does not turn this on itself: it takes most of a machine, and rounds the passes otherwise.
        is_one_gpu = device.torch_device.type == "cuda" and engine.dist.world_size == 1
        if is_one_gpu and not (engine.weights.lora or engine.weights.masters):
            offload = ",".join([*settings.offload, "optimizer"])
            remedies.append(f"train.offload=[{offload}] moves the gradients and that state to main memory")
        raise DoesNotFitError(
            f"out of memory on {device.torch_device}, even for a block of {engine.task.block_size:,} tokens",
            f"the weights, gradients and optimizer state alone take {phrases.size(memory.state_bytes)}",
            *remedies,
        )

    def _wait_for_memory(self, held: int, started: float, timeout: float) -> None:
        """Returns once other programs hold less. After `timeout` it raises, so the run saves and exits 1."""
        engine, reporter = self.engine, self.reporter
        reporter.set_warning("crowded", f"waiting for other programs to free {phrases.size(held)} of the GPU")
        try:
            while (waited := (engine.dist.clock() - started) / timeout) < 1:
                reporter.progress("waiting for GPU memory", waited)
                time.sleep(_POLL_SECONDS)
                if engine.held_by_others() < held:
                    return
        finally:
            reporter.set_warning("crowded", None)
        raise SharedGpuError(engine.device.torch_device, held)
