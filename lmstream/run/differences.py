"""Finds the settings in which several runs differ, for `compare` and `status --all`."""

import math
from collections.abc import Sequence

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.config.sources import by_source
from lmstream.base.errors import LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.run.journal import Journal


def config_of(run: RunDirectory, step: float = math.inf) -> Config | None:
    """The settings that `step` was trained with. None if the run has not started, or cannot be read."""
    try:
        journal = Journal(run)
        return journal.config_after(max(0, step - 1)) if journal.started else None
    except (LmstreamError, OSError):
        return None


def differing_settings(configs: Sequence[Config | None]) -> list[dotted.Settings]:
    """Each run's values of the settings that are not the same in all. A secret shows as REDACTED."""
    every = [dotted.settings_of(each) if each else {} for each in configs]
    return _differing([{key: each[key] for key in each if key != "run"} for each in every])


def shown_differences(differing: Sequence[dotted.Settings]) -> list[dict[str, str]]:
    """The same as text. Of a mix, only the paths and weights that differ are left."""
    return [
        {key: phrases.printable(phrases.one_line(dotted.shown(value))) for key, value in each.items()}
        for each in _differing(list(map(by_source, differing)))
    ]


def _differing(every: Sequence[dotted.Settings]) -> list[dotted.Settings]:
    runs = list(filter(None, every))
    same = {
        key for first in runs[:1] for key in first if all(key in x and x[key] == first[key] for x in runs)
    }
    return [{key: value for key, value in each.items() if key not in same} for each in every]
