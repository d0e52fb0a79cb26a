"""`train` and `resume`: take the run, and decide what is asked of it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

from lmstream import atomic
from lmstream.checkpoint.store import CheckpointStore
from lmstream.commands.attendance import attended
from lmstream.commands.changes import Orders, check_length, read_request, requested_changes, write_request
from lmstream.commands.corpora import Corpora
from lmstream.config import dotted
from lmstream.config.load import Overrides, parse_overrides, to_yaml
from lmstream.config.schema import Config
from lmstream.corpus.files import NoCorpusError
from lmstream.errors import InputError
from lmstream.formats import RUN_FORMAT, read_document
from lmstream.run.console import open_console
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.lock import hold
from lmstream.run.signals import Signals
from lmstream.run.status import Status, read_stored_status
from lmstream.run.systemd import tell_systemd
from lmstream.watch import Watch


def train(config: Config, *, signals: Signals | None = None) -> dict[str, Any]:
    """Starts the run, or resumes it if it exists. Returns its status once it has finished or stopped."""
    return _take(RunDirectory.at(config.run), config, {}, False, signals or Signals())


def resume(
    run: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    replan: bool = False,
    signals: Signals | None = None,
) -> dict[str, Any]:
    """Resumes a run with its stored settings. Returns its status once it has finished or stopped."""
    return _take(RunDirectory.find(run), None, parse_overrides(overrides), replan, signals or Signals())


def _take(
    run: RunDirectory, given: Config | None, overrides: Mapping[str, Any], replan: bool, signals: Signals
) -> dict[str, Any]:
    existed, was_run = run.path.exists(), run.request.exists()
    run.check_is_ours()
    with signals.caught(), hold(run):
        journal = Journal(run)
        try:
            return asdict(_obey(run, journal, given, overrides, replan, signals))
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
    replan: bool,
    signals: Signals,
) -> Status:
    status = read_stored_status(run)
    atomic.clear_leftovers(run.path)
    atomic.clear_leftovers(run.checkpoints)
    if not journal.begun:
        write_request(run, config := dotted.changed(given or read_request(run), overrides))
        return _carry_out(run, journal, Orders(config), status, signals)
    request = read_request(run)  # refuses a run of a later format
    asked = dotted.differences(request, given) if given else overrides
    changes = requested_changes(run, journal, asked)
    orders = Orders(dotted.changed(journal.config, changes), changes, asked, given, replan)
    if changes or replan:
        with _pending(run, journal, orders.config):
            return _carry_out(run, journal, orders, status, signals)
    if not _is_finished(run, status):
        return _carry_out(run, journal, orders, status, signals)
    # Other files in the same place are another corpus, and must not pass for finished.
    with suppress(NoCorpusError):
        Corpora.reopen(run, orders.config.data, orders.config.data, sampling=True)
    tell_systemd("READY=1")  # a service that never says so counts as failed
    open_console().say(
        f"{run.path} is already finished, at step {status.step:,}; its model is in {run.model}"
    )
    return status


def _carry_out(
    run: RunDirectory, journal: Journal, orders: Orders, status: Status, signals: Signals
) -> Status:
    check_length(orders.config)
    with attended(run, orders.config, status, signals) as monitor:
        monitor.say(f"{'resuming' if journal.begun else 'starting'} {run.path}")
        corpora = _corpora_for(run, journal, orders, monitor.watch)
        monitor.enter("starting", "loading torch")
        from lmstream.commands.job import Job  # takes seconds, so the run has spoken first

        Job(run, journal, orders, corpora, monitor).train()
    return status


def _corpora_for(run: RunDirectory, journal: Journal, orders: Orders, watch: Watch) -> Corpora:
    data = orders.config.data
    if not journal.begun:
        return Corpora.find(data, watch)
    if orders.replan or (journal.plan and journal.plan > read_document(run.plan, RUN_FORMAT)["number"]):
        return Corpora.replan(run, journal.config.data, data, watch)
    return Corpora.reopen(run, journal.config.data, data, watch)


@contextmanager
def _pending(run: RunDirectory, journal: Journal, config: Config) -> Iterator[None]:
    """Changes wait in config.yaml until the journal has them, so a stop or a kill cannot lose them.

    If they are refused instead, the run is left as it was.
    """
    before, stood = (
        {path: path.read_text("utf-8") for path in (run.config, run.status) if path.exists()},
        journal.config,
    )
    atomic.update_file(run.config, to_yaml(config))
    try:
        yield
    except InputError:
        if journal.config == stood:
            for path, content in ({run.config: to_yaml(stood)} | before).items():
                atomic.update_file(path, content)
        raise


def _is_finished(run: RunDirectory, status: Status) -> bool:
    newest = max(CheckpointStore(run.checkpoints).steps(), default=status.step)
    return status.state == "finished" and newest == status.step and run.model.exists()


def _unmake(run: RunDirectory, keep_folder: bool) -> None:
    for path in [*run.contents(), run.lock]:
        path.unlink()
    if not keep_folder:
        with suppress(OSError):
            run.path.rmdir()
