"""Decides what a `train` or `resume` command changes in a run, from its settings and edits to config.yaml."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lmstream.base import atomic, migrations
from lmstream.base.config import dotted
from lmstream.base.config.checks import (
    check_combinations,
    check_epochs_change,
    refuse_settings_of_other_tasks,
)
from lmstream.base.config.load import Overrides, parse_changes, read_file, to_yaml
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.disk import mount_errors_explained
from lmstream.base.errors import InputError
from lmstream.base.formats import unreadable
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.data.files.search import NoCorpusError
from lmstream.data.files.storage import AccessLostError
from lmstream.run.checkpoint_store import CheckpointStore, find_damage
from lmstream.run.console import open_console
from lmstream.run.describe import describe_regression
from lmstream.run.journal import Journal
from lmstream.run.request import Request, ResolvedRequest, read_request, write_request
from lmstream.run.status import UNKNOWN, Status, StatusMarker, read_stored_status, status_text
from lmstream.run.systemd import notify_systemd
from lmstream.training.checkpoint import consistency
from lmstream.training.checkpoint.model_source import started_journal
from lmstream.training.loop.schedule import Progress, describe_length, fraction_done
from lmstream.training.start.stored_plan import reopen_corpora

_FIXED = dotted.keys_with(Trait.FIXED)
_ENCODING = "data.encoding"  # it says what the files are, so it may change where they may
_KEY = re.compile(r"^( *)(\w+):", re.MULTILINE)
_STEP_SECTIONS = ("train.", "unfreeze.", "lora.base")


def resolve(request: Request, journal: Journal, status: Status) -> ResolvedRequest | None:
    """Returns the resolved request, or None if the run is finished and the request changes nothing."""
    run, given = request.run, request.given
    if not journal.started:
        consistency.check_journal_not_lost(run, status)
        write_request(run, config := dotted.with_changes(given or read_request(run), request.overrides))
        check_combinations(config)
        return ResolvedRequest(config)
    resolved = _resolve_started_run(request, journal, status)
    if resolved.begin_again or resolved.changed or resolved.replan or not _is_finished(run, status):
        check_combinations(resolved.config)
        return resolved
    # Raises if other files have replaced the corpus, because the run has not been trained on those.
    with suppress(NoCorpusError, AccessLostError):
        reopen_corpora(run, journal, resolved.config.data, sampling=True)
    if status.write_error:
        _write_missing_status(run, status)
    _report_already_finished(run, status, resolved.warnings)
    return None


def check_could_resume(run: RunDirectory, config: Config) -> None:
    """Raises any error that `train` would raise about an existing run, without writing anything."""
    journal, status = Journal(run), consistency.recover_status(run, read_stored_status(run))
    if not journal.started:
        if not config.checkpoint.remote:  # a mirror would restore the journal
            consistency.check_journal_not_lost(run, status)
    elif not (resolved := _resolve_started_run(Request(run, config), journal, status)).begin_again:
        reopen_corpora(run, journal, resolved.config.data)


def changes_for(run: RunDirectory, overrides: Overrides) -> dotted.Settings:
    """Parses what `set`, `resume` or `fork` was given."""
    return parse_changes(overrides, lambda: edited_config(run, started_journal(run)))


def resolve_overrides(run: RunDirectory, overrides: Mapping[str, Any]) -> ResolvedRequest:
    """Works out what `resume` would make of these overrides, without writing anything."""
    status = consistency.recover_status(run, read_stored_status(run))
    resolved = _resolve_started_run(Request(run, None, overrides), started_journal(run), status)
    check_combinations(resolved.config)
    refuse_settings_of_other_tasks(resolved.config, kinds_known=False)
    return resolved


def _resolve_started_run(request: Request, journal: Journal, status: Status) -> ResolvedRequest:
    run, given = request.run, request.given
    earlier = read_request(run)  # refuses a run of a later format
    journal.check_settings()
    if consistency.newest_state(run).get("rollbacks", 0) > len(journal.rollbacks):
        raise unreadable(run.journal, ValueError("it lacks a rollback that the newest checkpoint knows of"))
    consistency.check_checkpoints_not_lost(run, status)
    asked = dotted.differences(earlier, given) if given else request.overrides
    # A repeated command says `auto` for what it once left to a fixed default. That asks for no change.
    defaulted = migrations.taken_by_default(journal.start.rules, dotted.settings_of(earlier)) if given else []
    asked = {key: value for key, value in asked.items() if key not in defaulted or value != "auto"}
    if not has_trained(run, journal, status):
        return ResolvedRequest(_begin_again_config(run, journal, asked), given=given, begin_again=True)
    changes = _requested_changes(run, journal, asked, request.replan)
    config = dotted.with_changes(journal.config, changes)
    resolved = ResolvedRequest(config, changes, asked, given, request.replan)
    if not (ignored := _changes_without_effect(run, journal.config, resolved, status)):
        return resolved
    # If these changes were stored, they would look like settings that the model was trained with.
    kept, as_given = {key: changes[key] for key in changes if key not in ignored}, dotted.settings_of(earlier)
    return replace(
        resolved,
        config=dotted.with_changes(journal.config, kept),
        changed=kept,
        named=[key for key in asked if key not in ignored],
        given=given and dotted.with_changes(given, {key: as_given[key] for key in ignored}),
        warnings=[_describe_ignored(run, journal.config, config, ignored)],
    )


def has_trained(run: RunDirectory, journal: Journal, status: Status) -> bool:
    """Whether the run has taken a step. Returns True if that is unknown, so that its settings stay fixed."""
    return bool(journal.has_steps or status.state == UNKNOWN or consistency.evidence_of_training(run, status))


def _requested_changes(
    run: RunDirectory, journal: Journal, overrides: Mapping[str, Any], replan: bool
) -> dotted.Settings:
    """Returns the settings that the overrides and config.yaml change. Raises if a change is not allowed."""
    current = journal.config
    wanted = _with_overrides(run, edited_config(run, journal), overrides)
    changes = dotted.differences(current, wanted)
    for key in _FIXED:
        if key in changes and _is_unchanged(key, changes[key], journal):
            del changes[key]
    if refused := [key for key in _FIXED if key in changes and not (replan and key == _ENCODING)]:
        before, shown = dotted.settings_of(current), dotted.shown
        replanning = ["or add --replan, to begin a fresh pass in that encoding"] * (refused == [_ENCODING])
        raise InputError(
            f"the run in {run.path} cannot change {', '.join(refused)}",
            *(f"{key} was {shown(before[key])} and would be {shown(changes[key])}" for key in refused),
            "leave it as it was, or start a new run with run=runs/another-name",
            *replanning,
        )
    check_epochs_change(changes, wanted)
    # A value given for an `auto` is a change even where it equals what the `auto` became.
    pinned = {key for key in overrides if key in journal.automatic and key not in _FIXED}
    return changes | {key: value for key, value in dotted.settings_of(wanted).items() if key in pinned}


def _begin_again_config(run: RunDirectory, journal: Journal, overrides: Mapping[str, Any]) -> Config:
    """Returns the settings for a run that has taken no step, and so may change any of them."""
    edits = dotted.differences(journal.config, edited_config(run, journal))
    return _with_overrides(run, dotted.with_changes(journal.requested_config, edits), overrides)


def _with_overrides(run: RunDirectory, config: Config, overrides: Mapping[str, Any]) -> Config:
    wanted = dotted.with_changes(config, overrides)
    if "run" in overrides and wanted.run != str(run.path):
        remedy = f"move {run.path} yourself, and resume it there"
        raise InputError("`run` cannot be overridden on resume", remedy)
    return wanted


def _is_unchanged(key: str, value: Any, journal: Journal) -> bool:
    if key in ("model.name", "model.tokenizer"):  # a relative folder that is gone now looks like a hub name
        return bool(value and os.path.abspath(value) == dotted.settings_of(journal.config)[key])
    # A block size that is left out is no request for another one, whoever chose the run's.
    return key in (*journal.automatic, "data.block_size") and value in ("auto", None)


def edited_config(run: RunDirectory, journal: Journal) -> Config:
    """Returns the journal's settings with the edits in config.yaml."""
    if not run.config.exists():
        return journal.config
    if _is_cut_short(run, journal):  # `steps: 6` may be what is left of `steps: 6000`
        raise InputError(
            f"{run.config} is incomplete", f"delete it, and it is written again from {run.journal.name}"
        )
    return dotted.with_changes(journal.config, read_file(run.config) | {"run": journal.config.run})


