"""Estimates how many tokens a run trains on, without reading its corpus."""

import math

from lmstream.base.config.schema import Config
from lmstream.base.config.sources import sources_of
from lmstream.base.errors import LmstreamError
from lmstream.data.files.file_types import format_of
from lmstream.data.files.listing import list_corpus
from lmstream.data.files.storage import is_remote

BYTES_A_TOKEN = 4
_COMPRESSION = 3  # how many times smaller compressed text is


def tokens_by_settings(config: Config, block_size: int, processes: int) -> int | None:
    settings = config.train
    by_steps = settings.steps and settings.steps * settings.batch_size_on(processes) * block_size
    return min(filter(None, (by_steps, settings.tokens)), default=None)


def tokens_by_corpus(config: Config) -> int | None:
    """Goes by the sizes of the files. Returns None unless they are on this machine."""
    entries = [entry for source in sources_of(config.data.train) for entry in source.locations]
    if any(map(is_remote, entries)) or config.is_endless:
        return None
    try:
        files = list_corpus("data.train", entries, exclude=config.data.exclude).files
    except LmstreamError:  # the corpus may be only on the machine that will train
        return None
    text = sum(file.size * (_COMPRESSION if _is_compressed(file.name) else 1) for file in files)
    return math.ceil(float(config.train.epochs) * text / BYTES_A_TOKEN)


def _is_compressed(name: str) -> bool:
    kind, compression = format_of(name)
    return bool(compression) or kind in ("parquet", "zip")
