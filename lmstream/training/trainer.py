"""The training loop, and the two halves of a step. `build.py` builds the trainer's parts."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from lmstream.checkpoint.checkpointer import Checkpointer
from lmstream.checkpoint.store import Retention
from lmstream.config.schema import resolved_int
from lmstream.data.loader import Batch
from lmstream.engine.engine import Engine
from lmstream.errors import InputError, LmstreamError, StopRequested
from lmstream.formats import SeedTag
from lmstream.progress import ProgressCallback
from lmstream.run.live import MAX_TIME, LiveRun
from lmstream.training.cadence import Cadences
from lmstream.training.callbacks import Callbacks
from lmstream.training.divergence import DivergenceDetector
from lmstream.training.eval_runner import EvalRunner
from lmstream.training.follower import CorpusFollower
from lmstream.training.interventions import Interventions
from lmstream.training.metrics import MetricsProcessor
from lmstream.training.oom_retry import OomRetry
from lmstream.training.optimizer import Optimizer
from lmstream.training.state import StepResult, TrainState
from lmstream.training.unfreezing import Unfreezer


class LocalResult(NamedTuple):
    """One process's result of the forward and backward passes."""

    loss: float  # its part of the batch's mean loss
    grad_norm: float  # of the gradient that it holds, which is the whole gradient except under FSDP


