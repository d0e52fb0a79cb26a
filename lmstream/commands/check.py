"""`check`: finds what would fail, and estimates time, memory and disk. It writes no run."""

from dataclasses import asdict
from typing import Any

from lmstream import disk
from lmstream.checkpoint.store import CheckpointStore
from lmstream.cluster.device import Device
from lmstream.commands import settle
from lmstream.commands.changes import check_length, read_request, requested_changes
from lmstream.commands.corpora import Corpora
from lmstream.commands.forecast import obstacles, size_up
from lmstream.commands.pipeline import Pipeline
from lmstream.commands.summary import cautions, describe_plan
from lmstream.commands.tasks import settle_task
from lmstream.config import dotted
from lmstream.config.schema import Config
from lmstream.errors import InputError
from lmstream.model.blueprint import load_blueprint, quieten_libraries
from lmstream.run.console import Console
from lmstream.run.directory import RunDirectory
from lmstream.run.journal import Journal
from lmstream.run.report import table
from lmstream.stream.advice import describe_counts, warnings_for
from lmstream.stream.batches import Position
from lmstream.tasks.engine import Engine


def check(config: Config, console: Console) -> dict[str, Any]:
    run = RunDirectory.at(config.run)
    check_length(config)
    _check_run(run, config)
    corpora, device = Corpora.find(config.data), Device.choose(config.train.device, config.train.precision)
    config = settle.settle_for_device(config, device)
    quieten_libraries(download_bars=console.is_terminal)
    blueprint = load_blueprint(config.model.name)
    config, task = settle_task(config, blueprint, corpora.train, console.watch)
    with Pipeline.open(corpora, task, config, console.watch) as pipeline:
        evaluation_set = pipeline.first_evaluation_set()
        engine = Engine.of(task.load(config.model.dropout, new_head=True), task, device)
        batches = pipeline.batches(evaluation_set)
        config, forecast = size_up(
            config, engine, blueprint, batches, Position(), len(evaluation_set), None, console.watch
        )
    rows = describe_plan(config, engine, corpora.train, len(evaluation_set), forecast, progress=0)
    console.say(table(*rows, ("first window", describe_counts(batches.counts))))
    stored = len(CheckpointStore(run.checkpoints).steps())
    warnings = list(warnings_for(batches.counts).values())
    warnings += cautions(config, device, corpora.train, evaluation_set, forecast, stored)
    for warning in warnings:
        console.warn(warning)
    if found := obstacles(config, forecast):
        raise InputError("this run would fail", *found)
    console.say("nothing stands in the way of this run")
    return asdict(forecast) | {"rejected_share": batches.counts.rejected_share, "warnings": warnings}


def _check_run(run: RunDirectory, config: Config) -> None:
    run.check_is_ours()
    if not disk.can_write(run.path):
        raise InputError(f"cannot write to {run.path}", "set `run` to a writable folder")
    if (journal := Journal(run)).begun:
        changes = requested_changes(run, journal, dotted.differences(read_request(run), config))
        Corpora.reopen(run, journal.config.data, dotted.changed(journal.config, changes).data)
