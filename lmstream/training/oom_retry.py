"""When memory runs out: the same work in smaller parts, remembered in the journal."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from lmstream import phrases
from lmstream.checkpoint.checkpointer import Checkpointer
from lmstream.config import dotted
from lmstream.config.schema import resolved_int
from lmstream.config.values import duration_seconds
from lmstream.data.loader import Batch
from lmstream.device.device import SharedGpuError
from lmstream.engine import sizing
from lmstream.engine.engine import Engine
from lmstream.engine.memory import MemoryEstimate
from lmstream.errors import InputError, PassFailedError
from lmstream.model.compilation import CompileError
from lmstream.run.journal import Entry, Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training.state import Share, TrainState

_POLL_SECONDS = 0.2


def settings_to_restore(entries: Sequence[Entry], step: int) -> dotted.Settings:
    """The former values of settings that are lowered only while another program is on the GPU."""
    former: dotted.Settings = {}
    replayed = set()  # a resumed run takes these steps again, and the journal says what they used
    for entry in entries:
        for key in entry.get("settings", ()):
            if entry["step"] > step:
                replayed.add(key)
            elif "former" in entry:
                former.setdefault(key, entry["former"])
            else:
                former.pop(key, None)
    return {key: value for key, value in former.items() if key not in replayed}


class OomRetry:
    def __init__(
        self,
        learner: TrainState,
        engine: Engine,
        journal: Journal,
        reporter: StatusReporter,
        saver: Checkpointer,
    ) -> None:
        self._saver = saver
        self._learner = learner
        self._engine = engine
        self._journal = journal
        self._reporter = reporter
        self._compile_failure: str | None = None

    def step(self, batch: Batch) -> None:
        """Takes the step, in as many parts as it needs."""
        engine, began = self._engine, self._engine.dist.clock()
        self._grow_back()
        while (shares := engine.gather_if_it_fits(partial(self._accumulate, batch))) is None:
            held = engine.held_at_failure()
            if failure := next(filter(None, engine.dist.all_gather(self._compile_failure)), None):
                self._stop_compiling(failure)
            # A save in the background holds memory for a moment, and the clock must not shrink a step.
            elif not engine.dist.any(self._saver.wait()):
                self._shrink(batch, held, began)
        self._saver.wait_for_the_copy()
        self._learner.update(batch, shares)

    def remember(self, key: str, value: Any, held: int = 0) -> None:
        """If other programs have `held` some of the GPU, the change lasts only while they do."""
        step = self._learner.done.step
        former = {"former": dotted.settings_of(self._journal.config_after(step))[key]} if held else {}
        self._journal.add("out of memory", step, settings={key: value}, **former)
        until = f" while other programs hold {phrases.size(held)} of the GPU" if held else ""
        self._reporter.warn(
            f"out of memory after step {step:,}: going on with {key}={dotted.shown(value)}{until}", topic=key
        )

    def _accumulate(self, batch: Batch) -> Share:
        try:
            return self._learner.accumulate(batch)
        except CompileError as error:
            if "train.compile" not in self._journal.automatic:
                raise
            self._compile_failure = error.advice
            raise PassFailedError(error.advice) from None

    def _stop_compiling(self, failure: str) -> None:
        self._compile_failure = None
        self._journal.add("change", self._learner.done.step, settings={"train.compile": False})
        self._reporter.warn(failure, topic="train.compile")

    def _shrink(self, batch: Batch, held: int, began: float) -> None:
        settings, engine = self._learner.settings, self._engine
        micro_batch = min(resolved_int(settings.micro_batch), -(-len(batch.blocks) // engine.dist.world_size))
        if micro_batch > 1:
            return self.remember("train.micro_batch", micro_batch // 2, held)
        if not settings.activation_checkpointing and engine.can_checkpoint_activations:
            return self.remember("train.activation_checkpointing", True, held)
        if held:
            return self._wait_for_memory(held, began, duration_seconds(settings.stall_after))
        length = sizing.longest_fitting(engine, self._learner.drawn(batch), self._reporter.progress)
        footprint = MemoryEstimate.of(engine, settings.optimizer)
        raise InputError(
            f"out of memory on {engine.device.torch_device}, even for a block of {engine.task.block_size:,} tokens",
            f"the weights, gradients and optimizer state alone take {phrases.size(footprint.state_bytes)}",
            f"a new run with data.block_size={length} would fit"
            if length
            else "; ".join(footprint.remedies(engine.device)),
            "or resume with more memory",
        )

    def _wait_for_memory(self, held: int, began: float, patience: float) -> None:
        """Returns once other programs hold less. If that takes too long, the run saves and exits 1."""
        engine, reporter = self._engine, self._reporter
        reporter.set_warning("crowded", f"waiting for other programs to free {phrases.size(held)} of the GPU")
        try:
            while (waited := (engine.dist.clock() - began) / patience) < 1:
                reporter.progress("waiting for GPU memory", waited)
                time.sleep(_POLL_SECONDS)
                if engine.held_by_others() < held:
                    return
        finally:
            reporter.set_warning("crowded", None)
        raise SharedGpuError(engine.device.torch_device, held)

    def _grow_back(self) -> None:
        step = self._learner.done.step
        if (former := settings_to_restore(self._journal.entries, step)) and not self._engine.held_by_others():
            self._journal.add("change", step, settings=former)
            for key, value in former.items():
                self._reporter.set_warning(key, None)
                self._reporter.info(
                    f"after step {step:,}, the GPU is free again: {key}={dotted.shown(value)}"
                )
