"""Restores a run from its mirror (`checkpoint.remote`) at the start, and updates the mirror as it trains."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from lmstream.base import atomic, migrations, phrases
from lmstream.base.config import dotted, values
from lmstream.base.config.load import read_file
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import has_moved, sources_of
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError, LmstreamError, RunBusyError, StopRequested
from lmstream.base.formats import HEALTHY_THROUGH
from lmstream.base.retries import is_expired
from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.base.signals import Signals
from lmstream.base.threads import repeating
from lmstream.engine.distributed.context import DistContext
from lmstream.run.checkpoint_store import Retention, StoredPart, read_state
from lmstream.run.console import Console, open_console
from lmstream.run.journal import Journal, JournalReader
from lmstream.run.live import LiveRun
from lmstream.run.mirror.download import Downloader, restore_marker
from lmstream.run.mirror.layout import LocalCheckpoints, MirrorState, RemoteRun
from lmstream.run.mirror.lease import InUseError, Lease
from lmstream.run.mirror.storage import RemoteFolder
from lmstream.run.mirror.upload import ForeignMirrorError, MirrorThread, Uploader
from lmstream.run.reporter import StatusReporter
from lmstream.run.request import Request, read_request
from lmstream.run.status import Status
from lmstream.run.systemd import notify_systemd
from lmstream.training.launch.lifecycle import live_run, stopped_early
from lmstream.training.launch.resolve import edited_config
from lmstream.training.start.stored_plan import is_planned_corpus

_SETTING = "checkpoint.remote"
_SHOW_SECONDS = 0.5


def check_mirror(run: RunDirectory, url: str) -> MirrorState:
    """Raises unless the mirror can be read and written, and belongs to this run."""
    remote = _open(run, url)
    with _remote_errors_explained(url):
        if (standing := remote.compare_with(LocalCheckpoints.of(run))) == MirrorState.FOREIGN:
            raise ForeignMirrorError(remote)
        remote.folder.try_writing()
    return standing


def restore_if_behind(
    request: Request, reader: JournalReader, signals: Signals, notify_other_ranks: Callable[[], object]
) -> Status | None:
    """Downloads the run if its mirror is ahead. Needs the run's lock. Returns a status only if stopped."""
    run = request.run
    unfinished = restore_marker(run).read_text("utf-8") if restore_marker(run).exists() else None
    if not (url := _requested_url(request, reader) or unfinished):
        return None
    with open_console() as console:
        try:
            notify_other_ranks()  # they then wait for as long as the download takes
            with signals.interruptible():
                if _is_behind(run, reader.latest(), url, bool(unfinished), console):
                    remote = _open(run, url)
                    if request.given and not run.request.exists():
                        _refuse_another_experiment(remote, request.given)
                    _restore(remote, console)
        except StopRequested:
            console.info(f"stopped while reading {url}; the same command goes on with it")
            return stopped_early(request, signals)
    return None


@contextmanager
def mirrored_live_run(
    run: RunDirectory, config: Config, status: Status, signals: Signals, dist: DistContext
) -> Iterator[LiveRun]:
    """Like `live_run`, but also keeps the mirror up to date if the run has one."""
    status.mirrored_step = None
    with ExitStack() as after_run, live_run(run, config, status, signals, dist) as live:
        if config.checkpoint.remote:
            remote = _open(run, config.checkpoint.remote)
            lease = after_run.enter_context(_leased(remote, live.reporter))
            with _mirrored(remote, lease, config, live.reporter, after_run):
                yield live
        else:
            yield live


@contextmanager
def _leased(remote: RemoteRun, reporter: StatusReporter) -> Iterator[Lease]:
    lease = Lease(remote)
    with lease.renewing():
        try:
            lease.take(reporter.info)
        except LmstreamError:
            raise
        except Exception:  # the mirror is unreachable: the uploader warns of that, and takes the lease later
            pass
        yield lease


