"""`status`: shows a run's state and progress, without importing torch."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmstream.base import disk
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory, find_runs
from lmstream.run.checkpoint_store import CheckpointStore
from lmstream.run.describe import describe_runs, describe_status
from lmstream.run.records import RecordFile
from lmstream.run.status import LIVE_STATES, UNKNOWN, Status, read_status
from lmstream.training.checkpoint import consistency

_WATCH_SECONDS = 2.0
_CURVE_POINTS, _SHORT_CURVE_POINTS = 40, 12


def status(run: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Returns the run's status, as `lmstream status --json` prints it."""
    return asdict(_checked_status(RunDirectory.find(run)))


def poll_status(run: RunDirectory, watch: bool) -> Iterator[tuple[dict[str, Any], str, bool]]:
    """Yields (status, its text, is_last) once, or with `watch` until the run ends."""
    while True:
        current = _checked_status(run)
        last = not watch or current.state not in LIVE_STATES
        loss_curve = RecordFile(run.metrics).loss_curve(_CURVE_POINTS)
        yield asdict(current), describe_status(current, loss_curve), last
        if last:
            return
        time.sleep(_WATCH_SECONDS)


def status_of_all(folder: str | None) -> tuple[list[dict[str, Any]], str]:
    """Returns the status of every run under a folder, and a table of them."""
    # These import pydantic, which the status of one run does without.
    from lmstream.run.differences import config_of, differing_settings, shown_differences

    top = Path(folder or ("runs" if os.path.isdir("runs") else ".")).expanduser()
    if not top.is_dir():
        raise InputError(f"{top} is not a folder", "name the folder that holds the runs, such as runs/")
    rows = []
    configs = []
    for path in find_runs(top.resolve()):
        run, name = RunDirectory.at(path), str(top / path.relative_to(top.resolve()))
        configs.append(config_of(run))
        try:
            rows.append((name, _checked_status(run), RecordFile(run.metrics).loss_curve(_SHORT_CURVE_POINTS)))
        except (LmstreamError, OSError) as error:  # one unreadable run must not hide the others
            rows.append((name, Status(str(run.path), UNKNOWN, error=str(error)), []))
    if not rows:
        return [], f"there is no run under {top}"
    differing = differing_settings(configs)
    statuses = [asdict(row[1]) | {"settings": each} for row, each in zip(rows, differing, strict=True)]
    return statuses, describe_runs(rows, shown_differences(differing))


def _checked_status(run: RunDirectory) -> Status:
    """Reads the status, and adds warnings that the run's process could not know of or could not write."""
    status = consistency.recover_status(run, read_status(run))
    if status.state not in LIVE_STATES:
        saved = max(CheckpointStore(run.checkpoints).steps(), default=0)
        for gap in consistency.metrics_gaps(run, [], saved):
            status.metrics_gaps = consistency.with_gap(status.metrics_gaps, *gap)
    if status.write_error and (written := RecordFile(run.metrics).last_step()) < status.step:
        status.metrics_gaps = consistency.with_gap(status.metrics_gaps, written + 1, status.step)
    warnings = [consistency.describe_gaps(run, status.metrics_gaps)]
    if (status.stalled or status.state == "dead") and not (status.write_error or disk.free_bytes(run.path)):
        warnings.append(f"the disk of {run.path} is full, so this status may be out of date")
    status.warnings += [each for each in warnings if each and each not in status.warnings]
    return status
