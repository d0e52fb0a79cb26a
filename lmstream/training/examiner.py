"""Looks at the model during a run: evaluations and text samples."""

import time

from lmstream import phrases
from lmstream.config.schema import Config, settled
from lmstream.evaluation.heldout import EvaluationSet
from lmstream.evaluation.samples import write_samples
from lmstream.evaluation.score import score
from lmstream.run.history import History
from lmstream.run.monitor import Monitor
from lmstream.run.records import Samples, as_record
from lmstream.run.report import describe_evaluation
from lmstream.tasks.engine import Engine


class Examiner:
    def __init__(
        self,
        engine: Engine,
        evaluation_set: EvaluationSet,
        config: Config,
        history: History,
        monitor: Monitor,
    ) -> None:
        self._engine = engine
        self._blocks = evaluation_set.arrays
        self._config = config
        self._history = history
        self._monitor = monitor
        self._prompts = config.sample.prompts or engine.task.prompts(self._blocks if evaluation_set else None)

    def evaluate(self, step: int) -> None:
        micro_batch = settled(self._config.train.micro_batch)
        with self._monitor.during("evaluating"):
            record = as_record(score(self._engine, [self._blocks], 1, micro_batch, step, self._monitor.watch))
            self._history.add(record)
            self._monitor.update(evaluation=record)
        self._monitor.say(f"step {step:,}: evaluation {describe_evaluation(record)}")

    def sample(self, step: int) -> None:
        tokens, seed = self._config.sample.tokens, self._config.seed
        try:
            texts = write_samples(self._engine, self._prompts, tokens, seed, self._monitor.watch)
        except Exception as error:  # `generate` has many ways to fail, and none is worth a run
            self._monitor.warn(
                f"no text sample at step {step:,}: {phrases.first_line(error)}", topic="sample"
            )
        else:
            self._history.add(as_record(Samples(step, self._prompts, texts, time.time())))
            self._monitor.say(f"step {step:,}: wrote {phrases.count(len(texts), 'sample')} to sample.txt")
