"""`fork`: makes a new, stopped run from a checkpoint of another."""

import shlex
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from lmstream.base import atomic, disk, phrases
from lmstream.base.config import dotted
from lmstream.base.config.load import Overrides, to_yaml
from lmstream.base.config.schema import DataSettings
from lmstream.base.config.sources import has_moved
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.base.secrets import SecretsFile
from lmstream.data.files.search import NoCorpusError
from lmstream.data.loader import Position
from lmstream.run.checkpoint_store import CheckpointStore, StoredPart, find_damage, read_state
from lmstream.run.console import Console
from lmstream.run.events import (
    Cooldown,
    Event,
    FilesChanged,
    Forked,
    Replanned,
    ReplayLimited,
    Rollback,
    SelectionChanged,
    SettingsChanged,
    SettingsEvent,
    to_line,
)
from lmstream.run.journal import Journal
from lmstream.run.log_writer import BufferedLogWriter
from lmstream.run.metrics_log import MetricsLog
from lmstream.run.records import RecordFile
from lmstream.run.request import read_request, write_request
from lmstream.run.status import Status, read_stored_status, status_text
from lmstream.run.tensorboard import write_past_events
from lmstream.training.checkpoint import consistency
from lmstream.training.checkpoint.model_source import started_journal
from lmstream.training.launch.lifecycle import disk_errors_explained
from lmstream.training.launch.resolve import changes_for, resolve_overrides
from lmstream.training.launch.run_secrets import clean_files, store_secrets
from lmstream.training.loop.schedule import Progress, fraction_done
from lmstream.training.loop.selector import SELECTION_KEYS
from lmstream.training.start.stored_plan import is_planned_corpus

_MIRROR = "checkpoint.remote"


def fork(run: RunDirectory, to: Path, step: int | None, given: Overrides, console: Console) -> None:
    journal, to = started_journal(run), disk.new_folder_path(to)
    if "run" in changes_for(run, given):  # it also refuses a mistake before anything is copied
        raise InputError("`run` cannot be set here", "name the new run with --to")
    if run.path.resolve() in to.parents:
        raise InputError(f"{to} lies within {run.path}", "give --to a folder beside the run")
    step = _choose_step(run, step, console)
    with disk_errors_explained(), atomic.new_folder(to) as folder:
        new = RunDirectory.at(folder)
        if disk.is_closed(run.path):  # the fork quotes the same corpus
            disk.restrict_to_writers(to if to.exists() else folder)
        if journal.exposed:  # the fork shares its plan
            clean_files(run)
        replace(SecretsFile.read(run.secrets), path=new.secrets).write()
        copied = _share_files(run, new, step)
        state = read_state(_checkpoint(new, step))
        position = Position.parse(state[StoredPart.STATE]["position"])
        events = inherited(journal.events(), step, state["rollbacks"], position)
        atomic.write_file(new.journal, "".join(map(to_line, events)))
        forked = Journal(new)
        forked.append(Forked(step=step, settings={_MIRROR: None}, parent=str(run.path)))  # none is shared
        write_request(new, dotted.with_changes(read_request(run), {"run": to, _MIRROR: None}))
        status = _copy_history(run, new, forked, step)
        atomic.write_file(
            new.status,
            status_text(replace(status, run=str(to), checkpoint=str(_checkpoint(RunDirectory.at(to), step)))),
        )
        try:
            overrides = changes_for(new, given)  # the other weights are those of `step`
            resolved = resolve_overrides(new, overrides)
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(to))) from None
        store_secrets(new, None, overrides)
        if (mirror := resolved.config.checkpoint.remote) and mirror == journal.config.checkpoint.remote:
            raise InputError(f"{mirror} is the mirror of {run.path}", f"give the fork a {_MIRROR} of its own")
        if replans := _has_other_corpus(new, forked.config.data, resolved.config.data):
            forked.append(Replanned(step=step, number=forked.plan + 1))  # its first start makes that plan
        changes = dotted.describe_changes(forked.config, resolved.config)
        atomic.write_file(new.config, to_yaml(dotted.with_changes(resolved.config, {"run": to})))
    sharing = f"{phrases.size(copied)} had to be copied" if copied else "the two share its files"
    console.info(f"{to} is a fork of {run.path} at step {step:,}; {sharing}")
    for line in changes:
        console.info(f"after step {step:,}, {line}")
    if replans:
        console.info("data.train has other files, so the fork begins a fresh pass over it")
    for warning in resolved.warnings:
        console.warn(warning.replace(str(folder), str(to)))
    later = dotted.differences(forked.config, journal.config)
    if lacking := [key for key in dotted.keys_with(Trait.SELECTION) if key in later and key not in overrides]:
        console.warn(
            f"{run.path} changed {', '.join(lacking)} after step {step:,}, so the fork may train on text that"
            " has left that run: give the fork the change too, with `lmstream set`"
        )
    if journal.config.checkpoint.remote and not resolved.config.checkpoint.remote:
        console.warn(f"the fork has no mirror: give it a {_MIRROR} of its own if it needs one")
    if fraction_done(Progress(step, status.tokens, status.epoch), resolved.config) == 1:
        console.info(f"it has reached its length; give a greater one to `{resume_command(to)}`")
    else:
        finish = f"lmstream finish {shlex.quote(str(to))}"
        console.info(f"go on with `{resume_command(to)}`, or cool it down with `{finish}`")


