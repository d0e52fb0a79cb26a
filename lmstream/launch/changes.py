"""Which settings a run that has begun is asked to change, and which it cannot."""
# MERGED: """A run's config.yaml: what a user has edited in it, told apart from a file that is cut short."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lmstream.config import dotted
from lmstream.config.load import read_settings, to_yaml
from lmstream.config.schema import Config
from lmstream.config.traits import Trait
from lmstream.disk import mount_errors_explained
from lmstream.errors import InputError
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal

_FIXED = dotted.keys_with(Trait.FIXED)
_KEY = re.compile(r"^( *)(\w+):", re.MULTILINE)


def requested_changes(run: RunDirectory, journal: Journal, overrides: Mapping[str, Any]) -> dotted.Settings:
    """What the overrides and any edits to config.yaml ask for. Raises if that cannot be done."""
    current = journal.config
    wanted = _overridden(run, edited_config(run, journal), overrides)
    changes = dotted.differences(current, wanted)
    for key in _FIXED:
        if key in changes and _is_as_before(key, changes[key], journal):
            del changes[key]
    before = dotted.settings_of(current)
    if refused := [key for key in _FIXED if key in changes]:
        raise InputError(
            f"the run in {run.path} cannot change {', '.join(refused)}",
            *(
                f"{key} was {dotted.shown(before[key])} and would be {dotted.shown(changes[key])}"
                for key in refused
            ),
            "leave it as it was, or start a new run with run=runs/another-name",
        )
    if "train.epochs" in changes and (wanted.train.steps or wanted.train.tokens):
        limit = "train.steps" if wanted.train.steps else "train.tokens"
        raise InputError(
            f"train.epochs has no effect while {limit} is set", f"change {limit}, or add {limit}=null"
        )
    # A value given for an `auto` is a change even where it equals what the `auto` became.
    given = {
        key: value
        for key, value in dotted.settings_of(wanted).items()
        if key in overrides and key not in _FIXED
    }
    return changes | {key: value for key, value in given.items() if key in journal.automatic}


def settings_to_begin_again(run: RunDirectory, journal: Journal, overrides: Mapping[str, Any]) -> Config:
    """For a run that has taken no step, and so may change anything."""
    edits = dotted.differences(journal.config, edited_config(run, journal))
    return _overridden(run, dotted.with_changes(journal.as_asked, edits), overrides)


def _overridden(run: RunDirectory, config: Config, overrides: Mapping[str, Any]) -> Config:
    wanted = dotted.with_changes(config, overrides)
    if "run" in overrides and wanted.run != str(run.path):
        raise InputError(
            "`run` cannot be overridden on resume", f"move {run.path} yourself, and resume it there"
        )
    return wanted


def _is_as_before(key: str, value: Any, journal: Journal) -> bool:
    if key in ("model.name", "model.tokenizer"):  # a relative folder that is gone now looks like a hub name
        return bool(value and os.path.abspath(value) == dotted.settings_of(journal.config)[key])
    return key in journal.automatic and value in ("auto", None)


def edited_config(run: RunDirectory, journal: Journal) -> Config:
    """The journal's settings, with the edits."""
    if not run.config.exists():
        return journal.config
    if not is_cut_short(run, journal):
        return dotted.with_changes(journal.config, read_settings(run.config, None))
    try:
        # The last value may be half of itself: `steps: 6` of `steps: 6000`.
        return dotted.with_changes(journal.config, dict(list(read_settings(run.config, None).items())[:-1]))
    except InputError as error:
        raise InputError(
            f"{run.config} is incomplete, and what is left of it cannot be read",
            f"delete it, and it is written again from {run.journal.name}",
        ) from error


def describe_cut(run: RunDirectory, journal: Journal) -> list[str]:
    if not (run.config.exists() and is_cut_short(run, journal)):
        return []
    last = next(reversed(read_settings(run.config, None)), None)
    extent = f"it ends at {last}, so that and the later settings" if last else "it is empty, so the settings"
    return [f"{run.config} is incomplete: {extent} are taken from {run.journal.name}"]


def is_cut_short(run: RunDirectory, journal: Journal) -> bool:
    """Whether it lists every setting in order, as lmstream writes it, but only up to some point."""
    with mount_errors_explained(run.config):
        text = run.config.read_text("utf-8", "replace")
    written = list(journal.entries[0]["settings"])  # by the release that began the run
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
