"""Names the model that a run began with, as others would know it."""

import os
import re
from dataclasses import dataclass
from typing import Self

from lmstream.run.journal import Journal
from lmstream.tokenizer import hub

_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")


@dataclass(frozen=True)
class BaseModel:
    """A Hub model with its commit, or a folder on this machine."""

    name: str
    revision: str | None = None

    @classmethod
    def of(cls, journal: Journal) -> Self:
        name = journal.config.model.name
        if cached := _IN_HUB_CACHE.fullmatch(name):
            return cls(f"{cached[1]}/{cached[2]}", cached[3])
        return cls(name, journal.base_revision)

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.name)

    def licence(self) -> str | None:
        return hub.licence_of(self.name)
