"""Restores a run directory from its mirror. A marker file lets a killed restore be continued later."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from lmstream.base import atomic
from lmstream.base.config.load import to_yaml
from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.checkpoint_store import CheckpointStore, best_step, find_damage
from lmstream.run.journal import Journal
from lmstream.run.mirror.layout import RemoteRun, small_files
from lmstream.run.records import RecordFile, evaluation_losses
from lmstream.run.status import UNKNOWN, read_stored_status, status_text


def restore_marker(run: RunDirectory) -> Path:
    """Returns the path of the file that holds the mirror's URL until the restore is complete."""
    return run.path / "restoring"


@dataclass(frozen=True)
class Downloader:
    """Downloads a run's files, and the checkpoints that it needs, from its mirror."""

    remote: RemoteRun
    # Returns the last step that a local checkpoint knows to be healthy, or None if it was rolled back.
    healthy_through: Callable[[Path], int | None]
    announce: Callable[[str, int], None]  # called with a folder's name and size before it is downloaded
    warn: Callable[[str], None]

    def restore(self) -> int | None:
        """Restores the run. Returns the step to resume from, or None if the mirror has no checkpoint."""
        run = self.remote.run
        if restore_marker(run).exists():  # a restart loop must not fill the disk with damaged checkpoints
            CheckpointStore(run.checkpoints).delete_set_aside("damaged")
        atomic.write_file(restore_marker(run), self.remote.folder.url)
        self._fetch_small_files()
        # The mirror's config.yaml may hold a change that was refused a moment after it was sent.
        atomic.write_file(run.config, to_yaml(Journal(run).config))
        if self.remote.manifest(run.base) is not None and (damage := self._fetch_verified(run.base)):
            raise InputError(f"the base model is damaged in {damage}", "restore it there from a copy")
        step = self._fetch_checkpoints()
        store, status = CheckpointStore(run.checkpoints), read_stored_status(run)
        store.set_aside([later for later in store.steps() if later > (step or 0)], "superseded")
        # A finished run is marked as stopped, so that resuming it exports the model again.
        state = "stopped" if status.state in ("finished", UNKNOWN) else status.state
        checkpoint = str(store.path(step)) if step else None
        atomic.write_file(run.status, status_text(replace(status, state=state, checkpoint=checkpoint)))
        restore_marker(run).unlink()
        atomic.sync(run.path)
        return step

    def _fetch_small_files(self) -> None:
        run, folder = self.remote.run, self.remote.folder
        names = folder.names()
        folders = (run.drop_lists, run.tensorboard)
        paths = [path for path in small_files(run) if path.name in names and path not in folders]
        inner = [path / name for path in folders for name in folder.sizes(path.name) if name[0] != "."]
        # run.json comes first, because it marks the folder as a run.
        for path in sorted([*inner, *paths], key=lambda path: path != run.request):
            with atomic.new_file(path) as temporary:
                folder.get(self.remote.name_of(path), temporary)

    def _fetch_checkpoints(self) -> int | None:
        """Downloads the newest good checkpoint and returns its step.

        It also downloads the last healthy one, for a rollback, and the best one, for `export --best`.
        """
        steps, damaged = list(self.remote.complete_steps()), list[str]()
        newest = self._fetch_newest_good(steps, damaged)
        if newest is None and damaged:
            raise InputError(
                "every checkpoint of the mirror is damaged",
                *damaged,
                "restore one there from a copy, or start again with a new `run` and checkpoint.remote",
            )
        if newest is not None:
            healthy_through = self.healthy_through(self.remote.checkpoint(newest)) or 0
            if healthy_through < newest:
                self._fetch_newest_good([step for step in steps if step <= healthy_through], damaged)
            losses = evaluation_losses(RecordFile(self.remote.run.metrics).of_kind("eval"))
            if (best := best_step([step for step in steps if step <= newest], losses)) not in (None, newest):
                self._fetch_newest_good([step for step in steps if step == best], damaged)
        for each in damaged:
            self.warn(f"passing over the damaged checkpoint {each}")
        return newest

    def _fetch_newest_good(self, steps: list[int], damaged: list[str]) -> int | None:
        store = CheckpointStore(self.remote.run.checkpoints)
        for step in steps:
            if damage := self._fetch_verified(store.path(step)):
                damaged.append(damage)
                store.set_aside([step], "damaged")  # this tells the uploader not to trust the mirror's copy
            elif self.healthy_through(store.path(step)) is None:
                store.set_aside([step], "rolled-back")
            else:
                return step
        return None

    def _fetch_verified(self, path: Path) -> str | None:
        """Downloads a folder unless an intact copy is here. Returns a description of any damage, or None."""
        if self.remote.has_same_manifest(path) and not find_damage(path):
            return None
        name = self.remote.name_of(path)
        sizes = self.remote.folder.sizes(name)
        self.announce(name, sum(sizes.values()))
        with atomic.new_folder(path) as temporary:
            for file in sizes:
                self.remote.folder.get(f"{name}/{file}", temporary / file)
            damage = find_damage(temporary)
        return damage and f"{self.remote.folder.url}/{name}: {damage}"
