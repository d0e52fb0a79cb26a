"""`status`: where a run is."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lmstream.run.directory import RunDirectory
from lmstream.run.records import RecordFile
from lmstream.run.report import describe_status
from lmstream.run.status import LIVE_STATES, read_status

_WATCH_SECONDS = 2.0
_CURVE_POINTS = 40


def status(run: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """What `lmstream status --json` prints."""
    return asdict(read_status(RunDirectory.find(run)))


def follow(run: RunDirectory, to_the_end: bool) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """The status, the same in words, and whether this is the last of them."""
    while True:
        current = read_status(run)
        last = not to_the_end or current.state not in LIVE_STATES
        yield (
            asdict(current),
            describe_status(current, RecordFile(run.metrics).loss_curve(_CURVE_POINTS)),
            last,
        )
        if last:
            return
        time.sleep(_WATCH_SECONDS)
