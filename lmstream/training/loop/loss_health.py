"""Follows the loss from step to step, and raises an alarm when it looks like a divergence."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

from lmstream.base.formats import HEALTHY_THROUGH
from lmstream.data.loader import Position

# The journal and checkpoints store these sentences, and later runs compare with them.
NOT_FINITE = "the loss or gradient keeps being non-finite"
COLLAPSE = "the fp16 loss scale has collapsed"
SPIKE = "the loss has jumped and stays high"

# The alarm level rises by this much with each bad step, and falls by 1 with each good one.
_PENALTIES = {NOT_FINITE: 2, SPIKE: 1, COLLAPSE: 20}
_ALARM_AT = 20
_LOWEST_LOSS_SCALE = 1.0
# The typical loss follows a fall quickly, and a rise so slowly that a steady climb still stands out.
_FALL, _RISE = 0.1, 0.01
_RECENT_STEPS = 20
_DEVIATIONS = 3
_LEAST_LOSS = 1e-6
# The names that checkpoints store for LossHealth's fields, in the order of the fields.
_STORED = (HEALTHY_THROUGH, "usual_loss", "witness", "strain", "symptom", "recent")


class ReferenceBatch(NamedTuple):
    """The last batch with a normal loss. Scoring it again tells a broken model from harder text."""

    start: Position
    size: int
    loss: float


def spike_margin(loss: float) -> float:
    """How far above `loss` another loss must be to count as a spike."""
    return max(1.0, loss / 4)


@dataclass(frozen=True)
class LossHealth:
    """What the losses so far say about the run. `after` gives the value for the next step."""

    healthy_through: int = 0  # the last step whose weights went on to give a normal loss
    typical_loss: float | None = None
    reference: ReferenceBatch | None = None
    alarm_level: int = 0
    symptom: str | None = None
    recent: tuple[float, ...] = ()  # the last finite losses

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> Self:
        healthy_through, typical, reference, level, symptom, recent = map(stored.get, _STORED)
        reference = reference and ReferenceBatch(Position.parse(reference[0]), *reference[1:])
        return cls(healthy_through or 0, typical, reference, level or 0, symptom, tuple(recent or ()))

    def stored(self) -> dict[str, Any]:
        return dict(zip(_STORED, vars(self).values(), strict=True))

    @property
    def alarm(self) -> str | None:
        return self.symptom if self.alarm_level >= _ALARM_AT else None

    @property
    def noise(self) -> float:
        """The factor by which chance may move a batch's loss: near 1 for text, and large for a few labels."""
        logs = [math.log(max(loss, _LEAST_LOSS)) for loss in self.recent]
        # The median keeps one jump from counting as noise. The added 0 does so even after only two steps.
        typical_move = statistics.median_low([0.0, *(abs(b - a) for a, b in pairwise(logs))])
        return math.exp(_DEVIATIONS * typical_move)

    def after(
        self, step: int, start: Position, size: int, loss: float | None, skipped: bool, scale: float | None
    ) -> Self:
        """Takes in a step on the `size` blocks from `start`. `scale` is the fp16 loss scale, if any."""
        if loss is None:
            return self._penalized(NOT_FINITE)
        health = replace(self, recent=(*self.recent, loss)[-_RECENT_STEPS:])
        if skipped and (scale is None or scale <= _LOWEST_LOSS_SCALE):
            return health._penalized(NOT_FINITE if scale is None else COLLAPSE)
        typical = loss if self.typical_loss is None else self.typical_loss
        if loss > typical + spike_margin(typical):
            return health._penalized(SPIKE)
        if skipped and self.reference:
            return health  # an fp16 overflow is how loss scaling finds its scale, so it is not a bad sign
        if self.alarm_level and self.reference:
            return replace(health, alarm_level=self.alarm_level - 1)
        typical += (loss - typical) * (_FALL if loss < typical else _RISE)
        return type(self)(step - 1, typical, ReferenceBatch(start, size, loss), recent=health.recent)

    def cleared(self, step: int, loss: float | None) -> Self:
        """Ends a false alarm: the model is healthy after `step`, and `loss` is typical of its text now."""
        return type(self)(step, loss or self.typical_loss, self.reference, recent=self.recent)

    def _penalized(self, symptom: str) -> Self:
        # One NaN among high losses stays a spike, so that the alarm is still tested on the reference batch.
        named = SPIKE if symptom == NOT_FINITE and self.symptom == SPIKE else symptom
        return replace(self, alarm_level=self.alarm_level + _PENALTIES[symptom], symptom=named)
