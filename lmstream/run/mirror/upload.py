"""Uploads a run to its mirror, in an order that leaves the mirror restorable after a kill at any moment."""

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from lmstream.base import disk
from lmstream.base.errors import InputError
from lmstream.base.retries import attempts, backoff
from lmstream.run import checkpoint_store as store
from lmstream.run.checkpoint_store import MANIFEST, Retention
from lmstream.run.mirror.layout import LocalCheckpoints, MirrorState, RemoteRun, small_files
from lmstream.run.mirror.lease import Lease
from lmstream.run.records import RecordFile, evaluation_losses

FileVersion = tuple[int, int, int]  # inode, size and modification time

_CHECKPOINTS_PER_ROUND = 2  # the newest, and the one before it, which is known to be healthy
_POLL_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 60.0
_FINAL_PAUSES = (0.5, 1.0)


class ForeignMirrorError(InputError):
    """The mirror holds another run, or a copy of this run with a different history."""

    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(
            f"{remote.folder.url} holds another run than {remote.run.path}, or this one as it went elsewhere",
            "a mirror belongs to one run, and a fork needs its own: set checkpoint.remote to a new folder",
            "or, to go on from what is there, set `run` to a new one",
        )


@dataclass
class Uploader:
    """Copies a run's changed files and checkpoints to its mirror, and deletes old checkpoints there."""

    remote: RemoteRun
    lease: Lease
    retention: Callable[[], Retention]
    info: Callable[[str], None]
    warn: Callable[[str], None]
    newest: int | None = None  # the step that a restore would go on from
    _sent: dict[Path, FileVersion | None] = field(default_factory=dict)
    _damaged: set[tuple[Path, FileVersion | None]] = field(default_factory=set)
    _uploaded_versions: list[FileVersion | None] | None = None

    @property
    def is_due(self) -> bool:
        return self.remote.run.journal.exists() and self._watched_versions() != self._uploaded_versions

    def upload_changes(self) -> None:
        remote, run = self.remote, self.remote.run
        versions, local = self._watched_versions(), LocalCheckpoints.of(run)
        if not run.journal.exists():
            return
        if remote.compare_with(local) != MirrorState.NOT_AHEAD:
            raise ForeignMirrorError(remote)
        self.lease.renew()
        if not remote.folder.read(run.journal.name):
            self._sent.clear()  # the mirror is new, or has been emptied
        # Sent after the checkpoints were listed, so that the records cover every listed checkpoint.
        self.send_small_files()
        if run.base.exists():
            self._send_verified(run.base)
        sent = 0
        for step in reversed(local.steps):
            if sent >= _CHECKPOINTS_PER_ROUND and self._watched_versions() != versions:
                break  # a new checkpoint should not wait for all the old ones
            sent += self._send_verified(remote.checkpoint(step), step in local.set_aside.get("damaged", ()))
        self._send_model()
        self._rotate(local)
        self._uploaded_versions = versions

    def send_small_files(self) -> None:
        """Uploads the run's small files that have changed.

        The journal is read last and sent first: a start copes with files older than it, but not newer.
        """
        self.lease.check()
        run, folder = self.remote.run, self.remote.folder
        if disk.is_closed(run.path):
            folder.restrict_to_writers()
        sizes = folder.sizes(run.tensorboard.name)
        # There is an event file for each restart. They only grow, so comparing sizes is enough.
        events = [path for path in run.tensorboard.glob("*") if sizes.get(path.name) != path.stat().st_size]
        ordered = [run.journal, run.request]
        paths = [*ordered, *(path for path in small_files(run) if path not in ordered), *events]
        with self._stage() as stage:
            copies = {}
            for number, path in enumerate(reversed(paths)):
                if path.is_file() and (version := _file_version(path)) != self._sent.get(path):
                    copies[path] = (shutil.copyfile(path, stage / str(number)), version)
            self._send_drop_lists()
            if run.journal.name not in folder.names():
                # A new mirror gets run.json (it is a run) first, and the journal (it has begun) last.
                paths.sort(key=lambda path: (path != run.request, path == run.journal))
            for path in filter(copies.__contains__, paths):
                copy, version = copies[path]
                folder.put(copy, self.remote.name_of(path))
                self._sent[path] = version

    def _send_drop_lists(self) -> None:
        """They never change, and must be there before a journal or a plan that names them."""
        run, folder = self.remote.run, self.remote.folder
        lists = [path for path in run.drop_lists.glob("*") if "." not in path.name]
        sizes = folder.sizes(run.drop_lists.name) if lists else {}
        for path in lists:
            if sizes.get(path.name) != path.stat().st_size:
                folder.put(path, self.remote.name_of(path))

    def _send_verified(self, path: Path, distrusted: bool = False) -> bool:
        """Uploads a folder unless it is damaged or already mirrored. Returns whether it uploaded it."""
        started, version = time.monotonic(), _file_version(path / MANIFEST)
        if (not distrusted or version == self._sent.get(path)) and self.remote.has_same_manifest(path):
            return False
        with self._linked(path) as linked:
            if not linked or (path, version) in self._damaged:
                return False
            if damage := store.find_damage(linked):
                self._damaged.add((path, version))
                self.warn(f"{path} is not mirrored: {damage}")
                return False
            self._replace(path, linked)
        self._sent[path] = version
        self.info(f"mirrored {path.name} in {time.monotonic() - started:.1f}s")
        return True

    def _send_model(self) -> None:
        path = self.remote.run.model
        if (version := _file_version(path)) == self._sent.get(path):
            return
        with self._linked(path) as linked:
            if linked:
                (linked / MANIFEST).unlink(missing_ok=True)  # or sealing would change the run's own file
                store.write_manifest(linked)
                if (linked / MANIFEST).read_bytes() != self.remote.manifest(path):
                    self._replace(path, linked)
        self._sent[path] = version

    def _replace(self, path: Path, linked: Path) -> None:
        self._remove(path)
        files = (each for each in linked.rglob("*") if each.is_file())
        for file in sorted(files, key=lambda each: (each == linked / MANIFEST, each)):
            self.remote.folder.put(file, self.remote.name_of(path / file.relative_to(linked)))

    def _remove(self, path: Path) -> None:
        self.lease.check()  # it may have been lost during a long upload
        self.remote.folder.remove(self.remote.name_of(path / MANIFEST))
        self.remote.folder.remove_folder(self.remote.name_of(path))

    def _rotate(self, local: LocalCheckpoints) -> None:
        """Deletes mirrored checkpoints that are neither local nor retained. A restored run lacks old ones."""
        rolled_back = local.set_aside.get("rolled-back", set()) - set(local.steps)
        complete = [step for step in self.remote.complete_steps() if step not in rolled_back]
        self.newest = max(complete, default=None)
        losses = evaluation_losses(RecordFile(self.remote.run.metrics).of_kind("eval"))
        kept = store.checkpoints_to_keep(complete, store.best_step(complete, losses), 0, self.retention())
        for step in set(self.remote.steps()) - kept - set(local.steps):
            self._remove(self.remote.checkpoint(step))

    @contextmanager
    def _linked(self, path: Path) -> Iterator[Path | None]:
        """Yields a hard-linked copy of the folder, which rotation cannot delete, or None if it is gone."""
        with self._stage() as stage:
            try:
                linked = shutil.copytree(path, stage / path.name, copy_function=disk.link_or_copy)
            except OSError:
                if path.exists():
                    raise
            yield linked if path.exists() else None

    @contextmanager
    def _stage(self) -> Iterator[Path]:
        # The name makes the next start delete this folder if a kill leaves it behind.
        with TemporaryDirectory(".partial", ".mirror.", self.remote.run.path, True) as folder:
            yield Path(folder)

    def _watched_versions(self) -> list[FileVersion | None]:
        run = self.remote.run
        manifests = [folder / MANIFEST for folder in sorted(run.checkpoints.glob("step-*"))]
        return [_file_version(path) for path in (run.journal, run.base, *manifests)]


