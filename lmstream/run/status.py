"""status.json: where a run is."""

import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from lmstream import atomic
from lmstream.formats import RUN_FORMAT, read_document, to_json
from lmstream.run.directory import RunDirectory
from lmstream.run.lock import is_held
from lmstream.run.records import Record

LIVE_STATES = ("starting", "training", "evaluating", "saving")


@dataclass
class Status:
    run: str
    state: str = "starting"
    activity: str | None = None
    activity_progress: float | None = None
    step: int = 0
    epoch: float = 0.0
    progress: float = 0.0
    eta_seconds: float | None = None
    loss: float | None = None
    lr: float | None = None
    tokens: int = 0
    tokens_per_second: float | None = None
    skipped_steps: int = 0
    checkpoint: str | None = None
    evaluation: Record | None = None
    texts: str | None = None
    rejected_texts: int = 0
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    pid: int | None = None
    time: float | None = None
    format: int = RUN_FORMAT


def write_status(run: RunDirectory, status: Status) -> None:
    status.time = time.time()
    atomic.write_file(run.status, to_json(asdict(status), indent=2) + "\n")


def read_stored_status(run: RunDirectory) -> Status:
    stored = read_document(run.status, RUN_FORMAT) if run.status.exists() else {}
    stored["run"] = str(run.path)
    status = Status(**{each.name: stored[each.name] for each in fields(Status) if each.name in stored})
    if status.checkpoint:  # the run may have been moved
        status.checkpoint = str(run.checkpoints / Path(status.checkpoint).name)
    return status


def read_status(run: RunDirectory) -> Status:
    # The lock is tested on both sides of the read, as the run may start or end meanwhile.
    held = is_held(run)
    status = read_stored_status(run)
    if status.state in LIVE_STATES and not held and not is_held(run):
        status.state, status.activity, status.activity_progress = "dead", None, None
    return status
