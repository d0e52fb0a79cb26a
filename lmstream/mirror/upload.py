"""Brings a mirror level with the run here. Killed at any moment, it leaves one that can be restored."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from lmstream.checkpoint.store import MANIFEST, Retention, best_step, checkpoints_to_keep, find_damage, seal
from lmstream.errors import InputError
from lmstream.mirror.layout import LocalCheckpoints, MirrorState, RemoteRun, own_files
from lmstream.mirror.lease import Lease
from lmstream.run.records import RecordFile, evaluation_losses

Stamp = tuple[int, int, int]

_SENT_IN_A_TURN = 2  # the newest, and the one before it, which is known to be healthy


class ForeignMirrorError(InputError):
    def __init__(self, remote: RemoteRun) -> None:
        super().__init__(
            f"{remote.folder.url} holds another run than {remote.run.path}, or this one as it went elsewhere",
            "set checkpoint.remote to a new folder; or, to go on from what is there, set `run` to a new one",
        )


@dataclass
class Uploader:
    remote: RemoteRun
    lease: Lease
    retention: Retention
    info: Callable[[str], None]
    warn: Callable[[str], None]
    newest: int | None = None  # the step that a restore would go on from
    _sent: dict[Path, Stamp | None] = field(default_factory=dict)
    _damaged: set[tuple[Path, Stamp | None]] = field(default_factory=set)
    _news: list[Stamp | None] | None = None

    @property
    def is_due(self) -> bool:
        return self.remote.run.journal.exists() and self._look() != self._news

    def catch_up(self) -> None:
        remote, run = self.remote, self.remote.run
        news, local = self._look(), LocalCheckpoints.of(run)
        if not run.journal.exists():
            return
        if remote.standing(local) != MirrorState.FOLLOWS:
            raise ForeignMirrorError(remote)
        self.lease.renew()
        if not remote.folder.read(run.journal.name):
            self._sent.clear()  # it is new, or has been emptied
        # After the listing, so that the records reach as far as each checkpoint in it.
        self.send_own_files()
        if run.base.exists():
            self._send_sealed(run.base)
        sent = 0
        for step in reversed(local.steps):
            if sent >= _SENT_IN_A_TURN and self._look() != news:
                break  # a newer one need not wait for all the old
            sent += self._send_sealed(remote.checkpoint(step), step in local.set_aside.get("damaged", ()))
        self._send_model()
        self._rotate(local)
        self._news = news

    def send_own_files(self) -> None:
        """The journal is read last and sent first: a start copes with files that lag it, not the reverse."""
        self.lease.check()
        run, folder = self.remote.run, self.remote.folder
        there = folder.sizes(run.tensorboard.name)
        # These only grow, and there is one for each restart.
        events = [path for path in run.tensorboard.glob("*") if there.get(path.name) != path.stat().st_size]
        ordered = [run.journal, run.request]
        paths = [*ordered, *(path for path in own_files(run) if path not in ordered), *events]
        with self._stage() as stage:
            copies = {}
            for number, path in enumerate(reversed(paths)):
                if path.is_file() and (stamp := _stamp(path)) != self._sent.get(path):
                    copies[path] = (shutil.copyfile(path, stage / str(number)), stamp)
            if run.journal.name not in folder.names():  # the mark that it is a run; last, that it has begun
                paths.sort(key=lambda path: (path != run.request, path == run.journal))
            for path in filter(copies.__contains__, paths):
                copy, stamp = copies[path]
                folder.put(copy, self.remote.name_of(path))
                self._sent[path] = stamp

    def _send_sealed(self, path: Path, distrusted: bool = False) -> bool:
        """Returns whether it was sent now."""
        started, stamp = time.monotonic(), _stamp(path / MANIFEST)
        if (not distrusted or stamp == self._sent.get(path)) and self.remote.has_same(path):
            return False
        with self._linked(path) as linked:
            if not linked or (path, stamp) in self._damaged:
                return False
            if damage := find_damage(linked):
                self._damaged.add((path, stamp))
                self.warn(f"{path} is not mirrored: {damage}")
                return False
            self._replace(path, linked)
        self._sent[path] = stamp
        self.info(f"mirrored {path.name} in {time.monotonic() - started:.1f}s")
        return True

    def _send_model(self) -> None:
        path = self.remote.run.model
        if (stamp := _stamp(path)) == self._sent.get(path):
            return
        with self._linked(path) as linked:
            if linked:
                (linked / MANIFEST).unlink(missing_ok=True)  # writing through a link would change the run's
                seal(linked)
                if (linked / MANIFEST).read_bytes() != self.remote.manifest(path):
                    self._replace(path, linked)
        self._sent[path] = stamp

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
        """By the policy too: a restored run has left its older checkpoints there."""
        void = local.set_aside.get("rolled-back", set()) - set(local.steps)
        whole = [step for step in self.remote.whole_steps() if step not in void]
        self.newest = max(whole, default=None)
        losses = evaluation_losses(RecordFile(self.remote.run.metrics).of_kind("eval"))
        kept = checkpoints_to_keep(whole, best_step(whole, losses), 0, self.retention)
        for step in set(self.remote.steps()) - kept - set(local.steps):
            self._remove(self.remote.checkpoint(step))

    @contextmanager
    def _linked(self, path: Path) -> Iterator[Path | None]:
        """The folder's files, out of rotation's reach; None if it has gone already."""
        with self._stage() as stage:
            try:
                linked = shutil.copytree(path, stage / path.name, copy_function=_link)
            except OSError:
                if path.exists():
                    raise
            yield linked if path.exists() else None

    @contextmanager
    def _stage(self) -> Iterator[Path]:
        # Named so that the next start clears what a kill leaves.
        with TemporaryDirectory(".partial", ".mirror.", self.remote.run.path, True) as folder:
            yield Path(folder)

    def _look(self) -> list[Stamp | None]:
        run = self.remote.run
        folders = sorted(run.checkpoints.glob("step-*"))
        return [_stamp(path) for path in (run.journal, run.base, *(each / MANIFEST for each in folders))]


def _stamp(path: Path) -> Stamp | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(source, target)
