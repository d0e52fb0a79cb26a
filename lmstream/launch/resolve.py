"""Decides what a `train` or `resume` command means for the run as it stands."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from lmstream import atomic
from lmstream.checkpoint import consistency
from lmstream.checkpoint.store import CheckpointStore, find_damage
from lmstream.config import dotted
from lmstream.config.combinations import check_combinations
from lmstream.config.schema import Config
from lmstream.config.traits import Trait
from lmstream.corpus.search import NoCorpusError
from lmstream.corpus.storage import AccessLostError
from lmstream.data.corpora import Corpora
from lmstream.formats import DATA_VERSION, unreadable
from lmstream.launch.changes import describe_cut, requested_changes, settings_to_begin_again
from lmstream.run.console import open_console
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.report import describe_regression, resume_command
from lmstream.run.request import Request, ResolvedRequest, read_request, write_request
from lmstream.run.status import UNKNOWN, Status, StatusMarker, read_stored_status, status_text
from lmstream.run.systemd import notify_systemd
from lmstream.training.schedule import Progress, describe_length, fraction_done

_OF_STEPS = ("train.", "unfreeze.")


def resolve(request: Request, journal: Journal, status: Status) -> ResolvedRequest | None:
    """None if the run is finished, and nothing more is asked of it."""
    run, given = request.run, request.given
    if not journal.started:
        consistency.check_journal_is_there(run, status)
        write_request(run, config := dotted.with_changes(given or read_request(run), request.overrides))
        check_combinations(config)
        return ResolvedRequest(config)
    resolved = _for_a_begun_run(request, journal, status)
    if resolved.begin_again or resolved.changed or resolved.replan or not _is_finished(run, status):
        check_combinations(resolved.config)
        return resolved
    # Other files in the same place are another corpus, and must not pass for finished.
    with suppress(NoCorpusError, AccessLostError):
        Corpora.reopen(run, resolved.config.data, resolved.config.data, sampling=True)
    if status.write_error:
        _store_status_at_last(run, status)
    _say_it_is_finished(run, status, resolved.warnings)
    return None


def check_could_resume(run: RunDirectory, config: Config) -> None:
    """Raises what `train` would raise for the run that is there, if there is one. It writes nothing."""
    journal, status = Journal(run), consistency.rebuilt(run, read_stored_status(run))
    if not journal.started:
        if not config.checkpoint.remote:  # which would bring the journal back
            consistency.check_journal_is_there(run, status)
    elif not (resolved := _for_a_begun_run(Request(run, config), journal, status)).begin_again:
        Corpora.reopen(run, journal.config.data, resolved.config.data)


def _for_a_begun_run(request: Request, journal: Journal, status: Status) -> ResolvedRequest:
    run, given = request.run, request.given
    earlier = read_request(run)  # refuses a run of a later format
    _check_journal(run, journal)
    consistency.check_checkpoints_are_there(run, status)
    asked = dotted.differences(earlier, given) if given else request.overrides
    if given and given.data.version == DATA_VERSION:  # the default, which is for new runs only
        asked = {key: value for key, value in asked.items() if key != "data.version"}
    if not has_trained(run, journal, status):
        config = settings_to_begin_again(run, journal, asked)
        return ResolvedRequest(config, given=given, begin_again=True, warnings=describe_cut(run, journal))
    changes = requested_changes(run, journal, asked)
    config = dotted.with_changes(journal.config, changes)
    resolved = ResolvedRequest(
        config, changes, asked, given, request.replan, warnings=describe_cut(run, journal)
    )
    if not (idle := _without_effect(run, journal.config, resolved, status)):
        return resolved
    # Stored, they would pass for the settings that the model was trained with.
    kept, as_given = {key: changes[key] for key in changes if key not in idle}, dotted.settings_of(earlier)
    return replace(
        resolved,
        config=dotted.with_changes(journal.config, kept),
        changed=kept,
        named=[key for key in asked if key not in idle],
        given=given and dotted.with_changes(given, {key: as_given[key] for key in idle}),
        warnings=[*resolved.warnings, _describe_idle(run, journal.config, config, idle)],
    )


def _check_journal(run: RunDirectory, journal: Journal) -> None:
    journal.check_settings()
    if consistency.newest_state(run).get("rollbacks", 0) > len(journal.rollbacks):
        raise unreadable(run.journal, ValueError("it lacks a rollback that the newest checkpoint knows of"))


def has_trained(run: RunDirectory, journal: Journal, status: Status) -> bool:
    """In doubt it has, and its settings stay as they are."""
    journalled = any(entry["step"] for entry in journal.entries) or journal.rollbacks
    return bool(journalled or status.state == UNKNOWN or consistency.sign_of_training(run, status))


def _without_effect(
    run: RunDirectory, current: Config, resolved: ResolvedRequest, status: Status
) -> list[str]:
    """The changes that only a step could obey, if the run has no step left."""
    store, idle = (
        CheckpointStore(run.checkpoints),
        [key for key in resolved.changed if key.startswith(_OF_STEPS)],
    )
    finished = _is_finished(run, status)
    saved = consistency.saved_progress(run) or (vars(status) if finished else {})
    if not idle or "tokens" not in saved:
        return []
    done = Progress(saved["step"], saved["tokens"], saved["epoch"])
    if fraction_done(done, resolved.config.train) < 1 or (
        not finished and find_damage(store.path(done.step))
    ):
        return []
    if finished and len(idle) == len(resolved.changed) and not resolved.replan:
        return idle
    ends_the_run = dotted.keys_with(Trait.LENGTH) if fraction_done(done, current.train) < 1 else ()
    return [key for key in idle if key not in (*dotted.keys_with(Trait.PROCESS), *ends_the_run)]


def _describe_idle(run: RunDirectory, current: Config, wanted: Config, idle: Collection[str]) -> str:
    before, settings = dotted.settings_of(current), wanted.train
    limits = [
        key for key, limit in [("train.steps", settings.steps), ("train.tokens", settings.tokens)] if limit
    ]
    lines = [
        f"nothing was trained, since the run has reached its length already: {describe_length(settings)}",
        ", ".join(f"{key} stays {dotted.shown(before[key])}" for key in idle),
        f"to train on, give the change with a greater {' and '.join(limits) or 'train.epochs'}"
        f" to `{resume_command(run.path)}`; to train anew, set another `run`",
    ]
    return "\n  ".join(lines)


def _is_finished(run: RunDirectory, status: Status) -> bool:
    newest = max(CheckpointStore(run.checkpoints).steps(), default=status.step)
    return status.state == "finished" and newest == status.step and run.model.exists()


def _store_status_at_last(run: RunDirectory, status: Status) -> None:
    """The run ended on a full disk, and no later process of it will write the file."""
    warnings = [each for each in status.warnings if not each.startswith(str(status.write_error))]
    with suppress(OSError):
        atomic.write_file(run.status, status_text(replace(status, write_error=None, warnings=warnings)))
        StatusMarker.clear(run.path)


def _say_it_is_finished(run: RunDirectory, status: Status, warnings: Collection[str]) -> None:
    notify_systemd("READY=1")  # a service that never says so counts as failed
    console, gaps = open_console(), consistency.metrics_gaps(run, status.metrics_gaps, status.step)
    for warning in filter(
        None, [consistency.describe_gaps(run, gaps), describe_regression(status), *warnings]
    ):
        console.warn(warning)
    console.info(f"{run.path} is already finished, at step {status.step:,}; its model is in {run.model}")
