"""The version of each format that lmstream stores, and functions that read and write stored JSON."""

import json
import math
from pathlib import Path
from typing import Any

from lmstream.base import disk
from lmstream.base.errors import InputError, LmstreamError, mount_unavailable

RUN_FORMAT = 1
CHECKPOINT_FORMAT = 1
SHARD_FORMAT = 1
DROP_LIST_FORMAT = 3
HEALTHY_THROUGH = "well_through"  # the name under which a checkpoint stores the last healthy step
FROM_PYTHON = "from-python"  # the folder of a run that holds what `lmstream.train` was given in memory


class SeedTag:
    """Names each use of random numbers. Tags are hashed into seeds, so changing one changes every run."""

    WEIGHTS, ADAPTERS, DROPOUT, SAMPLE = "weights", "adapters", "dropout", "sample"
    ROUNDING, RETAIN, REPLAY = "rounding", "retain", "replay"
    AUGMENT, MASKS, EVAL_SET, COPIES = "draw", "masks", "stretches", "copies"
    FIM = "fim"
    PLAN, PIECES, LANE, BLOCKS, BLOCK_GROUPS = "plan", "pieces", "lane", "blocks", "hands"


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, in which a number that is not finite becomes null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(_null_if_not_finite(value), indent=indent)


def read_document(path: Path, newest_format: int) -> dict[str, Any]:
    """Reads a stored JSON object. Raises InputError if it is damaged or comes from a later release."""
    try:
        document: dict[str, Any] = json.loads(path.read_bytes())
        found = int(document["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreadable(path, error) from error
    if found > newest_format:
        raise InputError(
            f"{path} has format {found}, and this lmstream reads up to format {newest_format}",
            "upgrade lmstream",
        )
    return document


def unreadable(path: Path, error: Exception) -> LmstreamError:
    if disk.is_unavailable(error):
        return mount_unavailable(path, error)
    reason = error.strerror if isinstance(error, OSError) else f"it is damaged ({error})"
    return InputError(
        f"cannot read {path}: {reason}", "restore it from a copy, or start again in a new `run`"
    )


def _null_if_not_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _null_if_not_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_null_if_not_finite(item) for item in value]
    return value
