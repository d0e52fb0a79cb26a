"""`train` and `resume`: take the run, decide what is asked of it, and say how it ended."""

import os
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from lmstream import atomic
from lmstream.checkpoint.store import CheckpointStore
from lmstream.commands.changes import read_request, requested_changes, write_request
from lmstream.commands.corpora import Corpora
from lmstream.config import dotted
from lmstream.config.load import Overrides, parse_overrides
from lmstream.config.schema import Config
from lmstream.corpus.files import NoCorpusError
from lmstream.errors import InputError, LmstreamError, StopRequested
from lmstream.run.console import open_console
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.lock import hold
from lmstream.run.monitor import Monitor
from lmstream.run.report import resume_command
from lmstream.run.signals import StopSignals
from lmstream.run.status import Status, read_stored_status


def train(config: Config) -> dict[str, Any]:
    """Starts the run, or resumes it if it exists. Returns its status once it has finished or stopped."""
    return _take(RunDirectory.at(config.run), config, {})


def resume(run: str | os.PathLike[str] | None = None, overrides: Overrides = None) -> dict[str, Any]:
    """Resumes a run with its stored settings. Returns its status once it has finished or stopped."""
    return _take(RunDirectory.find(run), None, parse_overrides(overrides))


def _take(run: RunDirectory, given: Config | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    signals, existed, was_run = StopSignals(), run.path.exists(), run.request.exists()
    if not was_run and (theirs := run.contents()):
        raise InputError(
            f"{run.path} is not a run, and holds {theirs[0].name}, which a run would overwrite",
            "set `run` to a new folder",
        )
    with signals.caught(), hold(run):
        journal = Journal(run)
        try:
            return asdict(_obey(run, journal, given, overrides, signals))
        except InputError:
            # A mistake in the first command leaves nothing behind to get in the way of the corrected one.
            if not was_run and not journal.begun:
                _unmake(run, existed)
            raise


def _obey(
    run: RunDirectory,
    journal: Journal,
    given: Config | None,
    overrides: Mapping[str, Any],
    signals: StopSignals,
) -> Status:
    status = read_stored_status(run)
    request = read_request(run) if run.request.exists() else given
    assert request
    if journal.begun:
        changes = requested_changes(run, journal, dotted.differences(request, given) if given else overrides)
        config = dotted.changed(journal.config, changes)
        if not changes and _is_finished(run, status, config):
            open_console().say(
                f"{run.path} is already finished, at step {status.step:,}; its model is in {run.model}"
            )
            return status
        corpora = Corpora.reopen(run, journal.config.data, config.data)
    else:
        changes, config = {}, dotted.changed(given or request, overrides)
        corpora = Corpora.find(config.data)
        write_request(run, given or request)
    atomic.clear_leftovers(run.path)
    atomic.clear_leftovers(run.checkpoints)
    with open_console() as console:
        monitor = Monitor(run, status, console, signals)
        monitor.enter("starting", "loading torch")
        monitor.say(f"{'resuming' if journal.begun else 'starting'} {run.path}")
        try:
            from lmstream.commands.job import Job  # takes seconds, so the run has spoken first

            job = Job(run, journal, config, changes, corpora, monitor)
            job.train(on_recorded=lambda: write_request(run, given or request))
        except StopRequested:
            _end(monitor, "stopped", f"go on with: {resume_command(run.path)}")
        except Exception as error:
            _fail(monitor, error)
            raise
        else:
            monitor.update(eta_seconds=0.0)
            _end(monitor, "finished", f"the model is in {run.model}")
    return status


def _is_finished(run: RunDirectory, status: Status, config: Config) -> bool:
    steps = CheckpointStore(run.checkpoints).steps()
    if status.state != "finished" or max(steps, default=status.step) != status.step or not run.model.exists():
        return False
    # Other files in the same place are another corpus, and must not pass for finished.
    with suppress(NoCorpusError):
        Corpora.reopen(run, config.data, config.data)
    return True


def _end(monitor: Monitor, state: str, what_next: str) -> None:
    status = monitor.status
    monitor.enter(state)
    if status.texts:
        monitor.say(f"read so far: {status.texts}")
    for warning in status.warnings:
        monitor.log(f"warning: {warning}")
        monitor.console.warn(warning)
    monitor.say(f"{state} at step {status.step:,}, epoch {status.epoch:.4f}; {what_next}")


def _fail(monitor: Monitor, error: Exception) -> None:
    told = isinstance(error, LmstreamError)
    with suppress(OSError):  # the cause may be that nothing can be written
        monitor.log(f"error: {error}" if told else traceback.format_exc())
        monitor.update(error=str(error) if told else repr(error))
        monitor.enter("failed")


def _unmake(run: RunDirectory, keep_folder: bool) -> None:
    for path in [*run.contents(), run.lock]:
        path.unlink()
    if not keep_folder:
        with suppress(OSError):
            run.path.rmdir()
