"""The journal: the settings that a run began with, and each change with the step it follows."""

import json
import time
from typing import Any

from lmstream import atomic
from lmstream.config import dotted
from lmstream.config.load import to_yaml
from lmstream.config.schema import Config
from lmstream.formats import to_json, unreadable
from lmstream.run.directory import RunDirectory


class Journal:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run
        self._configs: dict[tuple[int, ...], Config] = {}
        try:
            lines = run.journal.read_bytes().splitlines() if run.journal.exists() else []
            self._entries: list[dict[str, Any]] = [json.loads(line) for line in lines]
        except (OSError, ValueError) as error:
            raise unreadable(run.journal, error) from error

    @property
    def begun(self) -> bool:
        return bool(self._entries)

    @property
    def config(self) -> Config:
        """With every change."""
        return self.config_after(max(entry["step"] for entry in self._entries))

    @property
    def automatic(self) -> list[str]:
        """The settings that the user left to lmstream."""
        return list(self._entries[-1]["automatic"]) if self._entries else []

    @property
    def hardware(self) -> str | None:
        return str(self._entries[-1]["hardware"]) if self._entries else None

    def config_after(self, step: int) -> Config:
        """What holds for the step after `step`. From an older checkpoint, changes recur where they were."""
        in_force = tuple(index for index, entry in enumerate(self._entries) if entry["step"] <= step)
        if in_force not in self._configs:
            settings = {
                key: value for index in in_force for key, value in self._entries[index]["settings"].items()
            }
            self._configs[in_force] = dotted.build(settings | {"run": str(self._run.path)})
        return self._configs[in_force]

    def record(self, step: int, config: Config, automatic: list[str], hardware: str) -> None:
        """Makes `config` the run's settings after `step`."""
        # config.yaml first: if a kill comes between the two, it reads as an edit that is still to be applied.
        atomic.write_file(self._run.config, to_yaml(config))
        settings = dotted.differences(self.config, config) if self.begun else dotted.settings_of(config)
        if settings or automatic != self.automatic or hardware != self.hardware:
            kind = "change" if self.begun else "start"
            entry = {"kind": kind, "step": step, "time": time.time(), "settings": settings}
            self._entries.append(entry | {"automatic": automatic, "hardware": hardware})
            atomic.write_file(self._run.journal, "".join(to_json(entry) + "\n" for entry in self._entries))
