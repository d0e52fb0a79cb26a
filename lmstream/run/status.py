"""The contents of status.json, and how another process reads it and sends the run requests."""

import errno
import json
import os
import re
import time
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.formats import RUN_FORMAT, to_json
from lmstream.base.migrations import with_redacted_messages
from lmstream.base.run_directory import RunDirectory
from lmstream.run.lock import is_locked, live_holder
from lmstream.run.records import Record, evaluation_losses

LIVE_STATES = ("starting", "training", "evaluating", "saving", "waiting")
UNKNOWN = "unknown"  # the state of a run whose status.json is damaged or gone
_SPENT_ON = ("training", "data", "evaluation", "samples", "saving")
_MARKER_GLOB = ".unwritten-status.*"
_MARKER_NAME = re.compile(r"\.unwritten-status\.([a-z]+)\.step-(\d+)\.pid-(\d+)\.(E[A-Z0-9]+)")
_POLL_SECONDS = 0.1


class StatusMarker(NamedTuple):
    """Replaces a status.json that cannot be written. It is the name of an empty file, so needs no space."""

    state: str
    step: int
    pid: int
    error_number: int
    progress_time: float  # stored as the file's modification time

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        with suppress(OSError):
            for path in folder.glob(_MARKER_GLOB):
                if match := _MARKER_NAME.fullmatch(path.name):
                    # The error is stored by name, because systems number errors differently.
                    number = getattr(errno, match[4], errno.EIO)
                    return cls(match[1], int(match[2]), int(match[3]), number, path.stat().st_mtime)
        return None

    def leave(self, folder: Path) -> None:
        error = errno.errorcode.get(self.error_number, "EIO")
        path = folder / f".unwritten-status.{self.state}.step-{self.step}.pid-{self.pid}.{error}"
        with suppress(OSError):
            if earlier := next(folder.glob(_MARKER_GLOB), None):
                earlier.rename(path)
            else:
                path.touch()
            os.utime(path, (self.progress_time, self.progress_time))

    @staticmethod
    def clear(folder: Path) -> None:
        with suppress(OSError):
            for path in folder.glob(_MARKER_GLOB):
                path.unlink()


@dataclass
class _Process:
    """What the run's process is doing, or how it ended."""

    run: str
    state: str = "starting"
    _: KW_ONLY
    stalled: bool = False
    activity: str | None = None
    activity_progress: float | None = None
    stop_reason: str | None = None
    steps_since_start: int = 0  # the steps that this process has taken
    restarts: int = 0
    error: str | None = None
    exit_code: int | None = None
    pid: int | None = None
    time: float | None = None
    progress_time: float | None = None
    stall_seconds: float | None = None


@dataclass(kw_only=True)
class _Training:
    """How far training has come, and how fast it goes."""

    step: int = 0
    epoch: float = 0.0
    epochs: dict[str, float] = field(default_factory=dict)
    progress: float | None = 0.0  # None in a run with no fixed end
    cooldown_from: int | None = None  # the step after which the run was told to finish
    eta_seconds: float | None = None
    loss: float | None = None
    lr: float | None = None
    tokens: int = 0
    tokens_per_second: float | None = None
    skipped_steps: int = 0
    skipped_blocks: int = 0  # for the text in them that was removed from the run
    rollbacks: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_SPENT_ON, 0.0))


@dataclass(kw_only=True)
class _Results:
    """The run's checkpoints and evaluations."""

    checkpoint: str | None = None
    best_checkpoint: str | None = None
    best_step: int | None = None
    best_loss: float | None = None
    mirrored_step: int | None = None
    model_step: int = 0
    save_seconds: float = 0.0
    saves_requested: int = 0
    evaluation: Record | None = None
    first_evaluation: Record | None = None


@dataclass(kw_only=True)
class _Texts:
    """What has become of the texts that were read."""

    texts: str | None = None
    kept_texts: int = 0
    rejected_texts: int = 0
    rejected: dict[str, int] = field(default_factory=dict)
    rejected_share: float = 0.0
    noted: dict[str, int] = field(default_factory=dict)
    blocks: int = 0
    leftover_tokens: int = 0
    pending_files: int = 0  # new in a followed corpus, but not yet whole


