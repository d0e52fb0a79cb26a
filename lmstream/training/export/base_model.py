"""Names the model that a run began with, as others would know it."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub

from lmstream.base.run_directory import RunDirectory, is_run
from lmstream.data.tokenizer import hub
from lmstream.engine.model.load_errors import loading
from lmstream.engine.model.spec import ADAPTER_SETTINGS
from lmstream.run.journal import Journal
from lmstream.training.checkpoint.contents import INITIAL

_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
_MODEL_FILES = ["config.json", "model*.safetensors*", "pytorch_model*.bin*"]


@dataclass(frozen=True)
class BaseModel:
    """A Hub model with its commit, or a folder on this machine."""

    name: str
    revision: str | None = None

    @classmethod
    def of(cls, journal: Journal) -> Self:
        """If a LoRA run began from an adapter, it is that adapter's base."""
        name, revision = journal.config.model.name, journal.start.base_revision
        stored = RunDirectory.at(journal.config.run).base
        if prefixes := initial_adapters(stored):
            if is_run(earlier := Path(name).parent.parent) and earlier != stored.parent:
                return cls.of(Journal(RunDirectory.at(earlier)))  # it began from that run's checkpoint
            path = stored / f"{prefixes[0]}{ADAPTER_SETTINGS}"
            with loading(str(path), "restore it from a copy"):
                settings = json.loads(path.read_bytes())
                name = str(settings["base_model_name_or_path"])
            if is_run(earlier := Path(name).parent) and Path(name) == RunDirectory.at(earlier).base != stored:
                return cls.of(Journal(RunDirectory.at(earlier)))
            name = os.path.abspath(name) if os.path.isdir(name) else name
            revision = hub.revision_of(name) or settings.get("revision")  # a run loads the one in the cache
        if cached := _IN_HUB_CACHE.fullmatch(name):
            return cls(f"{cached[1]}/{cached[2]}", cached[3])
        return cls(name, revision)

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    def licence(self) -> str | None:
        return hub.licence_of(self.name)

    def download(self) -> str:
        """Returns the folder that holds the model at its revision. By name, the newest would be loaded."""
        with loading(f"the model {self.name}"):
            if self.revision not in (None, hub.revision_of(self.name)):
                return huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=_MODEL_FILES
                )
        hub.download(self.name, "config.json")
        hub.download_weights(self.name)
        return str(hub.folder_of(self.name) or self.name)


def initial_adapters(stored: Path) -> list[str]:
    """Returns the file prefix of each adapter that was merged into a run's stored base, the oldest first."""
    names = (path.name for path in stored.glob(f"{INITIAL}*{ADAPTER_SETTINGS}"))
    return sorted((name.removesuffix(ADAPTER_SETTINGS) for name in names), key=len, reverse=True)
