"""When logging, evaluating, sampling and saving are due."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from lmstream.config.schema import Config
from lmstream.config.values import duration_seconds
from lmstream.run.records import Record

# An automatic cadence waits this many times as long as the work took: under 4% of the time.
_PATIENCE = 25
_SHORTEST_WAIT = 60.0


class Cadence:
    def __init__(
        self, every: int | str, clock: Callable[[], float], last_step: int | None, last_seconds: float = 0.0
    ) -> None:
        """`last_step` is when the work was last done; None makes it due at once."""
        self._every = every
        self._clock = clock
        self._last_step = last_step
        self._last_seconds = last_seconds
        self._last_ended = clock()

    def due(self, step: int, final: bool = False) -> bool:
        if self._every == "off" or step == self._last_step:
            return False
        if final or self._last_step is None:
            return True
        if isinstance(self._every, int):
            return step % self._every == 0
        automatic = max(_SHORTEST_WAIT, _PATIENCE * self._last_seconds)
        wait = automatic if self._every == "auto" else duration_seconds(self._every)
        return self._clock() - self._last_ended >= wait

    @contextmanager
    def doing(self, step: int) -> Iterator[None]:
        started = self._clock()
        yield
        self._last_step, self._last_ended = step, self._clock()
        self._last_seconds = self._last_ended - started


@dataclass(frozen=True)
class Cadences:
    log: Cadence
    evaluation: Cadence
    sample: Cadence
    checkpoint: Cadence

    @classmethod
    def resumed(
        cls,
        config: Config,
        step: int,
        last: Mapping[str, Record],
        evaluates: bool,
        clock: Callable[[], float],
    ) -> Self:
        """`last` holds the run's latest record of each kind."""
        evaluated, sampled = last.get("eval", {}), last.get("sample", {})
        every = config.eval.every if evaluates else "off"
        return cls(
            log=Cadence(config.log.every, clock, step),
            evaluation=Cadence(every, clock, evaluated.get("step"), evaluated.get("seconds", 0)),
            sample=Cadence(config.sample.every, clock, sampled.get("step")),
            checkpoint=Cadence(config.checkpoint.every, clock, step),
        )