@dataclass(frozen=True)
class Trainer:
    """Trains a model to the end of its run, logging, evaluating and saving on schedule.

    Every process runs the same loop, and only rank 0 writes to the run directory.
    """

    engine: Engine
    optimizer: Optimizer
    follower: CorpusFollower
    state: TrainState
    unfreezer: Unfreezer
    oom_retry: OomRetry
    divergence: DivergenceDetector
    metrics: MetricsProcessor
    eval_runner: EvalRunner
    checkpointer: Checkpointer
    cadences: Cadences
    interventions: Interventions
    callbacks: Callbacks
    live: LiveRun

    def train(self) -> None:
        """Returns once the run is finished. Raises StopRequested to stop, or DivergenceError to roll back."""
        state = self.state
        self.live.reporter.set_state("training")
        with self._saving_before_exit(), self.engine.dist.sync_errors(), self.follower.watching():
            self.log_evaluate_save()  # a new run evaluates the base model here
            while not state.finished:
                self.unfreezer.update(state.step, self.eval_runner.losses)
                started = time.monotonic()
                if batch := self.follower.next_batch():
                    with self.metrics.timing_step(started):
                        self.train_step(batch)
                else:
                    self._wait_for_text()
                self.log_evaluate_save()

    def train_step(self, batch: Batch) -> None:
        """Takes one optimizer step. If memory runs out, it redoes the passes with a smaller micro-batch."""
        engine, optimizer, state, started = self.engine, self.optimizer, self.state, self.engine.dist.clock()
        self.oom_retry.restore_settings()
        passes = partial(compute_gradients, engine, optimizer, state, batch, self.live.reporter.progress)
        while (results := engine.gather_unless_oom(passes, self.oom_retry.catching_compile_errors)) is None:
            self.oom_retry.prepare_retry(batch, started)
        self.checkpointer.wait_for_copy()
        state.advance(batch, optimizer_step(engine, optimizer, state, batch, results))

    def log_evaluate_save(self) -> None:
        """Does whatever is due after a step. After the last step, everything is due."""
        self._apply_interventions()
        step, final, cadences = self.state.step, self.state.finished, self.cadences
        if cadences.log.due(step, final):
            cadences.log.run(step, lambda _: self.metrics.log())
        self.divergence.check()
        self.checkpointer.rotate_if_healthy()
        if cadences.evaluation.due(step, final):
            cadences.evaluation.run(step, self._evaluate)
        if cadences.sample.due(step, final):
            cadences.sample.run(step, self.eval_runner.sample)
        if final:
            self.unfreezer.warn_if_unfinished()
            self.checkpointer.save_final(step)
            return
        is_milestone = self.checkpointer.retention.is_milestone(step)
        if cadences.checkpoint.due(step) or is_milestone or self.checkpointer.is_requested():
            cadences.checkpoint.run(step, self.checkpointer.save)
        if self.checkpointer.is_requested():  # also true near max_time; it spares ordinary steps a collective
            self._stop_if_out_of_time(step)

    def _apply_interventions(self) -> None:
        """Takes in requests and new files, and passes on the settings that `lmstream set` may change."""
        self.follower.take_changes()
        self.interventions.take_requests(self.follower)
        config = self.state.config
        self.cadences.configure(config)
        self.checkpointer.retention = Retention.of(config.checkpoint)
        self.metrics.refresh()

    def _wait_for_text(self) -> None:
        """One short pause of a run that has used all its text. The first saves the run."""
        if self.live.reporter.status.state != "waiting" or self.checkpointer.is_requested():
            self.metrics.log()
            self.checkpointer.save(self.state.step, blocking=True)
        self.follower.pause()
        self.metrics.refresh(restart_eta=True)

    def _evaluate(self, step: int) -> None:
        self.eval_runner.evaluate(step)
        self.interventions.check_patience(self.eval_runner.losses)
        self.checkpointer.save_if_best(step)

    def _stop_if_out_of_time(self, step: int) -> None:
        """Evaluates and stops when train.max_time leaves time for nothing more."""
        if self.engine.dist.any(self.live.time_limit.must_evaluate(self.live.reporter.status)):
            self.metrics.log()
            if self.cadences.evaluation.due(step, final=True):
                self._evaluate(step)
            self.live.signals.request_stop(MAX_TIME)
            raise StopRequested

    @contextmanager
    def _saving_before_exit(self) -> Iterator[None]:
        """Saves the last whole step after a stop or an expected error, but not a crash or a divergence."""
        try:
            yield
        except (StopRequested, Exception) as error:
            if isinstance(error, StopRequested | LmstreamError | OSError) or self.callbacks.has_failed:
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
    blocks = engine.task.augment(batch.arrays, state.seeds(SeedTag.AUGMENT, batch))
    show = partial(on_progress, activity)
    engine.checkpoint_activations(settings.activation_checkpointing)
    engine.compile(settings.compile is True)
    engine.loss_fn.router_loss = bool(settings.router_loss)
    if len(set(engine.dist.all_gather(batch.digest, "the batch"))) > 1:
        raise InputError(
            f"the processes have different blocks for {activity}", "give every machine the same corpus"
        )
    # Dividing by the whole batch's targets makes the gradient the same however the batch is split.
    num_targets, scale = max(1, int(engine.task.count_targets(blocks).sum())), optimizer.loss_scale or 1
    micro_batch, seeds = resolved_int(settings.micro_batch), state.seeds(SeedTag.DROPOUT, batch)
    loss = engine.forward_backward(blocks, micro_batch, scale / num_targets, seeds, show)
    optimizer.check_step_fits()
    results = torch.stack([loss, optimizer.gradient_norm()])
    # The only place in a step where the host waits for the GPU, and for the collectives queued on it.
    with engine.dist.waiting():
        summed_loss, norm = results.tolist()
    return LocalResult(summed_loss / num_targets, norm / scale)


def optimizer_step(
    engine: Engine, optimizer: Optimizer, state: TrainState, batch: Batch, results: Sequence[LocalResult]
) -> StepResult:
    """Updates the weights from every process's result, unless the loss or the gradient is not finite."""
    settings, scale, lr = state.settings, optimizer.loss_scale, state.learning_rate
    losses, norms = zip(*results, strict=True)
    loss, norm = sum(losses), math.hypot(*norms[: engine.parallel.shards])
    seed = state.seeds(SeedTag.ROUNDING, batch)(0)
    skip = not math.isfinite(loss + norm)
    optimizer.step(lr, settings.weight_decay, settings.clip_norm, norm, skip, seed)
    return StepResult(_if_finite(loss), lr, _if_finite(norm), scale, skip, batch.digest, dict(batch.epochs))


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
