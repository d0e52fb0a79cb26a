"""`set`: changes the settings of a live run, or stores the change for a stopped one."""

from lmstream.base import atomic, secrets
from lmstream.base.config import dotted
from lmstream.base.config.checks import live_changes
from lmstream.base.config.load import Overrides, to_yaml
from lmstream.base.config.sources import sources_of
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.base.locks import locked
from lmstream.base.run_directory import RunDirectory, resume_command
from lmstream.data.texts.drop_list import DropList
from lmstream.run.console import Console
from lmstream.run.control import ControlRequest
from lmstream.run.journal import Journal
from lmstream.run.status import LIVE_STATES, Status, next_status, read_status
from lmstream.training.launch.lifecycle import disk_errors_explained
from lmstream.training.launch.resolve import changes_for, edited_config, resolve_overrides
from lmstream.training.launch.run_secrets import clean_files, store_secrets
from lmstream.training.loop.schedule import Progress, describe_length, fraction_done


def set_settings(run: RunDirectory, overrides: Overrides, console: Console) -> None:
    # Other `set` commands wait, as they read what this one changes. The run's own lock would fail a start.
    with locked(run.path):
        if not (asked := changes_for(run, overrides)):
            raise InputError("there is no setting to change", "name one, as in `lmstream set train.lr=1e-5`")
        _change(run, asked, console)


def _change(run: RunDirectory, asked: dotted.Settings, console: Console) -> None:
    status = _settled_status(run)
    _refuse_length_that_is_reached(run, asked, status)
    if "data.drop" in asked and (drop := resolve_overrides(run, asked).config.data.drop):
        DropList.open(drop)
    if not _has_more_than_secrets(run, asked, status, console):
        return
    if status.state not in LIVE_STATES or not _ask_live_run(run, asked, console):
        _store(run, asked, console)
        # A process that started meanwhile may have read config.yaml before the change was there.
        if _settled_status(run).state in LIVE_STATES and not _ask_live_run(run, asked, console):
            _change(run, asked, console)


def _has_more_than_secrets(
    run: RunDirectory, asked: dotted.Settings, status: Status, console: Console
) -> bool:
    """Stores the secrets among the settings, and returns whether anything else is left to do."""
    if asked.keys().isdisjoint(secrets.SETTINGS):
        return True
    resolve_overrides(run, asked)
    if status.state in LIVE_STATES:
        live_changes(Journal(run).config, asked)  # what is refused must not be stored
    with disk_errors_explained():
        clean_files(run)
        if not store_secrets(run, None, asked):
            return True
    console.info(f"the new secret is in {run.secrets}, and applies from the next start")
    before = edited_config(run, Journal(run))
    return bool(dotted.differences(before, dotted.with_changes(before, asked)))


def _settled_status(run: RunDirectory) -> Status:
    status = read_status(run)
    while status.state == "starting":  # a start may still change the settings that this is checked against
        status = next_status(run)
    return status


def _refuse_length_that_is_reached(run: RunDirectory, asked: dotted.Settings, status: Status) -> None:
    if status.state == "finished" or asked.keys().isdisjoint(dotted.keys_with(Trait.LENGTH)):
        return
    wanted = resolve_overrides(run, asked).config
    if fraction_done(Progress(status.step, status.tokens, status.epoch), wanted) == 1:
        raise InputError(
            f"the run is past {describe_length(wanted.train)} already, and would end without cooling down",
            "give a greater length, or end the run with `lmstream finish`",
        )


def _ask_live_run(run: RunDirectory, asked: dotted.Settings, console: Console) -> bool:
    """Returns False if the run ended before it took the change."""
    resolve_overrides(run, asked)  # refuses what no restart would allow either
    before = Journal(run).config
    if not (settings := live_changes(before, asked)):
        console.info(f"{run.path} has these settings already")
        return True
    request, earlier = ControlRequest(settings), len(Journal(run).selections)
    request.send(run)
    console.info(f"asking {run.path} to make the change when its step ends")
    if not (event := request.wait_for_answer(run)):
        return False
    selections = [each for each in Journal(run).selections[earlier:] if each.step == event.step]
    lines = dotted.describe_changes(before, dotted.with_changes(before, settings))
    for line in lines or ["nothing differs"] * (not selections):
        console.info(f"after step {event.step:,}, {line}")
    for selection in selections:
        console.info(selection.describe())
        for warning in selection.warnings:
            console.warn(warning)
    return True


def _store(run: RunDirectory, asked: dotted.Settings, console: Console) -> None:
    """Edits config.yaml, as a user could. The next start journals the edit."""
    resolved, journal = resolve_overrides(run, asked), Journal(run)
    before = edited_config(run, journal)
    wanted = dotted.settings_of(resolved.config)
    after = dotted.with_changes(before, {key: wanted[key] for key in asked})
    for warning in resolved.warnings:
        console.warn(warning)
    lines = dotted.describe_changes(before, after)
    if "data.drop" in asked and after.data.drop:
        lines = lines or [f"the run reads {after.data.drop} again"]
    if not lines:
        return console.info("nothing was changed")
    with disk_errors_explained():
        atomic.update_file(run.config, to_yaml(after))
    for line in lines:
        console.info(f"at the next start, {line}")
    command = resume_command(run.path)
    if len(sources_of(after.data.train)) != len(sources_of(journal.config.data.train)):
        console.info("another number of sources needs a fresh pass over the corpus")
        command += " --replan"
    return console.info(f"the run is not running; start it with: {command}")
