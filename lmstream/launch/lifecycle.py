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
from lmstream.distributed.context import DistContext
from lmstream.errors import LmstreamError, StopRequested
from lmstream.run.console import NullConsole, open_console
from lmstream.run.directory import NULL_RUN, RunDirectory
from lmstream.run.heartbeat import BY_COMMAND, Heartbeat
from lmstream.run.log_writer import BufferedLogWriter, NullLogWriter
from lmstream.run.records import RecordFile
from lmstream.run.report import (
    describe_briefly,
    describe_death,
    describe_regression,
    describe_stop,
    resume_command,
)
from lmstream.run.reporter import StatusReporter
from lmstream.run.signals import CTRL_C, Signals
from lmstream.run.status import LIVE_STATES, UNKNOWN, Status
from lmstream.run.systemd import notify_systemd
from lmstream.run.time_limit import MAX_TIME, TimeLimit
from lmstream.training.schedule import Progress, progress

BY_A_PERSON = (CTRL_C, BY_COMMAND)  # who does not want the scheduler to start the run again


@contextmanager
def attended(
    run: RunDirectory | None, config: Config, status: Status, signals: Signals, dist: DistContext
) -> Iterator[StatusReporter]:
    """Without a `run`, it is for a process that follows: all is kept track of, and nothing is said."""
    status.restarts += status.pid is not None
    earlier = replace(status)
    notify, log_writer = (config.notify.command, BufferedLogWriter()) if run else (None, NullLogWriter())
    with open_console() if run else NullConsole() as console:
        run = run or NULL_RUN
        reporter = StatusReporter(run, status, console, signals, notify, log_writer)
        if config.train.max_time:
            reporter.time_limit = TimeLimit(duration_seconds(config.train.max_time))
        _report_on_the_last_process(earlier, reporter)
        timeout = duration_seconds(config.train.process_timeout)
        dist.set_watchdog(timeout, lambda: status.progress_time, partial(_fail_at_once, run, reporter))
        try:
            heartbeat = Heartbeat(run, config.train, reporter)
            with (
                _folder_loss_explained(reporter),
                heartbeat.beating(),
                dist.sync_errors(),
                disk_errors_explained(),
            ):
                reporter.set_state("starting")
                notify_systemd("READY=1", f"STATUS={describe_briefly(status)}")
                yield reporter
        except StopRequested:
            _note_stop(run, config, reporter)
            code = 0 if signals.stop_reason in BY_A_PERSON else config.train.stop_exit_code
            _end(run, reporter, "stopped", code, f"go on with: {resume_command(run.path)}")
        except Exception as error:
            _fail(run, reporter, error)
            raise
        else:
            reporter.update(eta_seconds=0.0)
            _end(run, reporter, "finished", 0, f"the model is in {run.model}")
            reporter.alert("finish")
        finally:
            notify_systemd(f"STATUS={describe_briefly(status)}")
            reporter.close()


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


def note_metrics_gaps(run: RunDirectory, step: int, reporter: StatusReporter) -> None:
    """For a run that goes on from the checkpoint of `step`."""
    _note_gaps(run, consistency.metrics_gaps(run, reporter.status.metrics_gaps, step), reporter)


def _note_gaps(run: RunDirectory, gaps: list[list[int]], reporter: StatusReporter) -> None:
    reporter.update(metrics_gaps=gaps)
    reporter.set_warning("metrics", None)
    reporter.set_warning("metrics", consistency.describe_gaps(run, gaps))


def _note_unwritten_metrics(run: RunDirectory, reporter: StatusReporter) -> None:
    """They wait in memory, and end with the process."""
    if not reporter.folder.is_gone() and reporter.log_writer.is_behind(run.metrics):
        status, there = reporter.status, -1
        with suppress(OSError):
            there = RecordFile(run.metrics).last_step()
        _note_gaps(run, consistency.with_gap(status.metrics_gaps, there + 1, status.step), reporter)


@contextmanager
def _folder_loss_explained(reporter: StatusReporter) -> Iterator[None]:
    """Whatever fails once the run's folder is gone, that is the cause."""
    try:
        yield
    except (Exception, StopRequested):
        reporter.folder.check()
        raise
    reporter.folder.check()


def _report_on_the_last_process(earlier: Status, reporter: StatusReporter) -> None:
    said = list(earlier.warnings) if earlier.state == UNKNOWN else []
    if earlier.pid is not None and earlier.state in LIVE_STATES:
        said.append(f"the last process {describe_death(earlier)} at step {earlier.step:,}")
        if earlier.stop_reason != CTRL_C:
            reporter.update(state="dead", error=said[-1])
            reporter.alert("failure")
            reporter.update(error=None)
    if earlier.write_error:
        said.append(f"the last process could not keep its status: {earlier.write_error}")
    for message in said:
        reporter.warn(message)
        reporter.set_warning(message, None)


def _note_stop(run: RunDirectory, config: Config, reporter: StatusReporter) -> None:
    status = reporter.status
    reporter.update(stop_reason=reporter.signals.stop_reason)
    if not status.steps_since_start:
        # The figures may still be those of a process that was killed past its checkpoint.
        reporter.update(
            **consistency.saved_progress(run) or ({} if status.checkpoint else Progress()._asdict())
        )
        reporter.update(progress=progress(Progress(status.step, status.tokens, status.epoch), config.train))
    elif status.stop_reason == MAX_TIME and config.eval.every != "off":
        last = status.evaluation
        if last and last["step"] != status.step:
            reporter.warn(
                f"train.max_time left no time to evaluate step {status.step:,}, which takes about"
                f" {phrases.duration(last['seconds'])}: raise it, or run `lmstream eval`"
            )


def _end(run: RunDirectory, reporter: StatusReporter, state: str, exit_code: int, what_next: str) -> None:
    status = reporter.status
    reporter.set_warning("stall", None)
    _note_unwritten_metrics(run, reporter)
    reporter.store_warning("worse than the base model", describe_regression(status))
    reporter.update(exit_code=exit_code, stalled=False)
    reporter.set_state(state)
    if status.texts:
        reporter.info(f"read so far: {status.texts}")
    for warning in status.warnings:
        reporter.log_to_file(f"warning: {warning}")
        reporter.console.warn(warning)
    if state == "stopped" and not status.steps_since_start:
        reporter.info(f"{describe_stop(status)}; {what_next}")
    else:
        reporter.info(f"{state} at step {status.step:,}, epoch {status.epoch:.4f}; {what_next}")


def _fail(run: RunDirectory, reporter: StatusReporter, error: Exception) -> None:
    _note_unwritten_metrics(run, reporter)
    if isinstance(error, LmstreamError):
        reporter.log_to_file(f"error: {error}")
        reporter.update(error=str(error), exit_code=error.exit_code)
    else:
        reporter.log_to_file(traceback.format_exc())
        reporter.update(error=repr(error), exit_code=LmstreamError.exit_code)
    reporter.update(stalled=False)
    reporter.set_state("failed")
    reporter.alert("failure")


def _fail_at_once(run: RunDirectory, reporter: StatusReporter, error: LmstreamError) -> None:
    _fail(run, reporter, error)
    reporter.close()