@dataclass(kw_only=True)
class _Problems:
    """What is wrong, although the run goes on."""

    save_error: str | None = None
    write_error: str | None = None
    metrics_gaps: list[list[int]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    recent_warnings: list[Record] = field(default_factory=list)


@dataclass(kw_only=True)
class Status(_Problems, _Texts, _Results, _Training, _Process):
    """A run's state and progress. status.json has all the fields side by side.

    docs/reference/run-directory.md describes them.
    """

    format: int = RUN_FORMAT

    def begin_process(self, pid: int) -> None:
        """Forgets what held only for the run's previous process."""
        self.pid = pid
        self.state = "starting"
        self.stalled = False
        self.steps_since_start = 0
        self.activity = self.activity_progress = self.stop_reason = None
        self.error = self.exit_code = self.write_error = None


def has_other_blocks(status: Status) -> bool:
    """Whether the evaluation's sample has moved on with the reading since the first evaluation."""
    return (status.evaluation or {}).get("covered") != (status.first_evaluation or {}).get("covered")


def losses_in(status: Status) -> dict[int, float]:
    """Returns the first and the best evaluation's loss by step, for when metrics.jsonl has lost them."""
    if status.evaluation and has_other_blocks(status):
        return {}
    best = {status.best_step: status.best_loss} if status.best_step and status.best_loss is not None else {}
    return evaluation_losses([status.first_evaluation] if status.first_evaluation else []) | best


def status_text(status: Status) -> str:
    return to_json(asdict(status), indent=2) + "\n"


def read_stored_status(run: RunDirectory) -> Status:
    """Reads what the run last wrote, without checking whether its process is still alive."""
    try:
        with mount_errors_explained(run.status):
            status = _parse(run, run.status.read_bytes())
    except FileNotFoundError:
        status = _unknown(run, "gone") if run.journal.exists() else Status(str(run.path))
    except (ValueError, TypeError, KeyError):
        status = _unknown(run, "damaged")
    if marker := StatusMarker.read(run.path):
        _apply_marker(marker, status, run)
    # The run may have been moved.
    status.checkpoint, status.best_checkpoint = (
        path and str(run.checkpoints / Path(path).name)
        for path in (status.checkpoint, status.best_checkpoint)
    )
    return status


def read_status(run: RunDirectory) -> Status:
    """Reads the run's status, and corrects it if the process has died, stalled or just been replaced."""
    # The lock is tested on both sides of the read, as the run may start or end meanwhile.
    held = is_locked(run)
    status = read_stored_status(run)
    if held and (holder := live_holder(run)) and holder.pid != status.pid:
        # A new process holds the lock, but has not yet overwritten the previous process's status.
        status.begin_process(holder.pid)
        return status
    if status.state in LIVE_STATES and not held and not is_locked(run):
        status.state, status.activity, status.activity_progress = "dead", None, None
        status.stalled = False
    elif status.state in LIVE_STATES and status.progress_time and status.stall_seconds:
        # The reader checks for a stall too, because a frozen process cannot report its own.
        status.stalled = time.time() - status.progress_time > status.stall_seconds
    return status


def _parse(run: RunDirectory, content: bytes) -> Status:
    stored: dict[str, Any] = dict(with_redacted_messages(json.loads(content))) | {"run": str(run.path)}
    if not (isinstance(stored["state"], str) and isinstance(stored["step"], int)):
        raise TypeError
    return Status(**{each.name: stored[each.name] for each in fields(Status) if each.name in stored})


def _unknown(run: RunDirectory, how: str) -> Status:
    warning = f"{run.status} is {how}, so the counts of restarts and of time spent are lost"
    return Status(str(run.path), UNKNOWN, warnings=[warning])


def _apply_marker(marker: StatusMarker, status: Status, run: RunDirectory) -> None:
    status.write_error = f"cannot write {run.status}: {os.strerror(marker.error_number)}"
    status.warnings.append(
        f"{status.write_error}; only the state and the step are up to date: check the space on that disk"
    )
    status.state, status.step, status.pid = marker.state, marker.step, marker.pid
    status.progress_time, status.activity, status.activity_progress = marker.progress_time, None, None
    failed = marker.state == "failed"
    status.error, status.exit_code = (status.write_error, 1) if failed else (None, None)


def send_request(request: Path) -> None:
    try:
        request.touch()
    except OSError as error:
        raise InputError(
            f"cannot write {request}: {error.strerror}",
            "send the process SIGTERM to stop, or SIGUSR1 to save",
        ) from None


def next_status(run: RunDirectory) -> Status:
    """Waits briefly, then reads the run's status. Raises if the run is stalled."""
    time.sleep(_POLL_SECONDS)
    status = read_status(run)
    if status.stalled:
        raise LmstreamError(
            f"{run.path} is stalled, and does not answer", f"end it with: kill -KILL {status.pid}"
        )
    return status
