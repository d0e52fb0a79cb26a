"""When memory runs out: the same work in smaller parts, remembered in the journal."""

from typing import Any

from lmstream import phrases
from lmstream.config import dotted
from lmstream.config.schema import settled
from lmstream.errors import InputError
from lmstream.run.journal import Journal
from lmstream.run.monitor import Monitor
from lmstream.stream.batches import Batch
from lmstream.tasks.engine import Engine
from lmstream.training import sizing
from lmstream.training.footprint import Footprint
from lmstream.training.learner import Learner
from lmstream.training.saver import Saver


class Shrinker:
    def __init__(
        self,
        learner: Learner,
        engine: Engine,
        journal: Journal,
        monitor: Monitor,
        saver: Saver,
    ) -> None:
        self._saver = saver
        self._learner = learner
        self._engine = engine
        self._journal = journal
        self._monitor = monitor

    def step(self, batch: Batch) -> None:
        """Takes the step, in as many parts as it needs."""
        while (loss := self._engine.if_it_fits(lambda: self._learner.accumulate(batch))) is None:
            # A save in the background holds memory for a moment, and the clock must not shrink a step.
            if not self._engine.cluster.any(self._saver.wait()):
                self._shrink(batch)
        self._saver.wait_for_the_copy()
        self._learner.update(batch, loss)

    def remember(self, key: str, value: Any) -> None:
        step = self._learner.done.step
        self._journal.add("out of memory", step, settings={key: value})
        self._monitor.warn(
            f"out of memory after step {step:,}: going on with {key}={dotted.shown(value)}", topic=key
        )

    def _shrink(self, batch: Batch) -> None:
        settings, engine = self._learner.settings, self._engine
        micro_batch = min(settled(settings.micro_batch), -(-len(batch.blocks) // engine.cluster.size))
        if micro_batch > 1:
            return self.remember("train.micro_batch", micro_batch // 2)
        if not settings.activation_checkpointing and engine.can_checkpoint_activations:
            return self.remember("train.activation_checkpointing", True)
        length = sizing.longest_fitting(engine, self._learner.drawn(batch), self._monitor.watch)
        footprint = Footprint.of(engine, settings.optimizer)
        raise InputError(
            f"out of memory on {engine.device.where}, even for a block of {engine.task.block_size:,} tokens",
            f"the weights, gradients and optimizer state alone take {phrases.size(footprint.state_bytes)}",
            f"a new run with data.block_size={length} would fit"
            if length
            else "; ".join(footprint.remedies(engine.device)),
            "or resume with more memory",
        )
