"""Turns steps into status updates, metrics and warnings."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from lmstream.base import phrases
from lmstream.base.errors import LmstreamError
from lmstream.data.loader import DataLoader
from lmstream.data.report import TOPICS, describe_counts
from lmstream.engine.engine import Engine
from lmstream.engine.model.flops import measure_peak_flops
from lmstream.run.describe import describe_step
from lmstream.run.live import LiveRun
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import StepRecord, as_record
from lmstream.run.worst_blocks import WORST_BLOCKS
from lmstream.training.loop.loss_interval import LossInterval
from lmstream.training.loop.state import TrainState

_LONGEST_LOG_FAILURE = 3600.0  # until then, unwritten records wait in memory
_STEPS_TIMED = 1000
# The fields of Counts that the status has too, under the same names as in `prepare --json`.


@dataclass
class MetricsProcessor:
    """Times the steps, keeps the status up to date, and writes the training records."""

    state: TrainState
    engine: Engine
    loader: DataLoader
    metrics_log: MetricsLog
    live: LiveRun
    on_speed: Callable[[float], None] | None  # is told the second step's tokens a second; the first warms up

    def __post_init__(self) -> None:
        self._reporter = self.live.reporter
        with self.engine.cpu_kernels.in_use():
            self._peak = measure_peak_flops(self.engine.device)
        self._logged_step = self._printed_step = self.state.step
        self._tokens, self._seconds, self._flops = 0, 0.0, self.engine.flops  # since the last record
        self._began: tuple[float, float] | None = None  # the time and fraction done that the ETA counts from
        self._counts_version, self._config = -1, self.state.config
        self._step_times: deque[float] = deque(maxlen=_STEPS_TIMED)
        self._update_status()

    @contextmanager
    def timing_step(self, started: float) -> Iterator[None]:
        """Times a step whose batch was asked for at the time `started`."""
        state, fetched = self.state, time.monotonic()
        tokens, skipped_steps, first = state.progress.tokens, state.skipped_steps, self._began is None
        began, progress_then = self._began = self._began or (started, state.fraction_done)
        seconds = self._reporter.status.seconds
        waited = seconds["data"] + seconds["saving"]
        yield
        now = time.monotonic()
        seconds["training"] += now - fetched - (seconds["data"] + seconds["saving"] - waited)
        self._tokens += state.progress.tokens - tokens
        self._seconds += now - started
        # The ETA uses the wall clock, so that it includes evaluations and saves.
        gained = state.fraction_done - progress_then
        eta = (now - began) * (1 - state.fraction_done) / gained if gained > 0 else None
        with self._reporter.updating() as status:
            status.steps_since_start += 1
            status.tokens_per_second = self._tokens / self._seconds
            status.eta_seconds = eta
            self._update_status()
        if state.skipped_steps > skipped_steps:
            self._report_skip()
            self.log()
        elif first:
            self._print_step()
        if first:
            self._began = (now, state.fraction_done)
        else:
            self.live.time_limit.step_seconds = now - started
            self._step_times.append(now - started)
        if self.on_speed and (not first or state.finished):
            self.on_speed((state.progress.tokens - tokens) / (now - started))
            self.on_speed = None
        failure = self.live.log_writer.failure
        if failure and now - failure.since > _LONGEST_LOG_FAILURE:
            raise LmstreamError(
                f"cannot write {failure.path}, for an hour now: {failure.error.strerror}",
                "check the space and the permissions there, and resume",
            )

    def step_seconds(self, timed_for: float) -> float | None:
        """The mean time of the latest steps, once that many seconds of them have been timed."""
        times, status = self._step_times, self._reporter.status
        if sum(times) > timed_for or len(times) == _STEPS_TIMED:
            return sum(times) / len(times)
        if timed_for or not (status.step and status.tokens_per_second):
            return None
        return status.tokens / status.step / status.tokens_per_second  # as an earlier process measured it

    def refresh(self, restart_eta: bool = False) -> None:
        """Updates the status between steps: after a change of settings, or when told to `restart_eta`."""
        if restart_eta or self._config is not self.state.config:
            self._config = self.state.config
            self._began = self._began and (time.monotonic(), self.state.fraction_done)
            self._reporter.status.eta_seconds = None
            self._update_status()

    def log(self) -> None:
        state = self.state
        if state.last is None or state.step == self._logged_step:
            return
        operations = (self.engine.flops - self._flops) / self._seconds
        seconds, datasheet_peak = self._reporter.status.seconds, self.engine.device.datasheet_peak
        shares = {kind: round(each / sum(seconds.values()), 5) for kind, each in seconds.items()}
        step = StepRecord(
            **state.progress._asdict(),
            **asdict(state.last),
            tokens_per_second=self._tokens / self._seconds,
            skipped_steps=state.skipped_steps,
            position=state.position,
            mfu=operations / self._peak,
            datasheet_mfu=datasheet_peak and operations / datasheet_peak,
            time_shares={"compute": shares.pop("training"), **shares},
            time=time.time(),
            progress=self._reporter.status.progress,
            eta_seconds=self._reporter.status.eta_seconds,
            memory_bytes=self.engine.device.memory_in_use(),
        )
        self._logged_step, self._tokens, self._seconds = step.step, 0, 0.0
        self._flops = self.engine.flops
        interval = state.interval
        losses = {
            "loss_mean": interval.mean,
            "loss_max": interval.highest,
            "loss_max_step": interval.highest_step,
            "source_losses": interval.source_losses,
            WORST_BLOCKS: [list(block) for block in interval.worst],
        }
        self.metrics_log.add(as_record(step) | losses)
        self._print_step()
        if not isinstance(state.config.log.every, int):
            state.interval = LossInterval()

    def _update_status(self) -> None:
        state, result, cooldown = self.state, self.state.last, self.state.cooldown
        with self._reporter.updating() as status:
            status.step, status.tokens, status.epoch = state.progress
            status.loss = result.loss if result else None
            status.lr = result.lr if result else None
            status.epochs = result.epochs if result else {}
            status.progress = None if state.config.is_endless else state.fraction_done
            status.cooldown_from = cooldown.step if cooldown else None
            status.skipped_steps = state.skipped_steps
        if self._counts_version != self.loader.counts_version:
            self._counts_version, counts = self.loader.counts_version, self.loader.counts
            with self._reporter.updating() as status:
                status.texts = describe_counts(counts)
                status.kept_texts = counts.texts
                status.rejected_texts = counts.rejected_texts
                status.rejected = dict(counts.rejected)
                status.rejected_share = counts.rejected_share
                status.noted = dict(counts.noted)
                status.blocks = counts.blocks
                status.leftover_tokens = counts.leftover_tokens
            for problem in self.loader.take_problems():
                self._reporter.log_to_file(f"skipped {problem}")
            warnings = self.loader.warnings()
            for topic in TOPICS:
                self._reporter.set_warning(topic, warnings.get(topic))

    def _print_step(self) -> None:
        if self._printed_step != self.state.step:
            self._printed_step = self.state.step
            self._reporter.routine(
                describe_step(self._reporter.status) + _describe_interval(self.state.interval)
            )

    def _report_skip(self) -> None:
        last, step = self.state.last, self.state.step
        if last and last.loss is not None and last.loss_scale:
            # This needs no warning, since overflows are how dynamic loss scaling finds its scale.
            cause = f"the gradient overflowed at loss scale {last.loss_scale:g}"
            self._reporter.routine(f"step {step:,}: skipped, as {cause}")
        else:
            warning = f"step {step:,} was skipped: its loss or gradient is not finite"
            self._reporter.warn(warning, topic="not finite")


def _describe_interval(interval: LossInterval) -> str:
    if interval.steps < 2:
        return ""
    highest = f"{phrases.decimal(interval.highest)} at step {interval.highest_step:,}"
    return f"  mean loss {phrases.decimal(interval.mean)}, highest {highest}"
