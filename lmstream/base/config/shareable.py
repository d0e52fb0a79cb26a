"""Picks the settings that may be shown to others, on a model card or in a tracker."""

import re

from lmstream.base.config import dotted
from lmstream.base.config.schema import Config

# A number, a word or a duration. Paths, URLs, commands and templates do not look like that.
_PLAIN = re.compile(r"[\w+-][\w.+-]{0,39}")
_NEVER = ("sample.prompts", "notify.command", "data.labels", "data.exclude")


def shareable_settings(config: Config) -> dotted.Settings:
    return {key: value for key, value in dotted.settings_of(config).items() if is_shareable(key, value)}


def is_shareable(key: str, value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return key not in _NEVER and all(_PLAIN.fullmatch(str(each)) for each in items)
