"""Weights & Biases, configured by its own WANDB_* variables."""

import os
from collections.abc import Sequence
from importlib import metadata

from lmstream.base import atomic
from lmstream.base.errors import InputError
from lmstream.base.imports import require_extra
from lmstream.run.trackers.tracker import Row, Tracker

_RESUMES_OFFLINE = (0, 31)


class WandbTracker(Tracker):
    """Resumes its run by id. Offline there is no server to ask, so a file has the last logged step."""

    @classmethod
    def check(cls) -> None:
        require_extra("wandb", "wandb", "log.to=wandb")
        version = metadata.version("wandb")
        is_old = tuple(map(int, version.split(".")[:2])) < _RESUMES_OFFLINE
        if is_old and os.environ.get("WANDB_MODE") in ("offline", "dryrun"):
            raise InputError(
                f"wandb {version} cannot resume offline: each restart would replace the last when synced",
                "pip install --upgrade wandb",
            )

    def open(self) -> int:
        import wandb

        self._last_step = self.run.trackers / f"wandb-{self.id}.step"
        self._wandb = wandb.init(
            id=self.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or self.run.path.name,
            project=os.environ.get("WANDB_PROJECT") or "lmstream",
            dir=os.environ.get("WANDB_DIR") or self.run.trackers,
            config=self.settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True, silent=True),
        )
        if not self._wandb.offline:
            return int(self._wandb.step) - 1
        return int(self._last_step.read_text()) if self._last_step.exists() else -1

    def log(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._wandb.log(row.figures, step=row.step, commit=True)
        atomic.write_file(self._last_step, str(rows[-1].step))

    def close(self, state: str) -> None:
        self._wandb.finish(exit_code=int(state in ("failed", "dead")))
