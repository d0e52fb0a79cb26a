"""Builds a run's model and data for `check` and `profile`, in one process, without writing to the run."""

from collections.abc import Iterator
from contextlib import contextmanager

from lmstream.config.checks import check_combinations
from lmstream.config.dotted import with_changes
from lmstream.config.schema import Config, resolved_int
from lmstream.data.corpora import Corpora
from lmstream.data.loader import DataLoader, Position
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.engine.build import build_engine, load_weights, model_spec_for
from lmstream.engine.sizing import device_settings, precision_for, step_settings
from lmstream.model.compilation import CompileError
from lmstream.model.load_errors import silence_libraries
from lmstream.run.console import Console
from lmstream.tasks.build import resolve_task
from lmstream.trackers.tracker import checked_trackers
from lmstream.training import schedule
from lmstream.training.base_text import named_passages
from lmstream.training.data_pipeline import DataPipeline
from lmstream.training.default_rate import rate_settings
from lmstream.training.estimate import Workload
from lmstream.training.preflight import Preflight

_RETAIN_BYTES_TRIED = 100_000


@contextmanager
def dry_run(config: Config, console: Console) -> Iterator[tuple[Preflight, DataLoader]]:
    """Follows `build_trainer`, and also measures and times a forward and backward pass."""
    check_combinations(config)
    checked_trackers(config)
    corpora = Corpora.find(config.data)
    if config.eval.retain not in ("auto", "off") and config.task in ("causal", "chat"):
        named_passages(config, _RETAIN_BYTES_TRIED, console.progress, console.warn)
    device = Device.choose(config.train.device, precision_for(config, (), console.warn))
    device.set_up(config.train.deterministic, config.train.tf32)
    is_auto = config.eval.blocks == "auto"
    config = with_changes(config, device_settings(config, device))
    silence_libraries(download_bars=console.is_terminal)
    task, task_settings = resolve_task(config, model_spec_for(config), corpora.train, console.progress)
    config, may_fall_back = with_changes(config, task_settings), config.train.compile == "auto"
    with DataPipeline(corpora, task, config, console.progress) as pipeline:
        eval_set = pipeline.first_evaluation_set(is_auto)
        loader, model = pipeline.loader(eval_set), load_weights(config, task, device)
        engine = build_engine(config, task, model, device, DistContext(), loader, console.progress)
        workload = Workload(config, engine, loader, Position())
        block_bytes = workload.measure_block(console.progress)
        picked = step_settings(config.train, engine, workload.steps, block_bytes)
        picked |= rate_settings(config, engine.parameters, engine.weight_rms)
        config = with_changes(config, picked | schedule.warmup_settings(config.train, workload.steps))
        micro_batch = resolved_int(config.train.micro_batch)
        engine.compile(config.train.compile is True)
        try:
            seconds = workload.time_block(micro_batch, console.progress)
        except CompileError as error:
            if not may_fall_back:
                raise
            console.warn(error.advice)
            engine.compile(False)
            config = with_changes(config, {"train.compile": False})
            seconds = workload.time_block(micro_batch, console.progress)
        estimate = workload.with_times(workload.estimate(config, block_bytes), seconds, len(eval_set))
        yield Preflight(config, engine, corpora.train, eval_set, estimate), loader
