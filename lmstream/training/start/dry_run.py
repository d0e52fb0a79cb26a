"""Builds a run's model and data for `check` and `profile`, in one process, without writing to the run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lmstream.base.config.checks import check_combinations
from lmstream.base.config.resolved import Resolved, SizedConfig
from lmstream.base.config.schema import Config
from lmstream.data.corpora import Corpora
from lmstream.data.loader import DataLoader, Position
from lmstream.engine.build import build_engine, load_weights, model_spec_for
from lmstream.engine.device.device import Device
from lmstream.engine.device.host_memory import free_unused_memory
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.engine import Engine
from lmstream.engine.model.compilation import CompileError
from lmstream.engine.model.load_errors import silence_libraries
from lmstream.engine.sizing import precision_for, precision_settings
from lmstream.run.console import Console
from lmstream.run.trackers.tracker import checked_trackers
from lmstream.training.start.base_text import named_passages
from lmstream.training.start.chat_probe import resolve_chat
from lmstream.training.start.data_pipeline import build_data
from lmstream.training.start.estimate import Workload
from lmstream.training.start.preflight import Preflight

_RETAIN_BYTES_TRIED = 100_000


@contextmanager
def dry_run(config: Config, console: Console) -> Iterator[tuple[Preflight, DataLoader]]:
    """Takes the stages of `build_trainer` up to the loop, and also times a forward and backward pass."""
    check_combinations(config)
    checked_trackers(config)
    corpora = Corpora.find(config.data)
    if config.eval.retain not in ("auto", "off") and config.task in ("causal", "chat"):
        named_passages(config, _RETAIN_BYTES_TRIED, console.progress, console.warn)
    device = Device.choose(config.train.device, precision_for(config, (), console.warn))
    device.set_up(config.train.deterministic, config.train.tf32)
    silence_libraries(download_bars=console.is_terminal)
    task, data = build_data(config, device, model_spec_for(config), corpora, console.progress)
    with data:
        eval_set = data.first_evaluation_set(is_auto=config.eval.blocks == "auto")
        loader = data.loader(eval_set)
        model = load_weights(data.config, task, device)
        engine = build_engine(data.config, task, model, device, DistContext(), loader, console.progress)
        sized = SizedConfig.of(data.config, precision_settings(data.config, engine.device))
        workload = Workload(resolve_chat(sized, engine), engine, loader, Position())
        block_bytes = workload.measure_block(console.progress)
        resolved = workload.resolve(block_bytes)
        try:
            seconds = _time_block(workload, engine, resolved, console)
        except CompileError as error:
            if config.train.compile != "auto":
                raise
            console.warn(error.advice)
            resolved = Resolved.of(resolved, {"train.compile": False})
            seconds = _time_block(workload, engine, resolved, console)
        estimate = workload.with_times(workload.estimate(resolved, block_bytes), seconds, len(eval_set))
        if seconds and engine.weights.masters:
            seconds = workload.time_offloaded_block(resolved, console.progress)
            free_unused_memory()  # `profile` allocates an optimizer's state of its own
            timed = workload.with_times(estimate, seconds, len(eval_set))
            estimate = replace(timed, evaluation_seconds=estimate.evaluation_seconds)  # which copies nothing
        yield Preflight(resolved, engine, data.corpora.train, eval_set, estimate), loader


def _time_block(workload: Workload, engine: Engine, config: Resolved, console: Console) -> float | None:
    engine.compile(config.train.compile)
    return workload.time_block(config.train.micro_batch, console.progress)
