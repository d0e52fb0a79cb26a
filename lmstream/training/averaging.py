"""Chooses a run's newest checkpoints, averages them, and scores the average beside the last one."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.errors import InputError, LmstreamError
from lmstream.base.run_directory import RunDirectory
from lmstream.engine.device.device import Device
from lmstream.engine.model.spec import load_model_spec
from lmstream.engine.sizing import device_settings
from lmstream.engine.tasks.build import build_task
from lmstream.engine.tasks.task import Task
from lmstream.run.checkpoint_store import CheckpointStore, find_damage
from lmstream.run.console import Console
from lmstream.training.checkpoint.average import write_average
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.scores import Scores, describe_interval
from lmstream.training.evaluation.standalone import build_evaluator, config_for


def steps_to_average(
    run: RunDirectory, store: CheckpointStore, number: int, warn: Callable[[str], None]
) -> list[int]:
    """`store` is a snapshot of the run's checkpoints."""
    steps = list[int]()
    for step in reversed(store.steps()):
        if damage := find_damage(store.path(step)):
            warn(f"{run.checkpoints / store.path(step).name} is damaged, and is not averaged: {damage}")
        elif len(steps := [step, *steps]) == number:
            return steps
    raise InputError(
        f"--average is {number}, and {run.path} has {phrases.count(len(steps), 'good checkpoint')}",
        "lower it, or raise checkpoint.keep before the run saves more",
    )


def averaged_task(
    run: RunDirectory, store: CheckpointStore, steps: Sequence[int], folder: Path, console: Console
) -> Task:
    """Writes the average to the new `folder`, reports its score, and returns the run's task on it."""
    checkpoints = list(map(store.path, steps))
    console.info(f"averaging steps {phrases.listing([f'{step:,}' for step in steps], 10)}")
    try:
        write_average(checkpoints, folder, partial(console.progress, "averaging"))
    except (OSError, SafetensorError) as error:
        raise LmstreamError(
            f"cannot average into {folder.parent}: {phrases.first_line(error)}",
            "make room for one more model there, and run again",
        ) from None
    try:
        _report_scores(run, checkpoints[-1], folder, steps[-1], console)
    except LmstreamError as error:  # such as a GPU that a live run fills
        console.warn(f"the average is not scored: {phrases.first_line(error)}")
    return build_task(started_journal(run).config, load_model_spec(str(folder)))


def _report_scores(run: RunDirectory, newest: Path, averaged: Path, step: int, console: Console) -> None:
    if not (blocks := EvaluationSet.read(run.evaluation_set)):
        raise InputError("the run has no evaluation set")
    last, average = (_score(run, each, blocks, console) for each in (newest, averaged))
    gap, low, high = average.difference_from(last).values()
    figure = "bits_per_byte" if last.text_bytes.any() else "loss"
    before, after = (phrases.decimal(each.figures()[figure]) for each in (last, average))
    console.info(
        f"{figure.replace('_', ' ')}: {after} for the average, {before} for step {step:,}; the difference is"
        f" {gap:+.4f} ({describe_interval(low, high)})"
    )
    if low > 0:
        console.warn("the average is worse than the last checkpoint: average fewer, or leave --average out")


def _score(run: RunDirectory, model: Path, blocks: EvaluationSet, console: Console) -> Scores:
    gc.collect()  # the previous model must leave the device first
    spec = load_model_spec(str(model))
    config = config_for(ModelSource(str(model), run=run), spec, {})
    # The run may have trained on another machine, but a GPU that it names is the only one to touch.
    where = config.train.device if config.train.device.startswith("cuda:") else "auto"
    device = Device.choose(where, "fp32" if config.train.precision == "fp32" else "auto")
    config = dotted.with_changes(config, device_settings(config, device))
    evaluator = build_evaluator(build_task(config, spec), device, config, console)
    return Scores.on_blocks(evaluator, blocks.arrays, "scoring")
