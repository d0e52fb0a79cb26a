"""The training loop, and the two halves of a step. `build.py` builds the trainer's parts."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from lmstream.base.errors import InputError, LmstreamError, StopRequested
from lmstream.base.formats import SeedTag
from lmstream.base.progress import ProgressCallback
from lmstream.data.loader import Batch
from lmstream.engine.block_losses import BlockLosses
from lmstream.engine.engine import Engine
from lmstream.run.checkpoint_store import Retention
from lmstream.run.live import MAX_TIME, LiveRun
from lmstream.run.records import Record
from lmstream.training.checkpoint.checkpointer import Checkpointer
from lmstream.training.loop.cadence import Cadence
from lmstream.training.loop.divergence import DivergenceDetector
from lmstream.training.loop.follower import CorpusFollower
from lmstream.training.loop.hook import Hook
from lmstream.training.loop.metrics import MetricsProcessor
from lmstream.training.loop.oom_retry import OomRetry
from lmstream.training.loop.optimizer import Optimizer
from lmstream.training.loop.state import StepResult, TrainState
from lmstream.training.loop.step_losses import LocalLosses, local_losses, step_losses


class LocalResult(NamedTuple):
    """One process's result of the forward and backward passes."""

    loss: float  # its part of the batch's mean loss
    grad_norm: float  # of the gradient that it holds, which is the whole gradient except under FSDP
    losses: LocalLosses


@dataclass
class Trainer:
    """Takes steps to the end of the run, checks for divergence, and saves. Its `hooks` do the rest.

    Every process runs the same loop, and only rank 0 writes to the run directory.
    """

    engine: Engine
    optimizer: Optimizer
    state: TrainState
    follower: CorpusFollower
    oom_retry: OomRetry
    metrics: MetricsProcessor
    divergence: DivergenceDetector
    checkpointer: Checkpointer
    live: LiveRun
    hooks: list[Hook] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._saves = Cadence("off", self.engine.dist.clock, self.state.step)

    def train(self) -> None:
        """Returns once the run is finished. Raises StopRequested to stop, or DivergenceError to roll back."""
        self.live.reporter.set_state("training")
        with self._saving_before_exit(), self.engine.dist.sync_errors(), self.follower.watching():
            self.between_steps()  # a new run evaluates the base model here
            while not self.state.finished:
                for hook in self.hooks:
                    hook.before_step()
                started = time.monotonic()
                if batch := self.follower.next_batch():
                    with self.metrics.timing_step(started):
                        self.train_step(batch)
                    for hook in self.hooks:
                        hook.after_step()
                else:
                    self._wait_for_text()
                self.between_steps()

    def train_step(self, batch: Batch) -> None:
        """Takes one optimizer step. If memory runs out, it redoes the passes with a smaller micro-batch."""
        engine, optimizer, state, started = self.engine, self.optimizer, self.state, self.engine.dist.clock()
        self.oom_retry.restore_settings()
        passes = partial(compute_gradients, engine, optimizer, state, batch, self.live.reporter.progress)
        while (results := engine.gather_unless_oom(passes, self.oom_retry.catching_compile_errors)) is None:
            self.oom_retry.prepare_retry(batch, started)
        self.checkpointer.wait_for_copy()
        shares = [losses for _, _, losses in results]
        parts = step_losses(state.step + 1, shares, batch, self.metrics.loader.source_names)
        state.advance(batch, optimizer_step(engine, optimizer, state, batch, results), parts)

    def between_steps(self) -> None:
        """Does whatever is due. A model that has diverged is neither evaluated nor saved."""
        for hook in self.hooks:
            hook.between_steps()
        self.checkpointer.retention = Retention.of(self.state.config.checkpoint)
        self.divergence.check()
        self.checkpointer.rotate_if_healthy()
        for hook in self.hooks:
            hook.after_divergence_check()
        if self.state.finished:
            self.checkpointer.save_final(self.state.step)
            return
        self._save_if_due(self.state.step)
        if self.checkpointer.is_requested():  # also true near max_time; it spares ordinary steps a collective
            self._stop_if_out_of_time()

    def after_evaluation(self, record: Record) -> None:
        for hook in self.hooks:
            hook.after_evaluation(record)
        self.checkpointer.save_if_best(self.state.step)

    def on_record(self, record: Record) -> None:
        for hook in self.hooks:
            hook.on_record(record)

    def _save_if_due(self, step: int) -> None:
        self._saves.every = self.state.config.checkpoint.every
        is_milestone = self.checkpointer.retention.is_milestone(step)
        if self._saves.due(step) or is_milestone or self.checkpointer.is_requested():
            self._saves.run(step, self.checkpointer.save)

    def _wait_for_text(self) -> None:
        """One short pause of a run that has used all its text. The first saves the run."""
        if self.live.reporter.status.state != "waiting" or self.checkpointer.is_requested():
            self.metrics.log()
            self.checkpointer.save(self.state.step, blocking=True)
        self.follower.pause()
        self.metrics.refresh(restart_eta=True)

    def _stop_if_out_of_time(self) -> None:
        """Stops when train.max_time leaves time only to evaluate and save."""
        if self.engine.dist.any(self.live.time_limit.must_evaluate(self.live.reporter.status)):
            for hook in self.hooks:
                hook.before_time_limit()
            self.live.signals.request_stop(MAX_TIME)
            raise StopRequested

    @contextmanager
    def _saving_before_exit(self) -> Iterator[None]:
        """Saves the last whole step after a stop or an expected error, but not a crash or a divergence."""
        try:
            yield
        except (StopRequested, Exception) as error:
            is_expected = isinstance(error, StopRequested | LmstreamError | OSError)
            if is_expected or any(hook.has_failed for hook in self.hooks):
                self.metrics.log()
                self.checkpointer.save_before_exit(self.state.step)
            raise
        finally:
            self.checkpointer.wait()


