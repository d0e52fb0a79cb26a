"""Carries out a `train` or `resume` command: opens the run, and trains it here or in new processes."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lmstream.base import atomic, disk, phrases
from lmstream.base.config.load import to_yaml
from lmstream.base.config.schema import TrainSettings
from lmstream.base.config.values import duration_seconds
from lmstream.base.errors import InputError, LmstreamError, LostProcessError, StopRequested
from lmstream.base.imports import gc_frozen, gc_is_frozen, gc_paused, import_transformers
from lmstream.base.progress import ProgressCallback
from lmstream.base.run_directory import RunDirectory
from lmstream.base.secrets import SecretsFile
from lmstream.base.signals import Signals
from lmstream.base.start_cache import StartCache
from lmstream.data.corpora import Corpora, NoTextYetError
from lmstream.data.tokenizer import hub
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.distributed.launcher import exit_with_parent
from lmstream.engine.distributed.process_group import ProcessGroup
from lmstream.engine.distributed.rank_info import rank_info_from_env, under_torchrun
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.journal import Journal, JournalReader
from lmstream.run.live import LiveRun
from lmstream.run.lock import lock_run
from lmstream.run.reporter import StatusReporter
from lmstream.run.request import Request, ResolvedRequest, write_request
from lmstream.run.save_retry import JournalWriter
from lmstream.run.status import Status, read_stored_status, status_text
from lmstream.training.checkpoint import consistency
from lmstream.training.launch.lifecycle import disk_errors_explained, live_run, stopped_early
from lmstream.training.launch.mirroring import mirrored_live_run, restore_if_behind
from lmstream.training.launch.processes import process_count, train_in_workers
from lmstream.training.launch.resolve import has_trained, resolve
from lmstream.training.launch.run_secrets import secrets_in_use, store_secrets, use_secrets
from lmstream.training.start.context import RunContext
from lmstream.training.start.stored_plan import open_corpora

_NO_FLOCK = "has no flock, so a second start is refused only while this process shows signs of life"
_LOOK_SECONDS = 2.0


def launch(
    request: Request, signals: Signals, on_abort: Callable[[LmstreamError], None] | None = None
) -> dict[str, Any]:
    """Returns the run's status once it has finished or stopped. Only `worker.py` passes `on_abort`.

    Two errors end the process from another thread, and are printed or given to `on_abort` instead of raised:
    the loss of a process that this one is waiting for, and the loss of the run's lock to a successor.
    """

    def abort(error: LmstreamError) -> None:
        try:
            if on_abort:
                on_abort(error)
            else:
                phrases.write(sys.stderr, f"error: {phrases.printable(str(error))}\n")
        finally:
            os._exit(error.exit_code)

    rank_info, dist = rank_info_from_env(), DistContext()
    if rank_info and rank_info.world_size > 1:
        timeout = (request.given.train if request.given else TrainSettings()).process_timeout
        dist = ProcessGroup(rank_info, signals, duration_seconds(timeout), abort)
    parent = os.getppid() if under_torchrun() and not on_abort else None  # a worker watches its parent itself
    opener = _RunOpener(request, dist, signals, Status(str(request.run.path)))
    try:
        with signals.installed(), exit_with_parent(parent), dist.lifetime(), ExitStack() as stack:
            if dist.is_main:
                context = opener.open_on_main(stack, abort, may_spawn=not rank_info)
            else:
                context = opener.open_on_other_rank(stack)
            if context:
                context.live.reporter.set_state("starting", "loading torch")
                with gc_paused():  # this takes seconds, so the run has reported first
                    was_frozen = gc_is_frozen()  # then the calling program sees to that
                    _work_ahead(context, stack)
                    _load_torch()
                    from lmstream.training.run import run_training

                    if not was_frozen:
                        stack.enter_context(gc_frozen())
                run_training(context, request.is_trial)
    except StopRequested:  # before the processes had found each other
        return asdict(stopped_early(request, signals))
    except LmstreamError as error:
        error.reported_elsewhere = not (dist.is_main or isinstance(error, LostProcessError))
        raise
    return asdict(opener.status)


@gc_paused()
def _load_torch() -> None:
    import_transformers()
    import_module("lmstream.training.run")


def _work_ahead(context: RunContext, stack: ExitStack) -> None:
    """Begins what only needs the disk or the network, which can go on while Python imports torch."""
    config, store = context.request.config, context.store
    if not (steps := store.steps()):
        stack.enter_context(hub.listing_ahead(config.model.name))
    elif context.dist.is_main:
        base = [context.run.base] if config.lora.rank else []
        store.verify_ahead([store.path(steps[-1]), *base])


@dataclass
class _RunOpener:
    """Opens a run for training, leaving on `stack` whatever must be closed after it.

    Its methods return None if this process has nothing to train. `status` then has the outcome.
    """

    request: Request
    dist: DistContext
    signals: Signals
    status: Status

    def open_on_main(
        self, stack: ExitStack, abort: Callable[[LmstreamError], None], may_spawn: bool
    ) -> RunContext | None:
        """Locks the run, restores it from its mirror, and works out what the request changes."""
        request, run = self.request, self.request.run
        stack.enter_context(disk_errors_explained())
        lock = stack.enter_context(ExitStack())
        existed, was_run = run.path.exists(), run.request.exists()
        run.check_no_foreign_files()
        has_flock = lock.enter_context(lock_run(run, abort))
        reader = JournalReader(run)
        with secrets_in_use(run, request.given, reader):
            stopped = restore_if_behind(request, reader, self.signals, partial(self.dist.broadcast, None))
        if stopped:
            self.status = stopped
            return self._end_without_training()
        journal, self.status = reader.latest(), consistency.recover_status(run, read_stored_status(run))
        if not was_run:
            stack.enter_context(_removed_if_refused(run, self.status, keep_folder=existed))
        atomic.clear_leftovers(run.path)
        if request.store_inputs:
            request.store_inputs(journal.started and has_trained(run, journal, self.status))
        resolved = resolve(request, journal, self.status)
        if journal.started:
            stack.enter_context(_secrets_kept_if_refused(run))
        store_secrets(run, request.given, request.overrides)
        if not resolved:
            return self._end_without_training()
        guard = _unchanged_if_refused(run, self.status) if journal.started else nullcontext()
        if resolved.begin_again:
            journal.begin_again()
        if may_spawn and (processes := process_count(resolved, journal)) > 1:
            self.status = train_in_workers(request, processes, self.signals, lock.close)
            return None
        stack.enter_context(guard)
        return self._start(stack, journal, resolved, has_flock)

    def open_on_other_rank(self, stack: ExitStack) -> RunContext | None:
        """Receives the resolved request and the journal from rank 0, and writes nothing."""
        os.environ.pop("NOTIFY_SOCKET", None)
        run, message = self.request.run, dict[str, Any]()
        while not message:  # rank 0 first sends None if it has a run to restore
            message = self.dist.broadcast(message)
        if "status" in message:
            self.status = Status(**message["status"])
            return None
        resolved = ResolvedRequest.from_json(message["request"])
        live = stack.enter_context(live_run(run, resolved.config, self.status, self.signals, self.dist))
        if not run.request.exists():
            raise InputError(
                f"{run.path} is not on this machine", "set `run` to a folder that all machines share"
            )
        use_secrets(run)
        return self._context(Journal(run, message["journal"]), resolved, live)

    def _end_without_training(self) -> RunContext | None:
        self.dist.broadcast({"status": asdict(self.status)})
        return None

    def _start(
        self, stack: ExitStack, journal: Journal, resolved: ResolvedRequest, has_flock: bool
    ) -> RunContext:
        run, config = self.request.run, resolved.config
        if resolved.changed or resolved.replan or resolved.begin_again:
            # config.yaml holds the changes until the journal has them, so a stop or a kill cannot lose them.
            atomic.update_file(run.config, to_yaml(config))
            if resolved.given:  # otherwise, repeating the previous command would look like no change
                write_request(run, resolved.given)
        if resolved.begin_again:
            _forget_start(run, self.status)
        live = stack.enter_context(mirrored_live_run(run, config, self.status, self.signals, self.dist))
        live.reporter.info(f"{'resuming' if journal.started else 'starting'} {run.path}")
        for warning in resolved.warnings:
            live.reporter.warn(warning)
        _warn_about_file_system(run, has_flock, live.reporter)
        journal.persist = JournalWriter(run, live.reporter).persist
        if self.dist.world_size > 1:
            live.reporter.set_state("starting", "waiting for the other processes")
            self.dist.broadcast({"request": resolved.to_json(), "journal": journal.text()})
        return self._context(journal, resolved, live)

    def _context(self, journal: Journal, resolved: ResolvedRequest, live: LiveRun) -> RunContext:
        run = self.request.run
        live.reporter.set_state("starting", "listing the corpus")
        cache = StartCache(run.start_cache, may_write=self.dist.is_main, meanwhile=_load_torch)
        find = partial(open_corpora, run, journal, resolved.config.data, resolved.replan, cache)
        corpora = _once_there_is_text(find, live)
        if self.dist.is_main:
            _close_if_corpus_is_private(run, corpora, live.reporter)
        store = CheckpointStore(run.checkpoints)
        return RunContext(run, journal, resolved, corpora, store, live, self.dist, self.request.callbacks)


def _close_if_corpus_is_private(run: RunDirectory, corpora: Corpora, reporter: StatusReporter) -> None:
    """The evaluation set, the token sample, the replay pool, the samples and TensorBoard all quote it."""
    files = (file for each in [*corpora.train, *corpora.eval] for file in each.files_that_decide_access())
    if not (disk.is_closed(run.path) or disk.is_public(files)) and disk.restrict_to_writers(run.path):
        reporter.info(f"not every user may read the corpus, so {run.path} is closed to them too")


def _warn_about_file_system(run: RunDirectory, has_flock: bool, reporter: StatusReporter) -> None:
    limits = [] if has_flock else [_NO_FLOCK]
    if not atomic.sync(run.path):
        limits.append("cannot fsync a folder, so a power cut may lose the newest checkpoint")
    for limit in limits:
        reporter.warn(text := f"the file system of {run.path} {limit}")
        reporter.set_warning(text, None)  # otherwise it would be repeated at the end of the run


def _once_there_is_text(find: Callable[[ProgressCallback], Corpora], live: LiveRun) -> Corpora:
    """A following run that has nothing to begin with waits for it."""
    reporter, said = live.reporter, None
    while True:
        try:
            corpora = find(reporter.progress)
        except NoTextYetError as error:
            if said != (cause := str(error).rpartition("\n")[0]):
                said = cause
                reporter.info(f"{cause}\n  waiting for text")
                reporter.set_state("waiting", "for text")
            live.signals.check()
            reporter.keep_alive()
            time.sleep(_LOOK_SECONDS)
        else:
            if said:
                reporter.set_state("starting", "listing the corpus")
            return corpora


@contextmanager
def _unchanged_if_refused(run: RunDirectory, status: Status) -> Iterator[None]:
    """Restores the run's files if a resume is refused before it does anything. Only train.log records it."""
    before, files = _history(run), {path: _content(path) for path in (run.config, run.request, run.status)}
    if status.write_error:  # status.json is out of date
        files[run.status] = status_text(status).encode()
    try:
        yield
    except InputError:
        with suppress(OSError):  # a disk error must not hide the refusal
            if not status.steps_since_start and _history(run) == before:
                for path, content in files.items():
                    path.unlink(missing_ok=True) if content is None else atomic.write_file(path, content)
        raise


