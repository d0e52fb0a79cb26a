"""Reports a run's start and its end (finished, stopped or failed), and runs the heartbeat in between."""

import errno
import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from lmstream.base import disk, phrases
from lmstream.base.config.schema import Config
from lmstream.base.config.values import duration_seconds
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import LmstreamError, StopRequested
from lmstream.base.redaction import redact_text
from lmstream.base.run_directory import NULL_RUN, RunDirectory, resume_command
from lmstream.base.secrets import SecretsFile
from lmstream.base.signals import BY_CALLBACK, CTRL_C, Signals
from lmstream.engine.distributed.context import DistContext
from lmstream.run.console import NullConsole, open_console
from lmstream.run.describe import describe_briefly, describe_death, describe_regression, describe_stop
from lmstream.run.heartbeat import BY_COMMAND, Heartbeat
from lmstream.run.live import MAX_TIME, FolderWatcher, LiveRun, TimeLimit
from lmstream.run.log_writer import BufferedLogWriter, NullLogWriter
from lmstream.run.records import RecordFile
from lmstream.run.reporter import StatusReporter
from lmstream.run.request import Request
from lmstream.run.status import LIVE_STATES, UNKNOWN, Status
from lmstream.run.systemd import notify_systemd
from lmstream.run.trackers.processes import SenderProcesses
from lmstream.run.trackers.tracker import checked_trackers
from lmstream.training.checkpoint import consistency
from lmstream.training.loop.schedule import Progress, fraction_done
from lmstream.training.start.context import set_metrics_gaps

_ASKED_FOR = (CTRL_C, BY_COMMAND, BY_CALLBACK)


@contextmanager
def live_run(
    run: RunDirectory, config: Config, status: Status, signals: Signals, dist: DistContext
) -> Iterator[LiveRun]:
    """Swallows a StopRequested, and records other exceptions as a failure. Only rank 0 writes or prints."""
    status.restarts += status.pid is not None
    earlier, settings = replace(status), config.train
    run, wants_alerts = run if dist.is_main else NULL_RUN, dist.is_main and config.notify.command
    notify = SecretsFile.read(run.secrets).command if wants_alerts else None
    log_writer = BufferedLogWriter() if dist.is_main else NullLogWriter()
    with open_console() if dist.is_main else NullConsole() as console:
        reporter = StatusReporter(run, status, console, signals.check, notify, log_writer)
        time_limit = TimeLimit(duration_seconds(settings.max_time) if settings.max_time else math.inf)
        live = LiveRun(run, reporter, log_writer, signals, time_limit, FolderWatcher(run))
        live.folder.on_move.append(lambda moved: log_writer.redirect(run.path, moved.path))
        if wants_alerts and not notify:
            reporter.warn(
                f"no alert will be sent: notify.command is kept only in {run.secrets}, which no mirror has\n"
                "  give the setting again, on the command line or in the settings file"
            )
        _report_previous_process(earlier, reporter)
        timeout = duration_seconds(settings.process_timeout)
        senders = SenderProcesses(run, [], reporter)
        dist.set_watchdog(timeout, lambda: status.progress_time, partial(_report_lost_process, live))
        try:
            with (
                _explaining_lost_folder(live.folder),
                Heartbeat(live, duration_seconds(settings.stall_after)).running(),
                dist.sync_errors(),
                disk_errors_explained(),
            ):
                reporter.set_state("starting")
                notify_systemd("READY=1", f"STATUS={describe_briefly(status)}")
                if dist.is_main:
                    senders = SenderProcesses(run, checked_trackers(config), reporter)
                yield live
        except StopRequested:
            _record_stop(live, config)
            what_next = f"go on with: {resume_command(run.path)}"
            _report_end(live, "stopped", stop_exit_code(signals, config), what_next)
        except Exception as error:
            _report_failure(live, error)
            raise
        else:
            status.eta_seconds = 0.0
            where = f"the model is in {run.model}" if run.model.exists() else "nothing is exported"
            _report_end(live, "finished", 0, where)
            reporter.alert("finish")
        finally:
            notify_systemd(f"STATUS={describe_briefly(status)}")
            senders.close(wait=status.state == "finished")
            reporter.close()


def stop_exit_code(signals: Signals, config: Config | None) -> int:
    """A stop that a person asked for exits 0, so that a scheduler does not start the run again."""
    return config.train.stop_exit_code if config and signals.stop_reason not in _ASKED_FOR else 0


