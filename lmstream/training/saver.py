"""Takes a run's checkpoints."""

import time
from collections.abc import Mapping

from safetensors import SafetensorError

from lmstream import phrases
from lmstream.checkpoint.parts import Stateful, save_parts
from lmstream.checkpoint.store import CheckpointStore, best_step
from lmstream.errors import LmstreamError
from lmstream.model.blueprint import Blueprint
from lmstream.model.weights import write_model
from lmstream.run.history import History
from lmstream.run.monitor import Monitor
from lmstream.tasks.engine import Engine


class Saver:
    def __init__(
        self,
        store: CheckpointStore,
        keep: int,
        engine: Engine,
        blueprint: Blueprint,
        base_dtype: str,
        parts: Mapping[str, Stateful],
        history: History,
        monitor: Monitor,
    ) -> None:
        self._store = store
        self._keep = keep
        self._engine = engine
        self._blueprint = blueprint
        self._base_dtype = base_dtype
        self._parts = parts
        self._history = history
        self._monitor = monitor

    def save_if_best(self, step: int) -> None:
        if best_step([*self._store.steps(), step], self._history.losses) == step:
            self.save(step)

    def save(self, step: int) -> None:
        """Step 0 needs no checkpoint: it is the base model."""
        path = self._store.path(step)
        if step and not path.exists():
            started = time.monotonic()
            with self._monitor.during("saving"):
                self._write(step)
                self._monitor.update(checkpoint=str(path))
            self._monitor.say(f"step {step:,}: saved {path.name} in {time.monotonic() - started:.1f}s")
        self._store.rotate(self._keep, self._history.losses)

    def _write(self, step: int) -> None:
        try:
            # A resume keeps the records up to its checkpoint, so they must be on disk first.
            self._history.sync()
            with self._store.writing(step) as folder:
                write_model(self._engine.model, self._blueprint, folder)
                save_parts(folder, self._parts, {"step": step, "base_dtype": self._base_dtype})
        except (OSError, SafetensorError) as error:
            raise LmstreamError(
                f"cannot write the checkpoint {self._store.path(step)}: {phrases.first_line(error)}",
                f"it needs about {phrases.size(12 * self._engine.parameters)}: free some space, and resume",
            ) from error