def inherited(events: Iterable[Event], step: int, rollbacks: int, position: Position) -> Iterator[Event]:
    """The journal up to the checkpoint of `step`, which was saved after so many `rollbacks`.

    The fork has the corpus and the replay pool as they are now, so it also takes every later change to them.
    After a rollback, the checkpoint's `position` may lie past a change of text that has a later step.
    """
    chosen: dotted.Settings = {}
    for event in events:
        if isinstance(event, SettingsEvent):
            chosen = chosen | {key: value for key, value in event.settings.items() if key in SELECTION_KEYS}
        rollbacks -= isinstance(event, Rollback)
        first_step = event.step + isinstance(event, Cooldown)  # one that has not begun is the trunk's own
        if isinstance(event, Replanned | FilesChanged | ReplayLimited):
            yield replace(event, step=min(step, event.step))
        elif first_step <= step or (isinstance(event, Rollback) and rollbacks >= 0):
            yield event
        elif isinstance(event, SelectionChanged) and Position.parse(event.position) < position:
            yield SettingsChanged(step=step, settings=chosen)
            yield replace(event, step=step)


def _has_other_corpus(fork: RunDirectory, before: DataSettings, data: DataSettings) -> bool:
    if not has_moved(before.train, data.train):
        return False
    try:
        return not is_planned_corpus(read_document(fork.plan, RUN_FORMAT), data, moved=True)
    except NoCorpusError:  # the fork may be meant for another machine
        return False


def _choose_step(run: RunDirectory, step: int | None, console: Console) -> int:
    store = CheckpointStore(run.checkpoints)
    if step is not None and step not in (steps := store.steps()):
        having = (
            f"it has steps {phrases.listing([f'{each}' for each in steps], 20)}" if steps else "it has none"
        )
        raise InputError(f"{run.path} has no checkpoint of step {step:,}", having)
    if not (chosen := step or store.newest_good(console.warn)):
        raise InputError(f"{run.path} has no checkpoint yet", "ask it for one with `lmstream save`")
    return chosen


def _share_files(run: RunDirectory, new: RunDirectory, step: int) -> int:
    """Links the files that no run ever changes in place. Returns the bytes that had to be copied instead."""
    copied = 0

    def share(source: str | Path, target: str | Path) -> None:
        nonlocal copied
        copied += disk.link_or_copy(source, target)

    for source, target in [(run.plan, new.plan), (run.evaluation_set, new.evaluation_set)]:
        share(source, target)
    for source in (run.token_sample, run.retain_set, run.quiz, run.replay_pool, run.python_model):
        if source.exists():
            share(source, new.path / source.name)
    for source, target in [
        (run.base, new.base),
        (run.from_python, new.from_python),
        (run.drop_lists, new.drop_lists),
    ]:
        if source.exists():
            shutil.copytree(source, target, copy_function=share)
    try:
        shutil.copytree(_checkpoint(run, step), _checkpoint(new, step), copy_function=share)
    except (FileNotFoundError, shutil.Error):
        if _checkpoint(run, step).exists():
            raise
    if damage := find_damage(_checkpoint(new, step)):
        how = f"is damaged: {damage}" if _checkpoint(run, step).exists() else "was rotated away just now"
        raise InputError(f"the checkpoint {_checkpoint(run, step)} {how}", "fork from another one")
    return copied


def _copy_history(run: RunDirectory, new: RunDirectory, journal: Journal, step: int) -> Status:
    """Gives the fork the metrics, samples and TensorBoard curves up to `step`, and returns its status."""
    config = journal.config
    RecordFile(run.metrics).copy_up_to(step, new.metrics)
    RecordFile(run.samples).copy_up_to(step, new.samples)
    if "tensorboard" in config.log.to:
        past = (record for path in (new.metrics, new.samples) for record in RecordFile(path).up_to(step - 1))
        write_past_events(new.tensorboard, past, like=run.tensorboard)
    log = MetricsLog(new, step, BufferedLogWriter(), config.log.to)  # it logs the records of `step` itself
    trunk, trained = read_stored_status(run), RecordFile(new.metrics).last_logged(step) or {}
    status = Status(str(new.path), "stopped", loss=trained.get("loss"), lr=trained.get("lr"))
    consistency.restore_progress(new, status)
    done = fraction_done(Progress(step, status.tokens, status.epoch), config)
    return replace(
        status,
        progress=None if config.is_endless else done,
        evaluation=log.last.get("eval"),
        first_evaluation=log.first_evaluation,
        tokens_per_second=trunk.tokens_per_second,
        save_seconds=trunk.save_seconds,
        rollbacks=len(journal.rollbacks),
        time=time.time(),
    )


def _checkpoint(run: RunDirectory, step: int) -> Path:
    return CheckpointStore(run.checkpoints).path(step)
