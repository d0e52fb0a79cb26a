"""Tells a diverging run from a healthy one, by its steps' losses alone."""

import math
import statistics
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

from lmstream.data.loader import Position

NOT_FINITE = "the loss or gradient keeps being non-finite"
COLLAPSE = "the fp16 loss scale has collapsed"
SPIKE = "the loss has jumped and stays high"

# Strain builds with each bad step and eases by 1 with each good one.
_STRAIN = {NOT_FINITE: 2, SPIKE: 1, COLLAPSE: 20}
_MOST_STRAIN = 20
_LOWEST_LOSS_SCALE = 1.0
# The usual loss follows a fall quickly, and a rise so slowly that a climb still stands out.
_FALL, _RISE = 0.1, 0.01
_RECENT_STEPS = 20
_DEVIATIONS = 3
_LEAST_LOSS = 1e-6


class ReferenceBatch(NamedTuple):
    """The last batch that went well. Scoring it again tells a broken model from harder text."""

    start: Position
    size: int
    loss: float


def spike_margin(loss: float) -> float:
    return max(1.0, loss / 4)


@dataclass(frozen=True)
class LossHealth:
    well_through: int = 0  # the last step whose weights went on to give a normal loss
    usual_loss: float | None = None
    witness: ReferenceBatch | None = None
    strain: int = 0
    symptom: str | None = None
    recent: tuple[float, ...] = ()  # the last finite losses

    @property
    def alarm(self) -> str | None:
        return self.symptom if self.strain >= _MOST_STRAIN else None

    @property
    def noise(self) -> float:
        """The factor by which chance may move a batch's loss: near 1 for text, and large for a few labels."""
        logs = [math.log(max(loss, _LEAST_LOSS)) for loss in self.recent]
        # A median, so that a jump is not taken for noise. The 0 sees to that even in a run of two steps.
        usual_move = statistics.median_low([0.0, *(abs(b - a) for a, b in pairwise(logs))])
        return math.exp(_DEVIATIONS * usual_move)

    def after(
        self,
        step: int,
        start: Position,
        size: int,
        loss: float | None,
        skipped: bool,
        loss_scale: float | None,
    ) -> Self:
        recent = self.recent if loss is None else (*self.recent, loss)[-_RECENT_STEPS:]
        return replace(self._judged(step, start, size, loss, skipped, loss_scale), recent=recent)

    def cleared(self, step: int, loss: float | None) -> Self:
        """The model has proved sound after `step`, so `loss` is what its text is like now."""
        return type(self)(step, loss or self.usual_loss, self.witness, recent=self.recent)

    def _judged(
        self,
        step: int,
        start: Position,
        size: int,
        loss: float | None,
        skipped: bool,
        loss_scale: float | None,
    ) -> Self:
        if loss is None or (skipped and loss_scale is None):
            return self._strained(NOT_FINITE)
        if skipped and loss_scale is not None and loss_scale <= _LOWEST_LOSS_SCALE:
            return self._strained(COLLAPSE)
        usual = loss if self.usual_loss is None else self.usual_loss
        if loss > usual + spike_margin(usual):
            return self._strained(SPIKE)
        if skipped and self.witness:
            return self  # an overflow, by which loss scaling finds its scale: neither good nor bad
        if self.strain and self.witness:
            return replace(self, strain=self.strain - 1)
        usual += (loss - usual) * (_FALL if loss < usual else _RISE)
        return type(self)(step - 1, usual, ReferenceBatch(start, size, loss))

    def _strained(self, symptom: str) -> Self:
        # A stray NaN amid high losses must not spare the alarm its test on the witness.
        named = SPIKE if symptom == NOT_FINITE and self.symptom == SPIKE else symptom
        return replace(self, strain=self.strain + _STRAIN[symptom], symptom=named)
