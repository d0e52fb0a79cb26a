"""A `train` or `resume` command as a value, and run.json, which stores the settings of the last `train`."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from lmstream.base import atomic, secrets
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.config.traits import Trait
from lmstream.base.errors import InputError
from lmstream.base.formats import RUN_FORMAT, read_document, to_json
from lmstream.base.run_directory import RunDirectory
from lmstream.run.journal import Journal

Callback = Callable[..., Mapping[str, Any] | None]
_COMPILE_DEFAULT = "compile_default"  # missing from run.json if train.compile then defaulted to false


@dataclass(frozen=True)
class Request:
    """A `train` or `resume` command, as the user gave it."""

    run: RunDirectory
    given: Config | None  # the settings of `train`; None for `resume`
    overrides: Mapping[str, Any] = field(default_factory=dict)
    replan: bool = False
    callbacks: Sequence[Callback] = ()
    store_inputs: Callable[[bool], None] | None = (
        None  # is called under the lock, and told if the run has trained
    )
    is_trial: bool = False  # of `tune`, in one process: it ends at its first divergence, and exports nothing

    def __post_init__(self) -> None:
        if not (isinstance(self.callbacks, Sequence) and all(map(callable, self.callbacks))):
            raise InputError("callbacks is not a list of functions", "write it as callbacks=[my_function]")

    def to_json(self) -> str:
        given = self.given and dotted.settings_of(self.given)
        return json.dumps([self.run.path, given, self.overrides, self.replan], default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        run, given, overrides, replan = json.loads(text)
        return cls(RunDirectory.at(run), given and dotted.build(given), overrides, replan)


@dataclass(frozen=True)
class ResolvedRequest:
    """A request after comparison with the stored run: the settings to train with, and which changed."""

    config: Config
    changed: Collection[str] = ()
    named: Collection[str] = ()  # every key that the command names, even with an unchanged value
    given: Config | None = None  # the settings of `train`, to store in run.json
    replan: bool = False
    begin_again: bool = False  # the run has taken no step, so it is planned like a new one
    warnings: Collection[str] = ()

    def to_json(self) -> str:
        return to_json([dotted.settings_of(self.config), list(self.changed), list(self.named), self.replan])

    @classmethod
    def from_json(cls, text: str) -> Self:
        config, changed, named, replan = json.loads(text)
        return cls(dotted.build(config), changed, named, None, replan)


def automatic_settings(config: Config, journal: Journal, changed: Collection[str]) -> list[str]:
    """Returns the keys left to lmstream: those that are `auto` now, or were and have not `changed` since."""
    settings, earlier = dotted.settings_of(config), set(journal.automatic) - set(changed)
    keys = [key for key in dotted.keys_with(Trait.AUTO) if config.lora.rank or not key.startswith("lora.")]
    return [key for key in keys if settings[key] in ("auto", None) or key in earlier]


def read_request(run: RunDirectory) -> Config:
    """Reads the settings that `train` was last given."""
    document = read_document(run.request, RUN_FORMAT)
    settings, exposed = secrets.protect(document["settings"] | {"run": str(run.path)})
    secrets.use([*exposed, *secrets.SecretsFile.read(run.secrets).secrets], replace=False)
    if _COMPILE_DEFAULT not in document and settings.get("train.compile") is False:
        settings["train.compile"] = "auto"  # false was the default then, so the same command is no change
    return dotted.build(settings)


def write_request(run: RunDirectory, config: Config) -> None:
    document = {"format": RUN_FORMAT, _COMPILE_DEFAULT: "auto", "settings": dotted.settings_of(config)}
    atomic.update_file(run.request, to_json(document, indent=2) + "\n")