@contextmanager
def _mirrored(
    remote: RemoteRun, lease: Lease, config: Config, reporter: StatusReporter, after_run: ExitStack
) -> Iterator[None]:
    """Uploads in the background. A finish or a stop waits for the mirror, and fails if it cannot catch up.

    The failure matters because the machine and its disk may be given up next.
    """
    url = remote.folder.url

    def on_outcome(failure: Exception | None) -> None:
        text = failure and f"cannot mirror to {url}: {_cause(failure)}; trying again"
        reporter.status.mirrored_step = uploader.newest
        reporter.set_warning("mirror", text or None, alert="failed mirror")

    def upload_final_status() -> None:
        with suppress(Exception):  # only the final status and the end of the log would be missing
            uploader.send_small_files()

    def finish(required: bool) -> None:
        reporter.set_state("saving", f"mirroring to {url}")
        failure = thread.finish(reporter.keep_alive, values.duration_seconds(config.train.stall_after))
        if not failure:
            after_run.callback(upload_final_status)
        elif required:
            raise LmstreamError(
                f"cannot mirror to {url}: {_cause(failure)}",
                f"{remote.run.path} is whole, and the mirror is behind it: keep this disk, and run again",
            ) from None

    def retention() -> Retention:
        journal = Journal(remote.run)  # read anew, because `lmstream set` may have changed it
        return Retention.of((edited_config(remote.run, journal) if journal.started else config).checkpoint)

    uploader = Uploader(remote, lease, retention, reporter.info, reporter.warn)
    thread = MirrorThread(uploader, on_outcome)
    try:
        yield
    except BaseException as error:
        finish(required=isinstance(error, StopRequested))
        raise
    finish(required=True)


def _requested_url(request: Request, reader: JournalReader) -> str | None:
    run, given = request.run, request.given
    if not run.request.exists() or (given and not run.journal.exists()):
        return given.checkpoint.remote if given else None
    earlier = read_request(run)
    journal = reader.latest()
    journal.check_settings()
    stored = dotted.settings_of(edited_config(run, journal) if journal.started else earlier)
    # If the journal is lost, only config.yaml knows of a mirror that `resume` has added.
    if not journal.started and run.config.exists():
        with suppress(InputError):
            stored |= read_file(run.config)
    asked = {**stored, **(dotted.differences(earlier, given) if given else request.overrides)}
    return dotted.with_changes(earlier, {_SETTING: asked.get(_SETTING)}).checkpoint.remote


def _open(run: RunDirectory, url: str) -> RemoteRun:
    if url.startswith("/") and run.path.resolve() in [Path(url).resolve(), *Path(url).resolve().parents]:
        raise InputError(f"{_SETTING} lies within {run.path}", "name a folder on other storage")
    with _remote_errors_explained(url):
        return RemoteRun(RemoteFolder(url), run)


def _is_behind(run: RunDirectory, journal: Journal, url: str, unfinished: bool, console: Console) -> bool:
    try:
        with _remote_errors_explained(url):
            Lease(_open(run, url)).wait_until_free(console.info)
        standing = check_mirror(run, url)
    except LmstreamError as error:
        # The run continues if a mirror that it has used before fails, unless it is half restored.
        used_before = journal.started and not unfinished and journal.config.checkpoint.remote == url
        if not used_before or isinstance(error, ForeignMirrorError | InUseError | RunBusyError):
            raise
        console.warn(f"{phrases.first_line(error)}; going on from {run.path}")
        return False
    with _remote_errors_explained(url):
        holds_no_run = unfinished and not _open(run, url).folder.read(run.journal.name)
    if holds_no_run:
        raise InputError(
            f"{run.path} is half restored, and {url} holds no run",
            f"set {_SETTING} to the run's mirror, or delete {run.path}",
        )
    return unfinished or standing == MirrorState.AHEAD


