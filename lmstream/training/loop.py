"""The training loop."""

from lmstream.errors import LmstreamError, StopRequested
from lmstream.stream.batches import BatchStream
from lmstream.training.cadence import Cadences
from lmstream.training.examiner import Examiner
from lmstream.training.learner import Learner
from lmstream.training.recorder import Recorder
from lmstream.training.saver import Saver


def train(
    learner: Learner,
    batches: BatchStream,
    recorder: Recorder,
    examiner: Examiner,
    saver: Saver,
    when: Cadences,
) -> None:
    """Trains to the end. However it leaves, short of a crash, the last whole step is saved."""
    try:
        while True:
            step, final = learner.done.step, learner.progress == 1
            if when.log.due(step, final):
                with when.log.doing(step):
                    recorder.log()
            if when.evaluation.due(step, final):
                with when.evaluation.doing(step):
                    examiner.evaluate(step)
                    saver.save_if_best(step)
            if when.sample.due(step, final):
                with when.sample.doing(step):
                    examiner.sample(step)
            if final:
                return saver.save(step)
            if when.checkpoint.due(step):
                with when.checkpoint.doing(step):
                    saver.save(step)
            with recorder.step():
                learner.step(batches.batch_at(learner.position, learner.settings.batch_size))
    except (StopRequested, LmstreamError):
        recorder.log()
        saver.save(learner.done.step)
        raise