def _file_version(path: Path) -> FileVersion | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


class MirrorThread:
    """Uploads whenever the run has changed, backing off after failures. Each try calls `on_outcome`."""

    def __init__(self, uploader: Uploader, on_outcome: Callable[[Exception | None], None]) -> None:
        self._uploader = uploader
        self._on_outcome = on_outcome
        self._ending = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._upload_until_ended, name="mirror", daemon=True)
        self._thread.start()

    def finish(self, on_progress: Callable[[], None], patience: float) -> Exception | None:
        """Waits for a final upload, and returns any error. Gives up after `patience` idle seconds."""
        self._ending.set()
        traffic, moved, since = self._uploader.remote.folder.traffic, None, time.monotonic()
        while self._thread.is_alive():
            if traffic.value != moved:
                moved, since = traffic.value, time.monotonic()
                on_progress()
            elif time.monotonic() - since > patience:
                return TimeoutError("nothing has moved for train.stall_after")
            self._thread.join(_POLL_SECONDS)
        return self._failure

    def _upload_until_ended(self) -> None:
        while not self._ending.wait(_POLL_SECONDS):
            for pause in backoff(2 * _POLL_SECONDS, _MAX_PAUSE_SECONDS):
                self._try(self._upload_if_due)
                if not self._failure or self._ending.wait(pause):
                    break
        for _ in attempts(_FINAL_PAUSES):
            self._try(self._uploader.upload_changes)
            if not self._failure:
                return

    def _upload_if_due(self) -> None:
        if self._failure or self._uploader.is_due:
            self._uploader.upload_changes()

    def _try(self, work: Callable[[], None]) -> None:
        try:
            if self._failure:
                self._uploader.remote.folder.reconnect()
            work()
            self._failure = None
        except Exception as error:  # each remote library has its own
            self._failure = error
        self._on_outcome(self._failure)
