"""`status`: where a run is."""

import os
from dataclasses import asdict
from typing import Any

from lmstream.run.directory import RunDirectory
from lmstream.run.status import read_status


def status(run: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """What `lmstream status --json` prints."""
    return asdict(read_status(RunDirectory.find(run)))
