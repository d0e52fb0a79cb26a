"""Makes a short run look like a long one, without training it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lmstream.base.run_directory import RunDirectory
from lmstream.run.checkpoint_store import MANIFEST, STATE, CheckpointStore, StoredPart, checksum


@contextmanager
def moved_checkpoint(run: RunDirectory, step: int) -> Iterator[dict[str, Any]]:
    """Moves the newest checkpoint to `step`. Yields its state.json, for any further changes."""
    store = CheckpointStore(run.checkpoints)
    folder = store.path(store.steps()[-1]).rename(store.path(step))
    state, manifest = (json.loads((folder / name).read_bytes()) for name in (STATE, MANIFEST))
    state["step"] = state[StoredPart.STATE]["done"]["step"] = step
    yield state
    (folder / STATE).write_text(json.dumps(state))
    manifest["files"][STATE] = checksum(folder / STATE)
    (folder / MANIFEST).write_text(json.dumps(manifest))
