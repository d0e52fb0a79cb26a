"""Stays with a run from its first word to its last, and says how it ended."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from lmstream import disk, phrases
from lmstream.checkpoint import consistency
from lmstream.config.schema import Config
from lmstream.config.values import duration_seconds
from lmstream.disk import mount_errors_explained
from lmstream.distributed.context import Cluster
from lmstream.errors import LmstreamError, StopRequested
from lmstream.run.console import MuteConsole, open_console
from lmstream.run.directory import NOWHERE, RunDirectory
from lmstream.run.heartbeat import BY_COMMAND, Heartbeat
from lmstream.run.log_writer import MuteScribe, Scribe
from lmstream.run.records import RecordFile
from lmstream.run.report import (
    describe_briefly,
    describe_death,
    describe_regression,
    describe_stop,
    resume_command,
)
from lmstream.run.reporter import Monitor
from lmstream.run.signals import CTRL_C, Signals
from lmstream.run.status import LIVE_STATES, UNKNOWN, Status
from lmstream.run.systemd import tell_systemd
from lmstream.run.time_limit import MAX_TIME, TimeLimit
from lmstream.training.schedule import Mileage, progress

BY_A_PERSON = (CTRL_C, BY_COMMAND)  # who does not want the scheduler to start the run again


@contextmanager
def attended(
    run: RunDirectory | None, config: Config, status: Status, signals: Signals, cluster: Cluster
) -> Iterator[Monitor]:
    """Without a `run`, it is for a process that follows: all is kept track of, and nothing is said."""
    status.restarts += status.pid is not None
    earlier = replace(status)
    notify, scribe = (config.notify.command, Scribe()) if run else (None, MuteScribe())
    with open_console() if run else MuteConsole() as console:
        run = run or NOWHERE
        monitor = Monitor(run, status, console, signals, notify, scribe)
        if config.train.max_time:
            monitor.time_limit = TimeLimit(duration_seconds(config.train.max_time))
        _report_on_the_last_process(earlier, monitor)
        timeout = duration_seconds(config.train.process_timeout)
        cluster.keep_watch(timeout, lambda: status.progress_time, partial(_fail_at_once, run, monitor))
        try:
            heartbeat = Heartbeat(run, config.train, monitor)
            with (
                _folder_loss_explained(monitor),
                heartbeat.beating(),
                cluster.together(),
                disk_errors_explained(),
            ):
                monitor.enter("starting")
                tell_systemd("READY=1", f"STATUS={describe_briefly(status)}")
                yield monitor
        except StopRequested:
            _note_stop(run, config, monitor)
            code = 0 if signals.stop_reason in BY_A_PERSON else config.train.stop_exit_code
            _end(run, monitor, "stopped", code, f"go on with: {resume_command(run.path)}")
        except Exception as error:
            _fail(run, monitor, error)
            raise
        else:
            monitor.update(eta_seconds=0.0)
            _end(run, monitor, "finished", 0, f"the model is in {run.model}")
            monitor.alert("finish")
        finally:
            tell_systemd(f"STATUS={describe_briefly(status)}")
            monitor.close()


@contextmanager
def disk_errors_explained() -> Iterator[None]:
    try:
        with mount_errors_explained("the disk"):
            yield
    except OSError as error:
        if not (error.filename or disk.is_full(error) or error.errno == errno.EFBIG):
            raise
        raise LmstreamError(
            f"cannot use {error.filename or 'the disk'}: {error.strerror or phrases.first_line(error)}",
            "check the space and the permissions there, and resume",
        ) from error


def note_metrics_gaps(run: RunDirectory, step: int, monitor: Monitor) -> None:
    """For a run that goes on from the checkpoint of `step`."""
    _note_gaps(run, consistency.metrics_gaps(run, monitor.status.metrics_gaps, step), monitor)


def _note_gaps(run: RunDirectory, gaps: list[list[int]], monitor: Monitor) -> None:
    monitor.update(metrics_gaps=gaps)
    monitor.stand_by("metrics", None)
    monitor.stand_by("metrics", consistency.describe_gaps(run, gaps))


def _note_unwritten_metrics(run: RunDirectory, monitor: Monitor) -> None:
    """They wait in memory, and end with the process."""
    if not monitor.folder.is_gone() and monitor.scribe.is_behind(run.metrics):
        status, there = monitor.status, -1
        with suppress(OSError):
            there = RecordFile(run.metrics).last_step()
        _note_gaps(run, consistency.with_gap(status.metrics_gaps, there + 1, status.step), monitor)


@contextmanager
def _folder_loss_explained(monitor: Monitor) -> Iterator[None]:
    """Whatever fails once the run's folder is gone, that is the cause."""
    try:
        yield
    except (Exception, StopRequested):
        monitor.folder.check()
        raise
    monitor.folder.check()


