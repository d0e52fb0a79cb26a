"""`train` and `resume`: take the run, and carry out what is asked of it."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmstream import atomic, phrases
from lmstream.checkpoint import consistency
from lmstream.checkpoint.store import CheckpointStore
from lmstream.config.load import Overrides, parse_overrides, to_yaml
from lmstream.config.schema import Config, TrainSettings
from lmstream.config.values import duration_seconds
from lmstream.data.corpora import Corpora
from lmstream.distributed.context import DistContext
from lmstream.distributed.launcher import exit_with_parent
from lmstream.distributed.process_group import ProcessGroup
from lmstream.distributed.rank_info import rank_info_from_env, under_torchrun
from lmstream.errors import InputError, LmstreamError, LostProcessError, StopRequested
from lmstream.formats import RUN_FORMAT, read_document
from lmstream.launch.changes import Request, ResolvedRequest, write_request
from lmstream.launch.lifecycle import attended, disk_errors_explained
from lmstream.launch.mirroring import attended_and_mirrored, restore_if_behind, stopped_early
from lmstream.launch.processes import Launch, processes_wanted
from lmstream.launch.resolve import orders_for
from lmstream.progress import ProgressCallback
from lmstream.run.console import open_console
from lmstream.run.directory import RunDirectory
from lmstream.run.heartbeat import BY_COMMAND
from lmstream.run.journal import Journal
from lmstream.run.lock import lock_run
from lmstream.run.reporter import StatusReporter
from lmstream.run.save_retry import JournalWriter
from lmstream.run.signals import Signals
from lmstream.run.status import Status, read_stored_status, status_text


def train(config: Config, *, signals: Signals | None = None) -> dict[str, Any]:
    """Starts the run, or resumes it if it exists. Returns its status once it has finished or stopped."""
    return take(Request(RunDirectory.at(config.run), config), signals or Signals())


def resume(
    run: str | os.PathLike[str] | None = None,
    overrides: Overrides = None,
    *,
    replan: bool = False,
    signals: Signals | None = None,
) -> dict[str, Any]:
    """Resumes a run with its stored settings. Returns its status once it has finished or stopped."""
    return take(
        Request(RunDirectory.find(run), None, parse_overrides(overrides), replan), signals or Signals()
    )


def _print(error: LmstreamError) -> None:
    phrases.write(sys.stderr, f"error: {phrases.printable(str(error))}\n")


def take(
    request: Request, signals: Signals, tell: Callable[[LmstreamError], None] = _print
) -> dict[str, Any]:
    """`tell` hears of an error that ends the process without being raised.

    That is a lost process, which this one is stuck waiting for; or a successor that has taken the run
    over, into whose directory unwinding would save.
    """

    def leave(error: LmstreamError) -> None:
        try:
            tell(error)
        finally:
            os._exit(error.exit_code)

    rank_info, dist = rank_info_from_env(), DistContext()
    if rank_info and rank_info.world_size > 1:
        timeout = (request.given.train if request.given else TrainSettings()).process_timeout
        dist = ProcessGroup(rank_info, signals, duration_seconds(timeout), leave)
    taking = _Taking(request.run, dist, signals, leave, may_launch=not rank_info)
    try:
        with signals.caught(), exit_with_parent(os.getppid() if under_torchrun() else None), dist.lifetime():
            status = taking.lead(request) if dist.is_main else taking.follow()
    except StopRequested:  # before the processes had met
        return asdict(stopped_early(request, signals))
    except LmstreamError as error:
        error.reported_elsewhere = not (dist.is_main or isinstance(error, LostProcessError))
        raise
    return asdict(status)


@dataclass(frozen=True)
class _Taking:
    run: RunDirectory
    dist: DistContext
    signals: Signals
    leave: Callable[[LmstreamError], None]  # ends the process at once, from any thread
    may_launch: bool

    def lead(self, request: Request) -> Status:
        run = self.run
        with disk_errors_explained(), ExitStack() as holding, ExitStack() as launching:
            existed, was_run = run.path.exists(), run.request.exists()
            run.check_is_ours()
            has_flock = holding.enter_context(lock_run(run, self.leave))
            if stopped := restore_if_behind(request, self.signals, partial(self.dist.broadcast, None)):
                return self._dismiss(stopped)
            journal, status = Journal(run), consistency.rebuilt(run, read_stored_status(run))
            try:
                atomic.clear_leftovers(run.path)
                atomic.clear_leftovers(run.checkpoints)
                if not (orders := orders_for(request, journal, status)):
                    return self._dismiss(status)
                guard = _unchanged_if_refused(run, status) if journal.started else nullcontext()
                if orders.begin_again:
                    journal.begin_again()
                processes = processes_wanted(orders, journal) if self.may_launch else 1
                if processes == 1:
                    with guard:
                        return self._carry_out(journal, orders, status, has_flock)
                open_console().info(f"starting {processes} processes for {run.path}")
                launch = launching.enter_context(Launch.prepared(request, processes))
                if run.stop_request.exists():  # the processes would take it for an old one
                    self.signals.request_stop(BY_COMMAND)
                    return stopped_early(request, self.signals)
                holding.close()  # the first of them takes the run
                return launch.run(run, self.signals)
            except InputError:
                # A mistake in the first command leaves nothing behind to get in the way of the corrected one.
                if not (was_run or Journal(run).started or consistency.sign_of_training(run, status)):
                    _unmake(run, existed)
                raise

    def follow(self) -> Status:
        """As the leader does, with its orders, and writing nothing."""
        os.environ.pop("NOTIFY_SOCKET", None)
        briefing: Any = None
        while not briefing:  # the leader may have a run to restore first
            briefing = self.dist.broadcast(None)
        if "status" in briefing:
            return Status(**briefing["status"])
        orders, journal = (
            ResolvedRequest.from_json(briefing["orders"]),
            Journal(self.run, briefing["journal"]),
        )
        status = Status(str(self.run.path))
        with attended(None, orders.config, status, self.signals, self.dist) as reporter:
            if not self.run.request.exists():
                raise InputError(
                    f"{self.run.path} is not on this machine", "set `run` to a folder that all machines share"
                )
            self._train(journal, orders, reporter)
        return status

    def _dismiss(self, status: Status) -> Status:
        self.dist.broadcast({"status": asdict(status)})
        return status

    def _carry_out(
        self, journal: Journal, orders: ResolvedRequest, status: Status, has_flock: bool
    ) -> Status:
        if orders.changed or orders.replan or orders.begin_again:
            # Changes wait there until the journal has them, so a stop or a kill cannot lose them.
            atomic.update_file(self.run.config, to_yaml(orders.config))
            if orders.given:  # or the command before it, given again, would pass for no change
                write_request(self.run, orders.given)
        if orders.begin_again:
            _forget_start(self.run, status)
        with attended_and_mirrored(self.run, orders.config, status, self.signals, self.dist) as reporter:
            reporter.info(f"{'resuming' if journal.started else 'starting'} {self.run.path}")
            for warning in orders.warnings:
                reporter.warn(warning)
            _warn_of_file_system(self.run, has_flock, reporter)
            journal.persist = JournalWriter(self.run, reporter).persist
            if self.dist.world_size > 1:
                reporter.set_state("starting", "waiting for the other processes")
                self.dist.broadcast({"orders": orders.to_json(), "journal": journal.entries})
            self._train(journal, orders, reporter)
        return status

    def _train(self, journal: Journal, orders: ResolvedRequest, reporter: StatusReporter) -> None:
        reporter.set_state("starting", "listing the corpus")
        corpora = _corpora_for(self.run, journal, orders, reporter.progress)
        reporter.set_state("starting", "loading torch")
        from lmstream.training.build import Job  # takes seconds, so the run has spoken first

        Job(self.run, journal, orders, corpora, reporter, self.dist).train()


def _warn_of_file_system(run: RunDirectory, has_flock: bool, reporter: StatusReporter) -> None:
    limits = []
    if not has_flock:
        limits.append(
            "has no flock, so a second start is refused only while this process shows signs of life"
        )
    if not atomic.sync(run.path):
        limits.append("cannot fsync a folder, so a power cut may lose the newest checkpoint")
    for limit in limits:
        reporter.warn(text := f"the file system of {run.path} {limit}")
        reporter.set_warning(text, None)  # or it would be said again at the end


def _corpora_for(
    run: RunDirectory, journal: Journal, orders: ResolvedRequest, on_progress: ProgressCallback
) -> Corpora:
    data = orders.config.data
    if not journal.started:
        return Corpora.find(data, on_progress)
    if orders.replan or (journal.plan and journal.plan > read_document(run.plan, RUN_FORMAT)["number"]):
        return Corpora.replan(run, journal.config.data, data, on_progress)
    return Corpora.reopen(run, journal.config.data, data, on_progress)


@contextmanager
def _unchanged_if_refused(run: RunDirectory, status: Status) -> Iterator[None]:
    """A resume that is refused before it has done anything is no restart. Only train.log tells of it."""

    def history() -> tuple[bytes | None, list[int]]:
        return _content(run.journal), CheckpointStore(run.checkpoints).steps()

    before, files = history(), {path: _content(path) for path in (run.config, run.request, run.status)}
    if status.write_error:  # the file is older than what is known
        files[run.status] = status_text(status).encode()
    try:
        yield
    except InputError:
        with suppress(OSError):  # the refusal is what must be told
            if not status.steps_since_start and history() == before:
                for path, content in files.items():
                    path.unlink(missing_ok=True) if content is None else atomic.write_file(path, content)
        raise


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _forget_start(run: RunDirectory, status: Status) -> None:
    """Removes what a start that took no step has recorded, as the model or the texts may be others now."""
    for path in (run.metrics, run.samples):
        path.unlink(missing_ok=True)
    if run.base.exists():
        atomic.remove_folder(run.base)
    status.evaluation = status.first_evaluation = status.texts = None


def _unmake(run: RunDirectory, keep_folder: bool) -> None:
    for path in [*run.contents(), run.lock]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    if not keep_folder:
        with suppress(OSError):
            run.path.rmdir()
