"""`check`: finds what would fail, and estimates time, memory and disk. It does not create a run."""

from dataclasses import asdict
from typing import Any

from lmstream import disk
from lmstream.checkpoint.store import CheckpointStore
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.data.report import describe_counts, warnings_for
from lmstream.errors import InputError
from lmstream.launch.mirroring import check_mirror
from lmstream.launch.processes import process_count
from lmstream.launch.resolve import check_could_resume
from lmstream.run.console import Console
from lmstream.run.describe import table
from lmstream.run.directory import NULL_RUN, RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.request import ResolvedRequest
from lmstream.training.dry_run import dry_run
from lmstream.training.preflight import cadence_warnings, describe_times


def check(config: Config, console: Console) -> dict[str, Any]:
    run = RunDirectory.at(config.run)
    config = _check_run(run, config)
    processes = process_count(ResolvedRequest(config), Journal(NULL_RUN, []))
    with dry_run(config, console) as (preflight, loader):
        estimate, counts = preflight.estimate, loader.counts
    if processes > 1:
        console.info(f"these figures are for one process; the run will have {processes}")
    times = describe_times(estimate, fraction_done=0)
    console.info(table(*preflight.describe(), *times, ("first window", describe_counts(counts))))
    warnings = [
        *warnings_for(counts).values(),
        *preflight.warnings(len(CheckpointStore(run.checkpoints).steps())),
        *cadence_warnings(config, estimate),
    ]
    for warning in warnings:
        console.warn(warning)
    if problems := preflight.blockers(processes):
        raise InputError("this run would fail", *problems)
    console.info("nothing stands in the way of this run")
    return asdict(estimate) | {"rejected_share": counts.rejected_share, "warnings": warnings}


def _check_run(run: RunDirectory, config: Config) -> Config:
    """Checks that the run could start or resume. A started run's data.version replaces that in `config`."""
    run.check_no_foreign_files()
    if not disk.can_write(run.path):
        raise InputError(f"cannot write to {run.path}", "set `run` to a writable folder")
    if config.checkpoint.remote:
        check_mirror(run, config.checkpoint.remote)
    check_could_resume(run, config)
    if (journal := Journal(run)).started:
        return dotted.with_changes(config, {"data.version": journal.config.data.version})
    return config
