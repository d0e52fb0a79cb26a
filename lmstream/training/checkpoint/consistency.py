"""Compares a run's own files with each other, to find one that is lost or incomplete. Needs no torch."""

from typing import Any

from lmstream.base.errors import InputError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.checkpoint_store import CheckpointStore, StoredPart, read_state
from lmstream.run.records import RecordFile
from lmstream.run.status import UNKNOWN, Status


def evidence_of_training(run: RunDirectory, status: Status) -> str | None:
    """Returns a phrase naming evidence, other than the journal, that the run has taken a step."""
    if steps := CheckpointStore(run.checkpoints).steps():
        return f"it has a checkpoint of step {steps[-1]:,}"
    if (step := RecordFile(run.metrics).last_step()) > 0:
        return f"its {run.metrics.name} reaches step {step:,}"
    if status.step > 0:
        return f"its {run.status.name} reaches step {status.step:,}"
    if run.model.exists():
        return "it has a finished model"
    return "it has had checkpoints" if status.checkpoint or any(run.checkpoints.glob("*step-*")) else None


def check_journal_not_lost(run: RunDirectory, status: Status) -> None:
    """Given an empty journal, raises if the run has trained. Treating it as new would overwrite it."""
    if evidence := evidence_of_training(run, status):
        how = "empty" if run.journal.exists() else "gone"
        raise InputError(
            f"{run.journal} is {how}, but the run has trained: {evidence}",
            "restore it from a copy, or start a new `run` with one of this run's checkpoints as model.name",
        )


def check_checkpoints_not_lost(run: RunDirectory, status: Status) -> None:
    """Given no checkpoints, raises if the run has trained and no status says whether it ever saved."""
    if status.state == UNKNOWN and not status.checkpoint and (evidence := evidence_of_training(run, status)):
        raise InputError(
            f"{run.checkpoints} holds no checkpoint and {run.status.name} is damaged or gone,"
            f" but the run has trained: {evidence}",
            "restore the checkpoints from a copy, or start again from the base model in a new `run`",
        )


def newest_state(run: RunDirectory) -> dict[str, Any]:
    """Returns the newest checkpoint's state.json, unverified, or {} if it is missing or unreadable."""
    return _state_at(run, max(CheckpointStore(run.checkpoints).steps(), default=0))


def restore_progress(run: RunDirectory, status: Status) -> bool:
    """Gives `status` the counters of the newest checkpoint. Returns whether it could read them all."""
    store = CheckpointStore(run.checkpoints)
    if not (step := max(store.steps(), default=0)):
        return False
    status.step = step
    status.checkpoint = str(store.path(step))
    try:
        done = _state_at(run, step)[StoredPart.STATE]["done"]
        status.tokens, status.epoch = done["tokens"], done["epoch"]
    except (KeyError, TypeError):
        return False
    return True


def recover_status(run: RunDirectory, status: Status) -> Status:
    """Returns `status`, filled in from the newest checkpoint if status.json is damaged."""
    if status.state == UNKNOWN:
        restore_progress(run, status)
    return status


def metrics_gaps(run: RunDirectory, known: list[list[int]], step: int) -> list[list[int]]:
    """Returns the [first, last] ranges of steps that metrics.jsonl lacks, up to the checkpoint of `step`."""
    gaps = [[first, min(last, step)] for first, last in known if first <= step]
    state, written = _state_at(run, step), RecordFile(run.metrics).last_step(step)
    # Older checkpoints lack `logged_step`, so with them only an empty metrics.jsonl is detected.
    logged = state.get("logged_step", step if written < 0 else written) if state else written
    return with_gap(gaps, written + 1, logged)


def with_gap(gaps: list[list[int]], first: int, last: int) -> list[list[int]]:
    return [*(gap for gap in gaps if gap[0] < first), [first, last]] if first <= last else gaps


def describe_gaps(run: RunDirectory, gaps: list[list[int]]) -> str | None:
    ranges = ", ".join(f"{first:,} to {last:,}" for first, last in gaps)
    return f"{run.metrics} is incomplete: it lacks the records of steps {ranges}" if gaps else None


def _state_at(run: RunDirectory, step: int) -> dict[str, Any]:
    try:
        return read_state(CheckpointStore(run.checkpoints).path(step)) if step else {}
    except InputError:  # the damage is reported later, when the checkpoint is verified
        return {}