def _is_cut_short(run: RunDirectory, journal: Journal) -> bool:
    """Whether config.yaml lists the settings in the order that lmstream writes them, but ends early."""
    with mount_errors_explained(run.config):
        text = run.config.read_text("utf-8", "replace")
    written = list(journal.start.settings)  # by the release that began the run
    found = [key for key in _keys_in(text) if key in written]
    if text.startswith("run:") and found == written[: len(found)] != written:
        return True
    whole = to_yaml(journal.config)
    return whole.startswith(text) and whole.rstrip() != text.rstrip()


def _keys_in(text: str) -> Iterator[str]:
    section = ""
    for indent, name in _KEY.findall(text):
        section = section if indent else name
        yield f"{section}.{name}" if indent else name


def _changes_without_effect(
    run: RunDirectory, current: Config, resolved: ResolvedRequest, status: Status
) -> list[str]:
    """Returns the changed settings that affect only training steps, if the run has no step left to take."""
    ignored = [key for key in resolved.changed if key.startswith(_STEP_SECTIONS)]
    finished = _is_finished(run, status)
    saved = replace(status)
    if not ignored or not (consistency.restore_progress(run, saved) or finished):
        return []
    done = Progress(saved.step, saved.tokens, saved.epoch)
    checkpoint = CheckpointStore(run.checkpoints).path(done.step)
    if fraction_done(done, resolved.config) < 1 or (not finished and find_damage(checkpoint)):
        return []
    if finished and len(ignored) == len(resolved.changed) and not resolved.replan:
        return ignored
    ends_the_run = dotted.keys_with(Trait.LENGTH) if fraction_done(done, current) < 1 else ()
    return [key for key in ignored if key not in (*dotted.keys_with(Trait.PROCESS), *ends_the_run)]


