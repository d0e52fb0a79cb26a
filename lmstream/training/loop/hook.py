"""The interface of a feature of the loop. `HOOKS` in `base/config/registry.py` lists them, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from lmstream.engine.engine import Engine
from lmstream.run.live import LiveRun
from lmstream.run.records import Record
from lmstream.run.request import Callback
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.retain import RetainSet
from lmstream.training.loop.follower import CorpusFollower
from lmstream.training.loop.metrics import MetricsProcessor
from lmstream.training.loop.oom_retry import OomRetry
from lmstream.training.loop.optimizer import Optimizer
from lmstream.training.loop.selector import Selector
from lmstream.training.loop.state import TrainState
from lmstream.training.loop.unfreezing import Unfreezer


@dataclass(frozen=True, kw_only=True)
class HookContext:
    """The parts of a run that a hook may use."""

    state: TrainState  # `step`, the settings of the next step in `config`, the last step's metrics in `last`
    engine: Engine  # the model, its task, and in `dist` the other processes
    optimizer: Optimizer
    metrics: MetricsProcessor  # `log()` writes the present step's record, unless it has one
    live: LiveRun  # `reporter` prints and warns, and `signals` can stop the run
    follower: CorpusFollower
    selector: Selector
    unfreezer: Unfreezer
    oom_retry: OomRetry
    eval_set: EvaluationSet
    retain_set: RetainSet | None
    callbacks: Sequence[Callback]
    last_records: Mapping[str, Record]  # the last "eval" and "sample" before this start, on every rank
    report_evaluation: Callable[[Record], None]  # calls every `after_evaluation`, and saves a best model


class Hook:
    """A feature of the loop. Every process calls each method on all hooks, in the order of `HOOKS`.

    A hook is built anew at each start and after each rollback. To keep state, give it `state_dict` and
    `load_state_dict`, as `Stateful` describes them: each checkpoint then stores that state.

    Change such state in `after_step` or `after_evaluation`. The methods that run between two steps may be
    called again at the same step: after a restart, and while the run waits for text.
    """

    has_failed = False  # set it before raising, to have the run save before it passes the error on

    def __init__(self, context: HookContext) -> None:
        self.context = context
        self.state = context.state

    def before_step(self) -> None:
        """Called before the next batch is fetched."""

    def after_step(self) -> None:
        """Called once for each step, when the weights and `state` have been updated."""

    def between_steps(self) -> None:
        """Called at a start and after each step, before the loop checks for a divergence."""

    def after_divergence_check(self) -> None:
        """Called when that check has passed, before the loop saves. Work with the model belongs here."""

    def after_evaluation(self, record: Record) -> None:
        """Called when an evaluation's record has been written."""

    def before_time_limit(self) -> None:
        """Called when train.max_time is about to stop the run."""

    def on_record(self, record: Record) -> None:
        """Called with each "train", "eval" and "sample" record before it is written. See `add_figures`."""


def add_figures(record: Record, figures: Mapping[str, float]) -> None:
    """Adds numbers to a record, so that metrics.jsonl, TensorBoard and the trackers show them."""
    record["custom"] = {**record.get("custom", {}), **figures}
