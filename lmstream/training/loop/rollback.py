"""Rolls a diverged run back, and follows past rollbacks when choosing a checkpoint or the next batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from lmstream.base.config import dotted
from lmstream.base.errors import InputError, UnrecoverableError
from lmstream.data.loader import Position
from lmstream.data.source import SourcePosition
from lmstream.run.checkpoint_store import CheckpointStore, read_state
from lmstream.run.events import Rollback, SettingsChanged
from lmstream.run.journal import Journal
from lmstream.run.reporter import StatusReporter

_MOST_IN_A_ROW = 3
_PROGRESS_STEPS = 100  # this many healthy steps past a divergence count as a recovery
_UPDATE_SETTINGS = {"train.lr", "train.min_lr", "train.weight_decay", "train.clip_norm"}


@dataclass(frozen=True)
class Divergence:
    """What went wrong and where, for the rollback."""

    symptom: str
    step: int
    healthy_through: int
    skipped: tuple[Position, Position]  # from the last batch with a normal loss, whose update did the harm
    worst: Sequence[str] = ()  # a line on each of the worst blocks where the trouble began


def choose_checkpoint(store: CheckpointStore, journal: Journal, reporter: StatusReporter) -> Path | None:
    """Finds the newest checkpoint that is intact and not rolled back, and sets the later ones aside."""
    steps, status = store.steps(), reporter.status
    if status.checkpoint and not steps:
        raise InputError(
            f"the checkpoints of {status.run} are gone; it was at step {status.step:,}",
            "restore one from a copy, or start again from the base model in a new `run`",
        )
    undone = [step for step in steps if journal.rollbacks and _is_rolled_back(store, step, journal)]
    step = store.newest_good(reporter.warn, among=[step for step in steps if step not in undone])
    return _resume_from(step, undone, store, reporter)


def roll_back(
    divergence: Divergence, store: CheckpointStore, journal: Journal, reporter: StatusReporter
) -> None:
    """Leaves the run at its last healthy checkpoint. Raises if rolling back has not been helping."""
    healthy_through = divergence.healthy_through
    healthy = [each for each in store.steps() if each <= healthy_through]
    step = store.newest_good(reporter.warn, among=healthy) or 0
    futile = failed_rollbacks(journal.rollbacks, healthy_through)
    gave_up = futile >= _MOST_IN_A_ROW
    if not futile and not any(each.gave_up for each in journal.rollbacks[-1:]):
        store.delete_set_aside("rolled-back")  # the run recovered from the last one, so free the disk
    _backdate_corrections(journal, step, healthy_through)
    journal.append(
        Rollback(
            step=step,
            from_step=divergence.step,
            reason=divergence.symptom,
            passed_over=divergence.skipped,
            gave_up=gave_up,
            well_through=healthy_through,
        )
    )
    _resume_from(step or None, [later for later in store.steps() if later > healthy_through], store, reporter)
    reporter.status.rollbacks = sum(not each.gave_up for each in journal.rollbacks)
    place = f"step {step:,}" if step else "the base model"
    if gave_up:
        settings = journal.config.train
        lower = settings.lr / 10
        other = "train.precision=bf16 or fp32" if settings.precision == "fp16" else "train.clip_norm=0.5"
        raise UnrecoverableError(
            f"training diverged at step {divergence.step:,}: {divergence.symptom}",
            f"{_MOST_IN_A_ROW} rollbacks in a row did not help; the run is back at {place}",
            *divergence.worst,
            f"resume with a lower learning rate, such as train.lr={lower:.2g}, or with {other}",
        )
    message = (
        f"at step {divergence.step:,} {divergence.symptom}: rolling back to {place}, and passing over"
        f" the batches of steps {healthy_through + 1:,} to {divergence.step:,}"
    )
    reporter.warn("\n  ".join([message, *divergence.worst]), topic="rollback")
    reporter.alert("rollback")


def _backdate_corrections(journal: Journal, back_to: int, healthy_through: int) -> None:
    """Applies what the user changed after the trouble began in place of the values that may have caused it.

    Otherwise every rollback would replay a mistaken `lmstream set` before it reached the correction.
    """
    changes = [
        each for each in journal.events() if isinstance(each, SettingsChanged) and each.step >= back_to
    ]
    late = {key for change in changes if change.step > healthy_through for key in change.settings}
    if not (corrected := late & _UPDATE_SETTINGS):
        return
    steps = {healthy_through, *(change.step for change in changes if corrected & change.settings.keys())}
    latest = journal.config
    if any(corrected & dotted.differences(journal.config_after(step), latest).keys() for step in steps):
        # All go together, as train.min_lr must stay below train.lr.
        settings = {
            key: value for key, value in dotted.settings_of(latest).items() if key in _UPDATE_SETTINGS
        }
        journal.append(
            SettingsChanged(step=min(steps), settings=settings, reason="corrected before a rollback")
        )


def _resume_from(
    step: int | None, undone: list[int], store: CheckpointStore, reporter: StatusReporter
) -> Path | None:
    chosen = None if step is None else store.path(step)
    # Write the status first: a later start uses it to tell lost checkpoints from none having been saved.
    with reporter.updating() as status:
        status.checkpoint = str(chosen) if chosen else None
        status.step = step or 0
    reporter.write_status()
    store.set_aside(undone, "rolled-back")
    store.set_aside([later for later in store.steps() if later > (step or 0)], "damaged")
    return chosen


def _is_rolled_back(store: CheckpointStore, step: int, journal: Journal) -> bool:
    try:
        return is_rolled_back(step, read_state(store.path(step))["rollbacks"], journal.rollbacks)
    except (InputError, KeyError, TypeError):
        return False  # it is damaged, and verifying it will report that


def next_position(position: Position, plan: int, epoch: float, journal: Journal) -> Position:
    """Where the batch after `position` starts: in the current plan, past batches that a rollback skips."""
    if position.plan < plan:
        position = Position(plan, (), epoch)
    in_force: list[tuple[Rollback, int]] = []
    for rollback, selections in zip(journal.rollbacks, journal.selections_before, strict=True):
        if rollback.gave_up:
            # Skipping did not help, so the skipped batches that still lie ahead are trained on after all.
            in_force = [each for each in in_force if each[0].well_through < rollback.step]
        else:
            in_force.append((rollback, selections))
    ranges = ((tuple(map(Position.parse, each.passed_over)), selections) for each, selections in in_force)
    for (first, after), selections in sorted(ranges):
        changes = (Position.parse(each.position) for each in journal.selections[selections:])
        if position.plan == first.plan and any(
            each.plan == first.plan and each <= position and each < first for each in changes
        ):
            position = _pass_over_by_source(position, first, after)
        elif first <= position < after:
            position = after
    return position


def _pass_over_by_source(position: Position, first: Position, after: Position) -> Position:
    """After a change of text or weights, the sources of a mix no longer reach the range together."""
    places = []
    for own, start, end in zip_longest(
        position.places, first.places, after.places, fillvalue=SourcePosition()
    ):
        # It keeps its count of blocks, or the other sources would have to catch up.
        places.append(end._replace(taken=own.taken) if start[:3] <= own[:3] < end[:3] else own)
    return position._replace(places=tuple(places))


def failed_rollbacks(rollbacks: Sequence[Rollback], healthy_through: int) -> int:
    """Counts the latest rollbacks in a row that were soon followed by another divergence."""
    number = 0
    for rollback in reversed(rollbacks):
        if rollback.gave_up or healthy_through >= rollback.from_step + _PROGRESS_STEPS:
            break
        number, healthy_through = number + 1, rollback.well_through
    return number


def is_rolled_back(step: int, rollbacks_then: int, rollbacks: Sequence[Rollback]) -> bool:
    """Whether a later rollback has undone the checkpoint that was saved after `rollbacks_then` rollbacks."""
    return any(step > rollback.step for rollback in rollbacks[rollbacks_then:])
