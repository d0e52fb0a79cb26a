"""When logging, evaluating, sampling and saving are due."""

from collections.abc import Callable, Mapping

from lmstream.config.schema import Config
from lmstream.config.values import duration_seconds
from lmstream.run.records import Record

# An automatic cadence waits this many times as long as the work took: under 4% of the time.
_AUTO_FACTOR = 25
_SHORTEST_WAIT = 60.0


class Cadence:
    """Decides when one kind of periodic work is due, by steps or by the clock."""

    def __init__(
        self, every: int | str, clock: Callable[[], float], last_step: int | None, last_seconds: float = 0.0
    ) -> None:
        """`last_step` is when the work was last done; None makes it due at once."""
        self._every, self._clock = every, clock
        self._last_step, self._last_seconds, self._last_ended = last_step, last_seconds, clock()

    def due(self, step: int, final: bool = False) -> bool:
        if self._every == "off" or step == self._last_step:
            return False
        if final or self._last_step is None:
            return True
        if isinstance(self._every, int):
            return step % self._every == 0
        automatic = max(_SHORTEST_WAIT, _AUTO_FACTOR * self._last_seconds)
        wait = automatic if self._every == "auto" else duration_seconds(self._every)
        return self._clock() - self._last_ended >= wait

    def run(self, step: int, work: Callable[[int], object]) -> None:
        """Does the work for `step`, and starts the wait for the next time."""
        started = self._clock()
        work(step)
        self._last_step, self._last_ended = step, self._clock()
        self._last_seconds = self._last_ended - started


class Cadences:
    """The four cadences of a run that starts at `step`. `last` has its latest record of each kind."""

    def __init__(
        self,
        config: Config,
        step: int,
        last: Mapping[str, Record],
        evaluates: bool,
        clock: Callable[[], float],
    ) -> None:
        evaluated, eval_every = last.get("eval", {}), config.eval.every if evaluates else "off"
        self.log = Cadence(config.log.every, clock, step)
        self.evaluation = Cadence(eval_every, clock, evaluated.get("step"), evaluated.get("seconds", 0))
        self.sample = Cadence(config.sample.every, clock, last.get("sample", {}).get("step"))
        self.checkpoint = Cadence(config.checkpoint.every, clock, step)
