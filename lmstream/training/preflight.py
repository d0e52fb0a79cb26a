"""Before the first step: settles the last `auto`s, writes the settings to the journal, and tells the plan."""

from collections.abc import Sequence
from dataclasses import dataclass

from lmstream.checkpoint.store import CheckpointStore
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.data.corpora import Corpus
from lmstream.engine.engine import Engine
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.launch.changes import ResolvedRequest, describe_length, write_request
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.report import table
from lmstream.run.reporter import StatusReporter
from lmstream.training.estimate import RunEstimate, Workload, costly_cadences, obstacles, size_up
from lmstream.training.state import TrainState
from lmstream.training.summary import cautions, describe_plan, describe_times, describe_watching, seconds_left

_LENGTHS = {"train.epochs", "train.steps", "train.tokens"}
# A process cannot change these as it goes, so from an older checkpoint they take effect early.
_SET_AT_THE_START = [
    f"train.{name}"
    for name in (
        "device",
        "precision",
        "deterministic",
        "tf32",
        "fast_path",
        "compile",
        "optimizer",
        "epsilon",
        "processes",
        "parallel",
    )
]


@dataclass(frozen=True)
class Announcement:
    run: RunDirectory
    journal: Journal
    orders: ResolvedRequest
    reporter: StatusReporter
    engine: Engine
    learner: TrainState
    evaluation_set: EvaluationSet
    workload: Workload

    def known_speed(self) -> float | None:
        """Tokens a second, if the run has trained on this hardware. To be asked before `settle`."""
        same = self.engine.device.hardware == self.journal.hardware
        return self.reporter.status.tokens_per_second if same else None

    def settle(self, config: Config, automatic: list[str]) -> tuple[Config, RunEstimate]:
        self.engine.checkpoint_activations(config.train.activation_checkpointing)
        config, estimate = size_up(config, self.engine, self.workload, self.reporter.progress)
        self._record(config, automatic)
        return config, estimate

    def tell(self, config: Config, estimate: RunEstimate, corpora: Sequence[Corpus], timed: bool) -> None:
        engine, reporter, progress = self.engine, self.reporter, self.learner.progress
        reporter.update(save_seconds=reporter.status.save_seconds or estimate.save_seconds)
        plan = describe_plan(config, engine, corpora, len(self.evaluation_set), estimate)
        later = ("time", None if timed else "the expected duration follows the second step")
        reporter.info(table(*plan, later, *describe_watching(self.run)))
        stored = len(CheckpointStore(self.run.checkpoints).steps())
        found = cautions(config, engine, corpora, self.evaluation_set, estimate, stored)
        if progress == 1 and (self.orders.replan or _LENGTHS & set(self.orders.changed)):
            found.append(f"the run has reached its length already: {describe_length(config.train)}")
        for number, warning in enumerate([*obstacles(config, engine, estimate), *found]):
            reporter.set_warning(f"caution {number}", warning)

    def tell_times(self, config: Config, estimate: RunEstimate, tokens_per_second: float) -> None:
        reporter, progress = self.reporter, self.learner.progress
        estimate = self.workload.at_speed(estimate, tokens_per_second)
        reporter.update(eta_seconds=seconds_left(estimate, progress))
        reporter.info(table(*describe_times(estimate, progress)))
        for number, warning in enumerate(costly_cadences(config, estimate)):
            reporter.set_warning(f"cadence {number}", warning)

    def _record(self, config: Config, automatic: list[str]) -> None:
        journal, step = self.journal, self.learner.done.step
        before = journal.config_after(step) if journal.started else config
        journal.record(
            step, config, [*self.orders.named, *_SET_AT_THE_START], automatic, self.engine.device.hardware
        )
        if self.orders.given:
            write_request(self.run, self.orders.given)
        old = dotted.settings_of(before)
        for key, value in dotted.differences(before, journal.config_after(step)).items():
            self.reporter.info(
                f"after step {step:,}, {key} changes from {dotted.shown(old[key])} to {dotted.shown(value)}"
            )
