"""What the journal's rollbacks mean: which batches are passed over, and which checkpoints are void."""

from collections.abc import Sequence

from lmstream.data.loader import Position
from lmstream.run.journal import HEALTHY_THROUGH, Entry

MOST_IN_A_ROW = 3
_PROGRESS_STEPS = 100  # healthy steps past the last divergence that count as getting over it


def next_position(position: Position, plan: int, epoch: float, rollbacks: Sequence[Entry]) -> Position:
    """Where the batch after `position` starts: under the run's plan, and past any offending batches."""
    if position.plan < plan:
        position = Position(plan, (), epoch)
    in_force: list[Entry] = []
    for entry in rollbacks:
        if entry["gave_up"]:
            # The batches were not to blame, so those that still lie ahead come back.
            in_force = [each for each in in_force if each[HEALTHY_THROUGH] < entry["step"]]
        else:
            in_force.append(entry)
    for first, after in sorted(tuple(map(Position.parse, entry["passed_over"])) for entry in in_force):
        if first <= position < after:
            position = after
    return position


def without_progress(rollbacks: Sequence[Entry], healthy_through: int) -> int:
    """How many rollbacks in a row have led to a divergence that came after `well_through`."""
    number = 0
    for entry in reversed(rollbacks):
        if entry["gave_up"] or healthy_through >= entry["from_step"] + _PROGRESS_STEPS:
            break
        number, healthy_through = number + 1, entry[HEALTHY_THROUGH]
    return number


def is_void(step: int, rollbacks_then: int, rollbacks: Sequence[Entry]) -> bool:
    """Whether a checkpoint, saved after `rollbacks_then` rollbacks, has since been rolled back over."""
    return any(step > entry["step"] for entry in rollbacks[rollbacks_then:])