def _report_on_the_last_process(earlier: Status, monitor: Monitor) -> None:
    said = list(earlier.warnings) if earlier.state == UNKNOWN else []
    if earlier.pid is not None and earlier.state in LIVE_STATES:
        said.append(f"the last process {describe_death(earlier)} at step {earlier.step:,}")
        if earlier.stop_reason != CTRL_C:
            monitor.update(state="dead", error=said[-1])
            monitor.alert("failure")
            monitor.update(error=None)
    if earlier.write_error:
        said.append(f"the last process could not keep its status: {earlier.write_error}")
    for message in said:
        monitor.warn(message)
        monitor.stand_by(message, None)


def _note_stop(run: RunDirectory, config: Config, monitor: Monitor) -> None:
    status = monitor.status
    monitor.update(stop_reason=monitor.signals.stop_reason)
    if not status.steps_since_start:
        # The figures may still be those of a process that was killed past its checkpoint.
        monitor.update(
            **consistency.saved_progress(run) or ({} if status.checkpoint else Mileage()._asdict())
        )
        monitor.update(progress=progress(Mileage(status.step, status.tokens, status.epoch), config.train))
    elif status.stop_reason == MAX_TIME and config.eval.every != "off":
        last = status.evaluation
        if last and last["step"] != status.step:
            monitor.warn(
                f"train.max_time left no time to evaluate step {status.step:,}, which takes about"
                f" {phrases.duration(last['seconds'])}: raise it, or run `lmstream eval`"
            )


def _end(run: RunDirectory, monitor: Monitor, state: str, exit_code: int, what_next: str) -> None:
    status = monitor.status
    monitor.stand_by("stall", None)
    _note_unwritten_metrics(run, monitor)
    monitor.keep("worse than the base model", describe_regression(status))
    monitor.update(exit_code=exit_code, stalled=False)
    monitor.enter(state)
    if status.texts:
        monitor.say(f"read so far: {status.texts}")
    for warning in status.warnings:
        monitor.log(f"warning: {warning}")
        monitor.console.warn(warning)
    if state == "stopped" and not status.steps_since_start:
        monitor.say(f"{describe_stop(status)}; {what_next}")
    else:
        monitor.say(f"{state} at step {status.step:,}, epoch {status.epoch:.4f}; {what_next}")


def _fail(run: RunDirectory, monitor: Monitor, error: Exception) -> None:
    _note_unwritten_metrics(run, monitor)
    if isinstance(error, LmstreamError):
        monitor.log(f"error: {error}")
        monitor.update(error=str(error), exit_code=error.exit_code)
    else:
        monitor.log(traceback.format_exc())
        monitor.update(error=repr(error), exit_code=LmstreamError.exit_code)
    monitor.update(stalled=False)
    monitor.enter("failed")
    monitor.alert("failure")


def _fail_at_once(run: RunDirectory, monitor: Monitor, error: LmstreamError) -> None:
    _fail(run, monitor, error)
    monitor.close()
