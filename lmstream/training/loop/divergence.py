"""Decides whether a run has diverged. `loss_health.py` raises the alarm, and `rollback.py` recovers."""

import math
import statistics
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from lmstream.base.errors import DivergenceError, LmstreamError, UnrecoverableError
from lmstream.base.formats import SeedTag
from lmstream.data.block_texts import joined
from lmstream.data.loader import DataLoader, Position
from lmstream.engine.engine import Engine
from lmstream.run.reporter import StatusReporter
from lmstream.run.worst_blocks import describe_loss, worst_of
from lmstream.training.loop.loss_health import NOT_FINITE, SPIKE, ReferenceBatch, spike_margin
from lmstream.training.loop.rollback import Divergence
from lmstream.training.loop.state import TrainState
from lmstream.training.loop.step_losses import is_in, namer_for, texts_of

# In spike margins: the most that a healthy model's loss on the reference batch may rise.
_MOST_FORGOTTEN = 10
_BLOCKS_AHEAD = 32
_BLOCKS_NAMED = 3
_TEXTS_NAMED = 3  # of each


@dataclass(frozen=True)
class DivergenceDetector:
    """Confirms or dismisses an alarm, by scoring the model again on a batch that it did well on."""

    state: TrainState
    engine: Engine
    loader: DataLoader
    reporter: StatusReporter

    def check(self) -> None:
        """Raises DivergenceError. After the last step, the model is always scored, as no loss follows."""
        state, health = self.state, self.state.health
        if not (health.alarm or (state.finished and health.healthy_through < state.step)):
            return
        now = state.last.loss if health.alarm and state.last else None
        if symptom := self._confirm(now):
            if state.settings.rollback:
                raise self._diverged(symptom)
            self.reporter.set_warning(
                "diverged",
                f"at step {state.step:,} {symptom}, so the model may be broken;"
                " it is not rolled back, as train.rollback is false",
                alert="divergence",
            )
        state.health = health.cleared(state.step, now)

    def check_weights(self) -> None:
        """Raises if any weight is NaN or infinite."""
        if self.engine.weights_are_finite():
            return
        if self.state.settings.rollback:
            raise self._diverged("some weights are not finite")
        raise UnrecoverableError(
            f"at step {self.state.step:,} some weights are not finite, and train.rollback is false",
            "resume with a lower train.lr, or with train.rollback=true",
        )

    def _confirm(self, now: float | None) -> str | None:
        """Returns the symptom, or None if the model still does well on the reference batch."""
        health = self.state.health
        if health.alarm not in (None, SPIKE) or (reference := health.reference) is None:
            return health.symptom or NOT_FINITE
        # A broken model is as bad on old text as on new. One that has met harder text forgets only a little.
        margin = spike_margin(reference.loss)
        forgotten = min(((now or 0) - reference.loss) / 2, _MOST_FORGOTTEN * margin)
        loss = self._score(reference.start, reference.size)
        if loss <= reference.loss + max(margin, forgotten) or self._may_be_noise(loss, reference):
            return SPIKE if now and self._is_broken_only_in_training(reference.loss) else None
        return SPIKE if math.isfinite(loss) else NOT_FINITE

    def _may_be_noise(self, loss: float, reference: ReferenceBatch) -> bool:
        """Whether `loss` is within the recent scatter, which is capped: a broken model scatters too."""
        if not loss <= (reference.loss + spike_margin(reference.loss)) * self.state.health.noise:
            return False
        batches = [self.loader.batch_at(reference.start, size) for size in (reference.size, _BLOCKS_AHEAD)]
        units = [self.engine.objective.typical_loss(batch.arrays) for batch in batches]
        return loss <= reference.loss + _MOST_FORGOTTEN * spike_margin(max(reference.loss, *units))

    def _is_broken_only_in_training(self, reference_loss: float) -> bool:
        """Catches huge weights that look harmless without dropout. Harder text scores badly in both modes."""
        level = statistics.median(self.state.health.recent)

        def far_above(loss: float) -> bool:
            return level > loss + _MOST_FORGOTTEN * spike_margin(loss)

        return far_above(reference_loss) and far_above(self._score(self.state.next_position, _BLOCKS_AHEAD))

    def _score(self, start: Position, size: int) -> float:
        batch, objective = self.loader.batch_at(start, size), self.engine.objective
        blocks = objective.augment(batch.arrays, self.state.seeds(SeedTag.AUGMENT, batch))
        losses = self.engine.infer(blocks, 1, partial(self.reporter.progress, "testing the model"))["loss"]
        return float(losses.sum() / max(1, objective.count_targets(blocks).sum()))

    def _diverged(self, symptom: str) -> DivergenceError:
        state, health = self.state, self.state.health
        start = health.reference.start if health.reference else Position(state.position.plan)
        worst: list[str] = []
        with suppress(LmstreamError, OSError):  # a corpus that cannot be read must not prevent the rollback
            worst = self._describe_worst_blocks()
        return DivergenceError(
            Divergence(symptom, state.step, health.healthy_through, (start, state.position), worst)
        )

    def _describe_worst_blocks(self) -> list[str]:
        """`peek` cannot show them later: the rollback drops their records and passes over their batches."""
        state, reporter = self.state, self.reporter
        steps = [each for each in state.onset if each.step > state.health.healthy_through]
        batches = {each.step: self.loader.batch_at(*each.request) for each in steps}
        if not self.engine.dist.is_main:
            return []
        namer = namer_for(self.loader, self.engine.task, state.config, lambda *_: reporter.keep_alive())
        lines = []
        for block in worst_of((block for each in steps for block in each.worst), _BLOCKS_NAMED):
            if is_in(batches[block.step], block):
                texts = joined(texts_of(namer, batches[block.step], block.block - 1, block.peak))
                named = [each for each in texts if each.peak] or texts
                remark = f"loss {describe_loss(block.loss)} in block {block.block} of step {block.step:,}"
                if len(named) > _TEXTS_NAMED:
                    remark += f", which has {len(named) - _TEXTS_NAMED} more"
                lines += [f"{each}: {remark}" for each in named[:_TEXTS_NAMED]]
        return lines and ["the worst blocks where the trouble began, which data.drop can take out:", *lines]