def _describe_ignored(run: RunDirectory, current: Config, wanted: Config, ignored: Collection[str]) -> str:
    before, settings = dotted.settings_of(current), wanted.train
    limits = [f"train.{name}" for name in ("steps", "tokens") if getattr(settings, name)]
    lines = [
        f"nothing was trained, since the run has reached its length already: {describe_length(settings)}",
        ", ".join(f"{key} stays {dotted.shown(before[key])}" for key in ignored),
        f"to train on, give the change with a greater {' and '.join(limits) or 'train.epochs'}"
        f" to `{resume_command(run.path)}`; to train anew, set another `run`",
    ]
    return "\n  ".join(lines)


def _is_finished(run: RunDirectory, status: Status) -> bool:
    newest = max(CheckpointStore(run.checkpoints).steps(), default=status.step)
    return status.state == "finished" and newest == status.step and run.model.exists()


def _write_missing_status(run: RunDirectory, status: Status) -> None:
    """Writes status.json for a run that finished on a full disk, because no later process will."""
    warnings = [each for each in status.warnings if not each.startswith(str(status.write_error))]
    with suppress(OSError):
        atomic.write_file(run.status, status_text(replace(status, write_error=None, warnings=warnings)))
        StatusMarker.clear(run.path)


def _report_already_finished(run: RunDirectory, status: Status, warnings: Collection[str]) -> None:
    notify_systemd("READY=1")  # systemd counts a service that never sends this as failed
    console, gaps = open_console(), consistency.metrics_gaps(run, status.metrics_gaps, status.step)
    found = [consistency.describe_gaps(run, gaps), describe_regression(status)]
    for warning in filter(None, [*found, *warnings]):
        console.warn(warning)
    console.info(f"{run.path} is already finished, at step {status.step:,}; its model is in {run.model}")