def stopped_early(request: Request, signals: Signals) -> Status:
    """Returns the status for a stop that came before the run was read. It is not written to disk."""
    return Status(str(request.run.path), "stopped", exit_code=stop_exit_code(signals, request.given))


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


@contextmanager
def _explaining_lost_folder(folder: FolderWatcher) -> Iterator[None]:
    """If the run's folder is gone, reports that in place of whatever error it has caused."""
    try:
        yield
    except (Exception, StopRequested):
        folder.check()
        raise
    folder.check()


def _report_previous_process(earlier: Status, reporter: StatusReporter) -> None:
    """Warns if the run's last process was killed, or could not write its status."""
    messages = list(earlier.warnings) if earlier.state == UNKNOWN else []
    if earlier.pid is not None and earlier.state in LIVE_STATES:
        messages.append(f"the last process {describe_death(earlier)} at step {earlier.step:,}")
        if earlier.stop_reason != CTRL_C:
            with reporter.updating() as status:
                status.state = "dead"
                status.error = messages[-1]
            reporter.alert("failure")
            reporter.status.error = None
    if earlier.write_error:
        messages.append(f"the last process could not keep its status: {earlier.write_error}")
    for message in messages:
        reporter.warn(message)
        reporter.set_warning(message, None)


def _record_stop(live: LiveRun, config: Config) -> None:
    reporter, status = live.reporter, live.reporter.status
    status.stop_reason = live.signals.stop_reason
    if not status.steps_since_start:
        # The status may still have the counters of a process that was killed after its last checkpoint.
        if not (consistency.restore_progress(live.directory, status) or status.checkpoint):
            status.step, status.tokens, status.epoch = Progress()
        done = Progress(status.step, status.tokens, status.epoch)
        status.progress = None if config.is_endless else fraction_done(done, config)
    elif status.stop_reason == MAX_TIME and config.eval.every != "off":
        last = status.evaluation
        if last and last["step"] != status.step:
            reporter.warn(
                f"train.max_time left no time to evaluate step {status.step:,}, which takes about"
                f" {phrases.duration(last['seconds'])}: raise it, or run `lmstream eval`"
            )


def _record_unwritten_metrics(live: LiveRun) -> None:
    """Records a gap for metrics that could not be written, because they are lost when the process ends."""
    if not live.folder.is_gone() and live.log_writer.has_unwritten(live.directory.metrics):
        status, written = live.reporter.status, -1
        with suppress(OSError):
            written = RecordFile(live.directory.metrics).last_step()
        gaps = consistency.with_gap(status.metrics_gaps, written + 1, status.step)
        set_metrics_gaps(live, gaps)


def _report_end(live: LiveRun, state: str, exit_code: int, what_next: str) -> None:
    reporter, status = live.reporter, live.reporter.status
    reporter.set_warning("stall", None)
    _record_unwritten_metrics(live)
    reporter.store_warning("worse than the base model", describe_regression(status))
    status.exit_code = exit_code
    status.stalled = False
    was_waiting = status.state == "waiting"
    reporter.set_state(state)
    if status.texts:
        reporter.info(f"read so far: {status.texts}")
    for warning in status.warnings:
        reporter.log_to_file(f"warning: {warning}")
        reporter.console.warn(warning)
    if state == "stopped" and not (status.steps_since_start or was_waiting):
        reporter.info(f"{describe_stop(status)}; {what_next}")
    else:
        reporter.info(f"{state} at step {status.step:,}, epoch {status.epoch:.4f}; {what_next}")


def _report_failure(live: LiveRun, error: Exception) -> None:
    reporter = live.reporter
    _record_unwritten_metrics(live)
    status = reporter.status
    if isinstance(error, LmstreamError):
        reporter.log_to_file(f"error: {error}")
        status.error = str(error)
        status.exit_code = error.exit_code
    else:
        reporter.log_to_file(redact_text(traceback.format_exc()))
        status.error = redact_text(repr(error))
        status.exit_code = LmstreamError.exit_code
    status.stalled = False
    reporter.set_state("failed")
    reporter.alert("failure")


def _report_lost_process(live: LiveRun, error: LmstreamError) -> None:
    """Runs in the watchdog's thread, just before it ends this process."""
    _report_failure(live, error)
    live.reporter.close()
