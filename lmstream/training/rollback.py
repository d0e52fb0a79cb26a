"""Finds the checkpoint to go on from, at a start and after a divergence."""

from pathlib import Path

from lmstream.checkpoint.store import CheckpointStore, read_state
from lmstream.errors import InputError, UnrecoverableError
from lmstream.run.journal import HEALTHY_THROUGH, Journal
from lmstream.run.reporter import StatusReporter
from lmstream.training import rollback_rules
from lmstream.training.divergence import Divergence


def choose_checkpoint(store: CheckpointStore, journal: Journal, reporter: StatusReporter) -> Path | None:
    """The newest that verifies and that no rollback has made void; later ones are set aside."""
    steps, status = store.steps(), reporter.status
    if status.checkpoint and not steps:
        raise InputError(
            f"the checkpoints of {status.run} are gone; it was at step {status.step:,}",
            "restore one from a copy, or start again from the base model in a new `run`",
        )
    void = [step for step in steps if journal.rollbacks and _is_void(store, step, journal)]
    step = store.newest_good(reporter.warn, among=[step for step in steps if step not in void])
    return _settle_on(step, void, store, reporter)


def roll_back(
    divergence: Divergence, store: CheckpointStore, journal: Journal, reporter: StatusReporter
) -> None:
    """Leaves the run at its last healthy checkpoint. Raises if rolling back has not been helping."""
    healthy_through = divergence.healthy_through
    step = (
        store.newest_good(reporter.warn, among=[each for each in store.steps() if each <= healthy_through])
        or 0
    )
    futile = rollback_rules.without_progress(journal.rollbacks, healthy_through)
    gave_up = futile >= rollback_rules.MOST_IN_A_ROW
    if not futile and not any(entry["gave_up"] for entry in journal.rollbacks[-1:]):
        store.forget_set_aside("rolled-back")  # the run got over that one, and they would fill the disk
    journal.add(
        "rollback",
        step,
        from_step=divergence.step,
        reason=divergence.symptom,
        passed_over=divergence.skipped,
        gave_up=gave_up,
        **{HEALTHY_THROUGH: healthy_through},
    )
    _settle_on(step or None, [later for later in store.steps() if later > healthy_through], store, reporter)
    reporter.update(rollbacks=sum(not entry["gave_up"] for entry in journal.rollbacks))
    place = f"step {step:,}" if step else "the base model"
    if gave_up:
        settings = journal.config.train
        other = "train.precision=bf16 or fp32" if settings.precision == "fp16" else "train.clip_norm=0.5"
        raise UnrecoverableError(
            f"training diverged at step {divergence.step:,}: {divergence.symptom}",
            f"{rollback_rules.MOST_IN_A_ROW} rollbacks in a row did not help; the run is back at {place}",
            f"resume with a lower learning rate, such as train.lr={settings.lr / 10:.2g}, or with {other}",
        )
    reporter.warn(
        f"at step {divergence.step:,} {divergence.symptom}: rolling back to {place}, and passing over"
        f" the batches of steps {healthy_through + 1:,} to {divergence.step:,}",
        topic="rollback",
    )
    reporter.alert("rollback")


def _settle_on(
    step: int | None, void: list[int], store: CheckpointStore, reporter: StatusReporter
) -> Path | None:
    chosen = None if step is None else store.path(step)
    # The status first: it is how a later start tells lost checkpoints from none yet.
    reporter.update(checkpoint=chosen and str(chosen), step=step or 0)
    reporter.write_status()
    store.set_aside(void, "rolled-back")
    store.set_aside([later for later in store.steps() if later > (step or 0)], "damaged")
    return chosen


def _is_void(store: CheckpointStore, step: int, journal: Journal) -> bool:
    try:
        return rollback_rules.is_void(step, read_state(store.path(step))["rollbacks"], journal.rollbacks)
    except (InputError, KeyError, TypeError):
        return False  # damaged, which verifying will find and name