def compute_gradients(
    engine: Engine, optimizer: Optimizer, state: TrainState, batch: Batch, on_progress: ProgressCallback
) -> LocalResult:
    """Computes the batch's loss and gradient. It changes no weight or counter, so it can be redone."""
    settings, activity = state.settings, f"step {state.step + 1:,}"
    blocks = engine.objective.augment(batch.arrays, state.seeds(SeedTag.AUGMENT, batch))
    show = partial(on_progress, activity)
    engine.checkpoint_activations(settings.activation_checkpointing, settings.offload)
    engine.compile(settings.compile)
    if len(set(engine.dist.all_gather(batch.digest, "the batch"))) > 1:
        raise InputError(
            f"the processes have different blocks for {activity}", "give every machine the same corpus"
        )
    # Dividing by the whole batch's targets makes the gradient the same however the batch is split.
    targets = engine.objective.count_targets(blocks)
    num_targets = max(1, int(targets.sum()))
    scale = optimizer.loss_scale or 1
    micro_batch = settings.micro_batch
    seeds = state.seeds(SeedTag.DROPOUT, batch)
    router_loss = bool(settings.router_loss)
    by_block = BlockLosses()
    loss = engine.forward_backward(
        blocks, micro_batch, scale / num_targets, seeds, show, router_loss, by_block
    )
    optimizer.check_step_fits()
    results = torch.cat([torch.stack([loss, optimizer.gradient_norm()]), *by_block.tensors])
    # The only place in a step where the host waits for the GPU, and for the collectives queued on it.
    with engine.dist.waiting():
        values = results.cpu().numpy()
    summed_loss, norm = values[:2].tolist()
    losses = local_losses(by_block.read(values[2:]), targets, batch, state.last.loss if state.last else None)
    return LocalResult(summed_loss / num_targets, norm / scale, losses)


def optimizer_step(
    engine: Engine, optimizer: Optimizer, state: TrainState, batch: Batch, results: Sequence[LocalResult]
) -> StepResult:
    """Updates the weights from every process's result, unless the loss or the gradient is not finite."""
    settings, scale, lr = state.settings, optimizer.loss_scale, state.learning_rate
    losses, norms, _ = zip(*results, strict=True)
    loss, norm = sum(losses), math.hypot(*norms[: engine.parallel.shards])
    seed = state.seeds(SeedTag.ROUNDING, batch)(0)
    skip = not math.isfinite(loss + norm)
    optimizer.step(lr, settings.weight_decay, settings.clip_norm, norm, skip, seed)
    return StepResult(_if_finite(loss), lr, _if_finite(norm), scale, skip, batch.digest, dict(batch.epochs))


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