@contextmanager
def _secrets_kept_if_refused(run: RunDirectory) -> Iterator[None]:
    """A refused URL may differ from the run's only in its hidden query, and must not take its place."""
    stored, before = SecretsFile.read(run.secrets), _history(run)
    try:
        yield
    except InputError:
        with suppress(OSError, InputError):
            if _history(run) == before:
                stored.write()
        raise


def _history(run: RunDirectory) -> tuple[int, list[int]]:
    return run.journal.stat().st_size if run.journal.exists() else 0, CheckpointStore(run.checkpoints).steps()


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _forget_start(run: RunDirectory, status: Status) -> None:
    """Removes the records of a start that took no step, because the model or the texts may have changed."""
    for path in (run.metrics, run.samples):
        path.unlink(missing_ok=True)
    if run.base.exists():
        atomic.remove_folder(run.base)
    status.evaluation = status.first_evaluation = status.texts = None


@contextmanager
def _removed_if_refused(run: RunDirectory, status: Status, keep_folder: bool) -> Iterator[None]:
    """Removes a new run whose first command is refused, so that it cannot obstruct the corrected one."""
    try:
        yield
    except InputError:
        if not (Journal(run).started or consistency.evidence_of_training(run, status)):
            for path in [*run.contents(), run.lock]:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            if not keep_folder:
                with suppress(OSError):
                    run.path.rmdir()
        raise
