"""Turns steps into status, metrics and warnings."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import asdict
from typing import Any

from lmstream.data.counts import Counts
from lmstream.data.loader import BatchStream
from lmstream.data.report import TOPICS, describe_counts, warnings_for
from lmstream.engine.engine import Engine
from lmstream.errors import LmstreamError
from lmstream.model.flops import matrix_peak
from lmstream.run.metrics_log import History
from lmstream.run.records import Step, as_record
from lmstream.run.report import describe_step
from lmstream.run.reporter import Monitor
from lmstream.training.state import Learner

_LONGEST_LOG_FAILURE = 3600.0  # the records wait in memory meanwhile


def time_shares(seconds: Mapping[str, float]) -> dict[str, float]:
    total = sum(seconds.values())
    return {
        "compute" if kind == "training" else kind: round(each / total, 5) for kind, each in seconds.items()
    }


def _numbers_of(counts: Counts) -> dict[str, Any]:
    """For the status. They are named as in `prepare --json`, except that `texts` is taken there."""
    same = ("rejected_texts", "rejected", "rejected_share", "noted", "blocks", "leftover_tokens")
    return {"kept_texts": counts.texts} | {name: copy(getattr(counts, name)) for name in same}


class Recorder:
    def __init__(
        self,
        learner: Learner,
        engine: Engine,
        batches: BatchStream,
        history: History,
        monitor: Monitor,
        on_speed: Callable[[float], None] | None = None,
    ) -> None:
        """`on_speed` hears the tokens a second of the second step, as the first also warms up or compiles."""
        self._on_speed, self._datasheet_peak = on_speed, engine.device.datasheet_peak
        self._engine, self._peak, self._flops = engine, matrix_peak(engine.device), engine.flops
        self._learner = learner
        self._batches = batches
        self._history = history
        self._monitor = monitor
        self._logged_step = self._noted_step = learner.done.step
        self._tokens, self._seconds = 0, 0.0  # since the last record
        self._began: tuple[float, float] | None = None  # the time and progress that the estimate counts from
        self._texts_read = -1
        self._publish()

    @contextmanager
    def step(self) -> Iterator[None]:
        learner, started = self._learner, time.monotonic()
        tokens, skipped_steps, first = learner.done.tokens, learner.skipped_steps, self._began is None
        began, progress_then = self._began = self._began or (started, learner.progress)
        seconds = self._monitor.status.seconds
        waited = seconds["data"] + seconds["saving"]
        yield
        now = time.monotonic()
        seconds["training"] += now - started - (seconds["data"] + seconds["saving"] - waited)
        self._tokens += learner.done.tokens - tokens
        self._seconds += now - started
        # By the wall clock, so that evaluations and saves are in the estimate.
        gained = learner.progress - progress_then
        eta = (now - began) * (1 - learner.progress) / gained if gained > 0 else None
        self._monitor.status.steps_since_start += 1
        self._publish(tokens_per_second=self._tokens / self._seconds, eta_seconds=eta)
        if learner.skipped_steps > skipped_steps:
            self._note_skip()
            self.log()
        elif first:
            self._note_step()
        if first:
            self._began = (now, learner.progress)
        else:
            self._monitor.time_limit.step_seconds = now - started
        if self._on_speed and (not first or learner.progress == 1):
            self._on_speed((learner.done.tokens - tokens) / (now - started))
            self._on_speed = None
        trouble = self._monitor.scribe.trouble
        if trouble and now - trouble.since > _LONGEST_LOG_FAILURE:
            raise LmstreamError(
                f"cannot write {trouble.path}, for an hour now: {trouble.error.strerror}",
                "check the space and the permissions there, and resume",
            )

    def waiting_for_data(self) -> AbstractContextManager[None]:
        return self._monitor.spending("data")

    def log(self) -> None:
        learner = self._learner
        if learner.last is None or learner.done.step == self._logged_step:
            return
        operations = (self._engine.flops - self._flops) / self._seconds
        step = Step(
            **learner.done._asdict(),
            **asdict(learner.last),
            tokens_per_second=self._tokens / self._seconds,
            skipped_steps=learner.skipped_steps,
            position=learner.position,
            mfu=operations / self._peak,
            datasheet_mfu=self._datasheet_peak and operations / self._datasheet_peak,
            time_shares=time_shares(self._monitor.status.seconds),
            time=time.time(),
        )
        self._history.add(as_record(step))
        self._note_step()
        self._logged_step, self._tokens, self._seconds = step.step, 0, 0.0
        self._flops = self._engine.flops

    def _publish(self, **pace: float | None) -> None:
        learner, result = self._learner, self._learner.last
        last = {
            "loss": result and result.loss,
            "lr": result and result.lr,
            "epochs": result.epochs if result else {},
        }
        self._monitor.update(
            **learner.done._asdict(),
            **last,
            **pace,
            progress=learner.progress,
            skipped_steps=learner.skipped_steps,
        )
        if self._texts_read != self._batches.texts_read:
            self._texts_read, counts = self._batches.texts_read, self._batches.counts
            self._monitor.update(texts=describe_counts(counts), **_numbers_of(counts))
            for problem in self._batches.take_problems():
                self._monitor.log(f"skipped {problem}")
            warnings = warnings_for(counts)
            for topic in TOPICS:
                self._monitor.stand_by(topic, warnings.get(topic))

    def _note_step(self) -> None:
        if self._noted_step != self._learner.done.step:
            self._noted_step = self._learner.done.step
            self._monitor.note(describe_step(self._monitor.status))

    def _note_skip(self) -> None:
        last, step = self._learner.last, self._learner.done.step
        if last and last.loss is not None and last.loss_scale:
            # Routine: this is how dynamic loss scaling finds its scale.
            self._monitor.note(
                f"step {step:,}: skipped, as the gradient overflowed at loss scale {last.loss_scale:g}"
            )
        else:
            self._monitor.warn(
                f"step {step:,} was skipped: its loss or gradient is not finite", topic="not finite"
            )
