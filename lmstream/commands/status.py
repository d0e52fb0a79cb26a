"""`status`: where a run is."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lmstream import disk
from lmstream.checkpoint import consistency
from lmstream.run.directory import RunDirectory
from lmstream.run.records import RecordFile
from lmstream.run.report import describe_status
from lmstream.run.status import LIVE_STATES, Status, read_status

_WATCH_SECONDS = 2.0
_CURVE_POINTS = 40


def status(run: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """What `lmstream status --json` prints."""
    return asdict(_examined(RunDirectory.find(run)))


def follow(run: RunDirectory, to_the_end: bool) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """The status, the same in words, and whether this is the last of them."""
    while True:
        current = _examined(run)
        last = not to_the_end or current.state not in LIVE_STATES
        yield (
            asdict(current),
            describe_status(current, RecordFile(run.metrics).loss_curve(_CURVE_POINTS)),
            last,
        )
        if last:
            return
        time.sleep(_WATCH_SECONDS)


def _examined(run: RunDirectory) -> Status:
    """With warnings of what the run's process could not know, or could not write down."""
    status, found = consistency.rebuilt(run, read_status(run)), list[str | None]()
    if status.state not in LIVE_STATES:
        saved = consistency.saved_progress(run).get("step", 0)
        for gap in consistency.metrics_gaps(run, [], saved):
            status.metrics_gaps = consistency.with_gap(status.metrics_gaps, *gap)
    if status.write_error and (there := RecordFile(run.metrics).last_step()) < status.step:
        status.metrics_gaps = consistency.with_gap(status.metrics_gaps, there + 1, status.step)
    found.append(consistency.describe_gaps(run, status.metrics_gaps))
    if (status.stalled or status.state == "dead") and not (status.write_error or disk.free_bytes(run.path)):
        found.append(f"the disk of {run.path} is full, so this status may be out of date")
    status.warnings += [each for each in found if each and each not in status.warnings]
    return status
