"""The training loop."""

from dataclasses import dataclass

from lmstream.checkpoint.checkpointer import Checkpointer
from lmstream.data.loader import DataLoader
from lmstream.distributed.context import DistContext
from lmstream.errors import LmstreamError, StopRequested
from lmstream.run.signals import Signals
from lmstream.run.time_limit import MAX_TIME
from lmstream.training.cadence import Cadences
from lmstream.training.divergence import DivergenceDetector
from lmstream.training.eval_runner import EvalRunner
from lmstream.training.metrics import MetricsProcessor
from lmstream.training.oom_retry import OomRetry
from lmstream.training.state import TrainState
from lmstream.training.unfreezing import Unfreezer


@dataclass(frozen=True)
class Trainer:
    learner: TrainState
    loader: DataLoader
    shrinker: OomRetry
    unfreezer: Unfreezer
    doctor: DivergenceDetector
    recorder: MetricsProcessor
    examiner: EvalRunner
    saver: Checkpointer

    def train(self, when: Cadences, dist: DistContext, signals: Signals) -> None:
        """Trains to the end. Short of a crash or a divergence, the last whole step is always saved."""
        try:
            with dist.sync_errors():
                self._run(when, signals)
        except (StopRequested, LmstreamError, OSError):
            self.recorder.log()
            self.saver.save_before_leaving(self.learner.done.step)
            raise
        finally:
            self.saver.wait()

    def _run(self, when: Cadences, signals: Signals) -> None:
        learner, recorder, examiner, saver = self.learner, self.recorder, self.examiner, self.saver
        while True:
            step, final = learner.done.step, learner.progress == 1
            if when.log.due(step, final):
                with when.log.doing(step):
                    recorder.log()
            self.doctor.examine(final)
            saver.rotate_once_proven()
            self._evaluate_if_due(when, step, final)
            if when.sample.due(step, final):
                with when.sample.doing(step):
                    examiner.sample(step)
            if final:
                self.unfreezer.warn_if_unfinished()
                return saver.save_at_the_end(step)
            if when.checkpoint.due(step) or saver.is_wanted(step):
                with when.checkpoint.doing(step):
                    saver.save(step)
            if saver.time_is_short():
                recorder.log()
                self._evaluate_if_due(when, step, final=True)
                signals.request_stop(MAX_TIME)
                raise StopRequested
            self.unfreezer.examine(step, examiner.losses)
            with recorder.step():
                with recorder.waiting_for_data():
                    batch = self.loader.batch_at(learner.upcoming, learner.settings.batch_size)
                self.shrinker.step(batch)

    def _evaluate_if_due(self, when: Cadences, step: int, final: bool) -> None:
        if when.evaluation.due(step, final):
            with when.evaluation.doing(step):
                self.examiner.evaluate(step)
                self.saver.save_if_best(step)
