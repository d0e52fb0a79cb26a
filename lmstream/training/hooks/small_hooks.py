"""The hooks that only tell a part of the trainer when to act."""

from lmstream.training.loop.cadence import Cadence
from lmstream.training.loop.hook import Hook, HookContext


class Following(Hook):
    """Takes in the files that the corpus has gained or lost."""

    def between_steps(self) -> None:
        self.context.follower.take_changes()


class Logging(Hook):
    """Writes a training record on the cadence of log.every."""

    def __init__(self, context: HookContext) -> None:
        super().__init__(context)
        self._metrics = context.metrics
        self._cadence = Cadence("off", context.engine.dist.clock, self.state.step)

    def between_steps(self) -> None:
        self._metrics.refresh()
        self._cadence.every = self.state.config.log.every
        if self._cadence.due(self.state.step, self.state.finished):
            self._cadence.run(self.state.step, lambda _: self._metrics.log())

    def before_time_limit(self) -> None:
        self._metrics.log()


class Unfreezing(Hook):
    """Moves on to the next stage of unfreezing when it is due."""

    def before_step(self) -> None:
        self.context.unfreezer.update(self.state.step, self.context.metrics.metrics_log.losses)

    def after_divergence_check(self) -> None:
        if self.state.finished:
            self.context.unfreezer.warn_if_unfinished()
