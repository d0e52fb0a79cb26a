"""The losses of one interval of `log.every`: of its steps, of each source, and of its worst blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from lmstream.run.worst_blocks import WorstBlock, blocks_to_keep, parse_blocks

SourceSums = Mapping[str, Sequence[float]]  # each source's summed loss, and its number of targets


class StepLosses(NamedTuple):
    """Where the loss of one step came from."""

    sources: SourceSums
    worst: Sequence[WorstBlock]


@dataclass(frozen=True)
class LossInterval:
    """Sums up the finite losses of an interval. Checkpoints store these field names."""

    steps: int = 0
    total: float = 0.0
    highest: float | None = None
    highest_step: int | None = None
    sources: SourceSums = field(default_factory=dict)
    worst: tuple[WorstBlock, ...] = ()

    @classmethod
    def parse(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "worst": parse_blocks(stored.get("worst", ()))})

    @property
    def mean(self) -> float | None:
        return self.total / self.steps if self.steps else None

    @property
    def source_losses(self) -> dict[str, float]:
        """The mean over each source's targets. A source that had none in the interval is left out."""
        return {name: total / targets for name, (total, targets) in self.sources.items() if targets}

    def after(self, step: int, loss: float | None, parts: StepLosses | None = None) -> "LossInterval":
        parts = parts or StepLosses({}, ())
        longer = replace(self, worst=blocks_to_keep([*self.worst, *parts.worst]))
        if loss is None:
            return longer
        sources = dict(self.sources)
        for name, (total, targets) in parts.sources.items():
            earlier = sources.get(name, (0.0, 0))
            sources[name] = (earlier[0] + total, earlier[1] + targets)
        longer = replace(longer, steps=self.steps + 1, total=self.total + loss, sources=sources)
        if self.highest is not None and loss <= self.highest:
            return longer
        return replace(longer, highest=loss, highest_step=step)
