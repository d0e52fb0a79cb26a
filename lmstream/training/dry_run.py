"""A run's parts as they would be at its start, in one process, with nothing written to the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lmstream.config import dotted
from lmstream.config.combinations import check_combinations
from lmstream.config.schema import Config, resolved_int
from lmstream.data.corpora import Corpora
from lmstream.data.loader import DataLoader, Position
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.engine.build import Assembly, model_spec_for
from lmstream.engine.engine import Engine
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.compilation import CompileError
from lmstream.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.tasks.build import resolve_task
from lmstream.training import auto_settings
from lmstream.training.data_pipeline import DataPipeline
from lmstream.training.estimate import RunEstimate, Workload, size_up


@dataclass(frozen=True)
class DryRun:
    config: Config  # settled
    corpora: Corpora
    evaluation_set: EvaluationSet
    loader: DataLoader
    engine: Engine
    estimate: RunEstimate


@contextmanager
def dry_run(config: Config, console: Console) -> Iterator[DryRun]:
    check_combinations(config)
    corpora, device = Corpora.find(config.data), Device.choose(config.train.device, config.train.precision)
    device.set_up(config.train.deterministic, config.train.tf32)
    config = auto_settings.settle_for_device(config, device)
    silence_libraries(download_bars=console.is_terminal)
    task, resolved = resolve_task(config, model_spec_for(config), corpora.train, console.progress)
    config = dotted.with_changes(config, resolved)
    with DataPipeline.open(corpora, task, config, console.progress) as pipeline:
        evaluation_set, assembly = (
            pipeline.first_evaluation_set(),
            Assembly(config, task, device, DistContext()),
        )
        loader = pipeline.loader(evaluation_set)
        engine = assembly.engine_for(assembly.load_model(), loader, console.progress)
        engine.checkpoint_activations(config.train.activation_checkpointing)
        workload = Workload.of(config, task, loader, Position(), len(evaluation_set))
        automatic = config.train.compile == "auto"
        config, estimate = size_up(config, engine, workload, console.progress, measure=True)
        rehearse = partial(
            workload.rehearsed, estimate, engine, resolved_int(config.train.micro_batch), console.progress
        )
        engine.compile(config.train.compile is True)
        try:
            estimate = rehearse()
        except CompileError as error:
            if not automatic:
                raise
            console.warn(error.advice)
            engine.compile(False)
            config, estimate = dotted.with_changes(config, {"train.compile": False}), rehearse()
        yield DryRun(config, corpora, evaluation_set, loader, engine, estimate)
