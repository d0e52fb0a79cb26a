"""Turns steps into status, metrics and warnings."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict
from typing import Any

from lmstream.data.counts import Counts
from lmstream.data.loader import DataLoader
from lmstream.data.report import TOPICS, describe_counts, warnings_for
from lmstream.engine.engine import Engine
from lmstream.errors import LmstreamError
from lmstream.model.flops import measure_peak_flops
from lmstream.run.live import LiveRun
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import StepRecord, as_record
from lmstream.run.report import describe_step
from lmstream.training.state import TrainState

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


class MetricsProcessor:
    def __init__(
        self,
        state: TrainState,
        engine: Engine,
        loader: DataLoader,
        metrics_log: MetricsLog,
        live: LiveRun,
        on_speed: Callable[[float], None] | None = None,
    ) -> None:
        """`on_speed` hears the tokens a second of the second step, as the first also warms up or compiles."""
        self._on_speed, self._datasheet_peak = on_speed, engine.device.datasheet_peak
        self._engine, self._peak, self._flops = engine, measure_peak_flops(engine.device), engine.flops
        self._state = state
        self._loader = loader
        self._metrics_log = metrics_log
        self._live, self._reporter = live, live.reporter
        self._logged_step = self._noted_step = state.step
        self._tokens, self._seconds = 0, 0.0  # since the last record
        self._began: tuple[float, float] | None = None  # the time and progress that the estimate counts from
        self._counts_version = -1
        self._publish()

    @contextmanager
    def timing_step(self) -> Iterator[None]:
        state, started = self._state, time.monotonic()
        tokens, skipped_steps, first = state.progress.tokens, state.skipped_steps, self._began is None
        began, progress_then = self._began = self._began or (started, state.fraction_done)
        seconds = self._reporter.status.seconds
        waited = seconds["data"] + seconds["saving"]
        yield
        now = time.monotonic()
        seconds["training"] += now - started - (seconds["data"] + seconds["saving"] - waited)
        self._tokens += state.progress.tokens - tokens
        self._seconds += now - started
        # By the wall clock, so that evaluations and saves are in the estimate.
        gained = state.fraction_done - progress_then
        eta = (now - began) * (1 - state.fraction_done) / gained if gained > 0 else None
        self._reporter.status.steps_since_start += 1
        self._publish(tokens_per_second=self._tokens / self._seconds, eta_seconds=eta)
        if state.skipped_steps > skipped_steps:
            self._note_skip()
            self.log()
        elif first:
            self._note_step()
        if first:
            self._began = (now, state.fraction_done)
        else:
            self._live.time_limit.step_seconds = now - started
        if self._on_speed and (not first or state.fraction_done == 1):
            self._on_speed((state.progress.tokens - tokens) / (now - started))
            self._on_speed = None
        failure = self._live.log_writer.failure
        if failure and now - failure.since > _LONGEST_LOG_FAILURE:
            raise LmstreamError(
                f"cannot write {failure.path}, for an hour now: {failure.error.strerror}",
                "check the space and the permissions there, and resume",
            )

    def log(self) -> None:
        state = self._state
        if state.last is None or state.step == self._logged_step:
            return
        operations = (self._engine.flops - self._flops) / self._seconds
        step = StepRecord(
            **state.progress._asdict(),
            **asdict(state.last),
            tokens_per_second=self._tokens / self._seconds,
            skipped_steps=state.skipped_steps,
            position=state.position,
            mfu=operations / self._peak,
            datasheet_mfu=self._datasheet_peak and operations / self._datasheet_peak,
            time_shares=time_shares(self._reporter.status.seconds),
            time=time.time(),
        )
        self._metrics_log.add(as_record(step))
        self._note_step()
        self._logged_step, self._tokens, self._seconds = step.step, 0, 0.0
        self._flops = self._engine.flops

    def _publish(self, **pace: float | None) -> None:
        state, result = self._state, self._state.last
        last = {
            "loss": result and result.loss,
            "lr": result and result.lr,
            "epochs": result.epochs if result else {},
        }
        self._reporter.update(
            **state.progress._asdict(),
            **last,
            **pace,
            progress=state.fraction_done,
            skipped_steps=state.skipped_steps,
        )
        if self._counts_version != self._loader.counts_version:
            self._counts_version, counts = self._loader.counts_version, self._loader.counts
            self._reporter.update(texts=describe_counts(counts), **_numbers_of(counts))
            for problem in self._loader.take_problems():
                self._reporter.log_to_file(f"skipped {problem}")
            warnings = warnings_for(counts)
            for topic in TOPICS:
                self._reporter.set_warning(topic, warnings.get(topic))

    def _note_step(self) -> None:
        if self._noted_step != self._state.step:
            self._noted_step = self._state.step
            self._reporter.routine(describe_step(self._reporter.status))

    def _note_skip(self) -> None:
        last, step = self._state.last, self._state.step
        if last and last.loss is not None and last.loss_scale:
            # Routine: this is how dynamic loss scaling finds its scale.
            self._reporter.routine(
                f"step {step:,}: skipped, as the gradient overflowed at loss scale {last.loss_scale:g}"
            )
        else:
            self._reporter.warn(
                f"step {step:,} was skipped: its loss or gradient is not finite", topic="not finite"
            )
