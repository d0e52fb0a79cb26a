"""Which settings a run that has begun is asked to change, and which it cannot."""
# MERGED: """A run's config.yaml: what a user has edited in it, told apart from a file that is cut short."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from lmstream import atomic
from lmstream.config import dotted
from lmstream.config.load import read_settings, to_yaml
from lmstream.config.schema import Config, TrainSettings
from lmstream.disk import mount_errors_explained
from lmstream.errors import InputError
from lmstream.formats import RUN_FORMAT, read_document, to_json
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal

# These decide what the blocks are, or what the model is.
FIXED = (
    "task",
    "seed",
    "model.name",
    "model.tokenizer",
    "model.embeddings",
    "model.from_scratch",
    "model.dropout",
    "lora.rank",
    "lora.alpha",
    "lora.dropout",
    "lora.targets",
    "data.text_field",
    "data.pair_field",
    "data.label_field",
    "data.labels",
    "data.overlap",
    "data.unanswerable",
    "data.chat_template",
    "data.isolate_texts",
    "data.split",
    "data.encoding",
    "data.block_size",
    "data.short_texts",
    "data.mask_rate",
    "data.version",
    "eval.blocks",
)
FITTED_TO_HARDWARE = (
    "train.device",
    "train.precision",
    "train.micro_batch",
    "train.processes",
    "train.parallel",
)
_AUTOMATIC = (
    *FITTED_TO_HARDWARE,
    "train.compile",
    "train.warmup_steps",
    "eval.blocks",
    "data.block_size",
    "data.labels",
    "data.unanswerable",
)
_COMPILE_DEFAULT = "compile_default"  # a field of request.json, which lacks it where that default was false
_KEY = re.compile(r"^( *)(\w+):", re.MULTILINE)


@dataclass(frozen=True)
class Request:
    """A `train` or `resume` command, as it was given."""

    run: RunDirectory
    given: Config | None  # to `train`
    overrides: Mapping[str, Any] = field(default_factory=dict)
    replan: bool = False

    def to_json(self) -> str:
        return json.dumps([self.run.path, _stored(self.given), self.overrides, self.replan], default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        run, given, overrides, replan = json.loads(text)
        return cls(RunDirectory.at(run), given and dotted.build(given), overrides, replan)


@dataclass(frozen=True)
class ResolvedRequest:
    """What a request means for the run as it stands."""

    config: Config  # with the changes applied
    changed: Collection[str] = ()
    named: Collection[str] = ()  # all that the command names, even at the value that it has
    given: Config | None = None  # to `train`
    replan: bool = False
    begin_again: bool = False  # the run has taken no step, so it is planned as a new one is
    warnings: Collection[str] = ()

    def to_json(self) -> str:
        return to_json([_stored(self.config), list(self.changed), list(self.named), self.replan])

    @classmethod
    def from_json(cls, text: str) -> Self:
        config, changed, named, replan = json.loads(text)
        return cls(dotted.build(config), changed, named, None, replan)


def _stored(config: Config | None) -> dotted.Settings | None:
    return dotted.settings_of(config) | {"run": config.run} if config else None


def automatic_settings(config: Config, journal: Journal, changed: Collection[str]) -> list[str]:
    settings = dotted.settings_of(config)
    still = set(journal.automatic) - set(changed)
    return [key for key in _AUTOMATIC if settings[key] in ("auto", None) or key in still]


def describe_length(settings: TrainSettings) -> str:
    limits = {"train.steps": settings.steps, "train.tokens": settings.tokens}
    return (
        " or ".join(f"{key}={limit}" for key, limit in limits.items() if limit)
        or f"train.epochs={settings.epochs:g}"
    )


def read_request(run: RunDirectory) -> Config:
    """The settings that `train` was last given."""
    document = read_document(run.request, RUN_FORMAT)
    settings = document["settings"] | {"run": str(run.path)}
    if _COMPILE_DEFAULT not in document and settings.get("train.compile") is False:
        settings["train.compile"] = "auto"  # false was the default then, so the same command is no change
    return dotted.build(settings)


def write_request(run: RunDirectory, config: Config) -> None:
    document = {"format": RUN_FORMAT, _COMPILE_DEFAULT: "auto", "settings": dotted.settings_of(config)}
    atomic.update_file(run.request, to_json(document, indent=2) + "\n")


def requested_changes(run: RunDirectory, journal: Journal, overrides: Mapping[str, Any]) -> dotted.Settings:
    """What the overrides and any edits to config.yaml ask for. Raises if that cannot be done."""
    current = journal.config
    wanted = _overridden(run, edited_config(run, journal), overrides)
    changes = dotted.differences(current, wanted)
    for key in FIXED:
        if key in changes and _is_as_before(key, changes[key], journal):
            del changes[key]
    before = dotted.settings_of(current)
    if refused := [key for key in FIXED if key in changes]:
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
        if key in overrides and key not in FIXED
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