def _refuse_another_experiment(remote: RemoteRun, given: Config) -> None:
    """Raises if the mirror holds another experiment, as when the runs of a sweep share a settings file."""
    url, ours = remote.folder.url, dotted.settings_of(given)
    with _remote_errors_explained(url):
        theirs, current, plan = remote.settings(), remote.current_settings(), remote.plan()
    other = Path(theirs.get("run", given.run))
    if _is_same_run(remote.run.path, other):
        return
    for key in ("model.name", "model.tokenizer"):  # a relative folder that is gone looks like a hub name
        if ours[key] and os.path.abspath(ours[key]) == theirs.get(key):
            ours[key] = theirs[key]
    for key, default in migrations.DEFAULTS_BEFORE_AUTO.items():
        if ours[key] == "auto" and theirs.get(key) == default:
            ours[key] = default
    differing = [
        key
        for key, value in ours.items()
        if key in dotted.keys_with(Trait.EXPERIMENT)
        and value not in (theirs.get(key, value), current.get(key, theirs.get(key)))
    ]
    if plan and not differing:
        trains = (given.data.train, theirs.get("data.train"), current.get("data.train"))
        weights, *known = ([source.weight for source in sources_of(each)] for each in trains)
        data = given.data.model_copy(update={"exclude": current.get("data.exclude", given.data.exclude)})
        is_same = weights in known and is_planned_corpus(plan, data, has_moved(trains[2], trains[0]))
        differing = [] if is_same else ["data.train"]
    if differing:
        raise InputError(
            f"{url} is the mirror of {other}, which differs in {phrases.listing(differing)}",
            f"give each run a {_SETTING} of its own; or, to go on with that run, set run={other}",
            "to go on with it in this folder, give its old settings, and change them once it is restored",
        )


def _is_same_run(ours: Path, theirs: Path) -> bool:
    """Whether the paths are equal, or are the same relative `run` in another machine's working directory."""
    if ours == theirs:
        return True
    relative = Path(os.path.relpath(ours)).parts
    return theirs.parts[-len(relative) :] == relative and not is_run(theirs)


def _restore(remote: RemoteRun, console: Console) -> None:
    run, url = remote.run, remote.folder.url
    console.info(f"restoring {run.path} from {url}")
    for folder in (run.path, run.checkpoints, run.tensorboard):
        atomic.clear_leftovers(folder)
    with _remote_errors_explained(url), _download_progress(remote.folder, console) as on_begin:
        step = Downloader(remote, partial(_healthy_through, run), on_begin, console.warn).restore()
    if step is None:
        console.warn(f"no checkpoint had reached {url}, so the run starts again from its base model")


def _healthy_through(run: RunDirectory, checkpoint: Path) -> int | None:
    from lmstream.training.loop.rollback import is_rolled_back  # too slow an import for every start

    state = read_state(checkpoint)
    if is_rolled_back(state["step"], state["rollbacks"], Journal(run).rollbacks):
        return None
    return int(state[StoredPart.STATE]["health"][HEALTHY_THROUGH])


@contextmanager
def _download_progress(folder: RemoteFolder, console: Console) -> Iterator[Callable[[str, int], None]]:
    """Shows a download's progress, and pings systemd's watchdog, because the run has no heartbeat yet."""
    current = ("restoring", 0, 1)

    def begin(name: str, size: int) -> None:
        nonlocal current
        console.info(f"fetching {name}, {phrases.size(size)}")
        current = (f"fetching {name}", folder.traffic.value, max(1, size))

    def show() -> None:
        activity, before, size = current
        console.progress(activity, min(1, (folder.traffic.value - before) / size))
        notify_systemd("WATCHDOG=1", f"STATUS={activity}")

    notify_systemd("READY=1")
    with repeating(show, _SHOW_SECONDS, "restoring"):
        yield begin


@contextmanager
def _remote_errors_explained(url: str) -> Iterator[None]:
    try:
        yield
    except LmstreamError:
        raise
    except Exception as error:  # each storage library has its own exception classes
        cause = f"cannot use {_SETTING}, {url}: {_cause(error)}"
        mistakes = (PermissionError, FileNotFoundError, NotADirectoryError, NotImplementedError)
        if isinstance(error, mistakes) and not is_expired(error):
            raise InputError(
                cause,
                "see that its bucket or parent folder exists, and that you may list, read and write there",
            ) from None
        raise LmstreamError(
            cause, "check the network, the credentials and the space on both sides, and run again"
        ) from None  # a traceback would show the library's message whole


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or phrases.first_line(error)
