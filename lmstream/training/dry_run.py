"""A run's parts as they would be at its start, in one process, with nothing written to the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from lmstream.config import dotted
from lmstream.config.combinations import check_combinations
from lmstream.config.schema import Config, settled
from lmstream.data.corpora import Corpora
from lmstream.data.loader import BatchStream, Position
from lmstream.device.device import Device
from lmstream.distributed.context import Cluster
from lmstream.engine.build import Assembly, blueprint_for
from lmstream.engine.engine import Engine
from lmstream.evaluation.eval_set import EvaluationSet
from lmstream.model.compilation import CompileError
from lmstream.model.load_errors import quieten_libraries
from lmstream.run.console import Console
from lmstream.tasks.build import settle_task
from lmstream.training import auto_settings
from lmstream.training.data_pipeline import Pipeline
from lmstream.training.estimate import Forecast, Workload, size_up


@dataclass(frozen=True)
class Trial:
    config: Config  # settled
    corpora: Corpora
    evaluation_set: EvaluationSet
    batches: BatchStream
    engine: Engine
    forecast: Forecast


@contextmanager
def open_trial(config: Config, console: Console) -> Iterator[Trial]:
    check_combinations(config)
    corpora, device = Corpora.find(config.data), Device.choose(config.train.device, config.train.precision)
    device.set_up(config.train.deterministic, config.train.tf32)
    config = auto_settings.settle_for_device(config, device)
    quieten_libraries(download_bars=console.is_terminal)
    config, task = settle_task(config, blueprint_for(config), corpora.train, console.watch)
    with Pipeline.open(corpora, task, config, console.watch) as pipeline:
        evaluation_set, assembly = pipeline.first_evaluation_set(), Assembly(config, task, device, Cluster())
        batches = pipeline.batches(evaluation_set)
        engine = assembly.engine_for(assembly.load_model(), batches, console.watch)
        engine.checkpoint_activations(config.train.activation_checkpointing)
        workload = Workload.of(config, task, batches, Position(), len(evaluation_set))
        automatic = config.train.compile == "auto"
        config, forecast = size_up(config, engine, workload, console.watch, measure=True)
        rehearse = partial(
            workload.rehearsed, forecast, engine, settled(config.train.micro_batch), console.watch
        )
        engine.compile(config.train.compile is True)
        try:
            forecast = rehearse()
        except CompileError as error:
            if not automatic:
                raise
            console.warn(error.advice)
            engine.compile(False)
            config, forecast = dotted.changed(config, {"train.compile": False}), rehearse()
        yield Trial(config, corpora, evaluation_set, batches, engine, forecast)
