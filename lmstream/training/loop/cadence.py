"""When logging, evaluating, sampling and saving are due."""

from collections.abc import Callable

from lmstream.base.config.schema import Config
from lmstream.base.config.values import duration_seconds

# An automatic cadence waits this many times as long as the work took: under 4% of the time.
_AUTO_FACTOR = 25
_SHORTEST_WAIT = 60.0


class Cadence:
    """Decides when one kind of periodic work is due, by steps or by the clock."""

    def __init__(
        self, every: int | str, clock: Callable[[], float], last_step: int | None, last_seconds: float = 0.0
    ) -> None:
        """`last_step` is when the work was last done; None makes it due at once.

        `lmstream set` may change a cadence, so the loop assigns `every` before it asks what is `due`.
        """
        self.every, self._clock = every, clock
        self._last_step, self._last_seconds, self._last_ended = last_step, last_seconds, clock()

    def due(self, step: int, final: bool = False) -> bool:
        if self.every == "off" or step == self._last_step:
            return False
        if final or self._last_step is None:
            return True
        if isinstance(self.every, int):
            return step % self.every == 0
        return self._clock() - self._last_ended >= _wait_seconds(self.every, self._last_seconds)

    def run(self, step: int, work: Callable[[int], object]) -> None:
        """Does the work for `step`, and starts the wait for the next time."""
        started = self._clock()
        work(step)
        self._last_step, self._last_ended = step, self._clock()
        self._last_seconds = self._last_ended - started


def seconds_per_step(config: Config, step: float, evaluation: float, sample: float, save: float) -> float:
    """The time of a step with its share of the periodic work, given the seconds that each takes once."""
    total = step
    for every, work in [
        (config.eval.every, evaluation),
        (config.sample.every, sample),
        (config.checkpoint.every, 0.0 if config.checkpoint.background else save),
    ]:
        if every != "off":
            total += work / (every if isinstance(every, int) else max(1, _wait_seconds(every, work) / step))
    return total


def _wait_seconds(every: str, work_seconds: float) -> float:
    return max(_SHORTEST_WAIT, _AUTO_FACTOR * work_seconds) if every == "auto" else duration_seconds(every)
