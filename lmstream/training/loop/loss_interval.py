"""The mean and the highest loss of the steps in one interval of `log.every`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class LossInterval:
    """Sums up the finite losses of an interval. Checkpoints store these field names."""

    steps: int = 0
    total: float = 0.0
    highest: float | None = None
    highest_step: int | None = None

    @property
    def mean(self) -> float | None:
        return self.total / self.steps if self.steps else None

    def after(self, step: int, loss: float | None) -> "LossInterval":
        if loss is None:
            return self
        longer = replace(self, steps=self.steps + 1, total=self.total + loss)
        if self.highest is not None and loss <= self.highest:
            return longer
        return replace(longer, highest=loss, highest_step=step)
