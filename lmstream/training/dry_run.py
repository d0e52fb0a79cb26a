"""Builds a run's model and data for `check` and `profile`, in one process, without writing to the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lmstream.config.combinations import check_combinations
from lmstream.config.dotted import with_changes
from lmstream.config.schema import Config, resolved_int
from lmstream.data.corpora import Corpora
from lmstream.data.loader import DataLoader, Position
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.engine.auto_settings import device_settings, step_settings
from lmstream.engine.build import build_engine, load_weights, model_spec_for
from lmstream.engine.engine import Engine
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.compilation import CompileError
from lmstream.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.tasks.build import resolve_task
from lmstream.training import schedule
from lmstream.training.data_pipeline import DataPipeline
from lmstream.training.estimate import RunEstimate, Workload, estimate_run, measure_block


@dataclass(frozen=True)
class DryRun:
    """The parts of a run as they would be before its first step."""

    config: Config  # with no `auto` left
    corpora: Corpora
    evaluation_set: EvaluationSet
    loader: DataLoader
    engine: Engine
    estimate: RunEstimate


@contextmanager
def dry_run(config: Config, console: Console) -> Iterator[DryRun]:
    """Follows `build_trainer`, and also measures and times a forward and backward pass."""
    check_combinations(config)
    corpora, device = Corpora.find(config.data), Device.choose(config.train.device, config.train.precision)
    device.set_up(config.train.deterministic, config.train.tf32)
    config = with_changes(config, device_settings(config, device))
    silence_libraries(download_bars=console.is_terminal)
    task, task_settings = resolve_task(config, model_spec_for(config), corpora.train, console.progress)
    config, may_fall_back = with_changes(config, task_settings), config.train.compile == "auto"
    with DataPipeline.open(corpora, task, config, console.progress) as pipeline:
        eval_set = pipeline.first_evaluation_set()
        loader, model = pipeline.loader(eval_set), load_weights(config, task, device)
        engine = build_engine(config, task, model, device, DistContext(), loader, console.progress)
        workload = Workload.of(config.train, task, loader, Position(), len(eval_set))
        block_bytes = measure_block(engine, workload, console.progress)
        picked = step_settings(config.train, engine, workload.steps, block_bytes)
        config = with_changes(config, picked | schedule.warmup_settings(config.train, workload.steps))
        untimed = estimate_run(config, engine, workload, block_bytes)
        timed = partial(
            workload.timed, untimed, engine, resolved_int(config.train.micro_batch), console.progress
        )
        engine.compile(config.train.compile is True)
        try:
            estimate = timed()
        except CompileError as error:
            if not may_fall_back:
                raise
            console.warn(error.advice)
            engine.compile(False)
            config, estimate = with_changes(config, {"train.compile": False}), timed()
        yield DryRun(config, corpora, eval_set, loader, engine, estimate)
