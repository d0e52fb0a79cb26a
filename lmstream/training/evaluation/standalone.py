"""Sets up a trained model outside training, for `eval`, `predict` and `sample`."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.data.kinds import with_kinds_to_score
from lmstream.engine.device.device import Device
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.engine import Engine, TooCoarseError
from lmstream.engine.fp16_overflow import Fp32Modules
from lmstream.engine.memory import usable_memory
from lmstream.engine.model.lora import has_adapters
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.spec import ModelSpec, load_model_spec
from lmstream.engine.sizing import outdated_settings, precision_settings
from lmstream.engine.tasks.build import settings_of_model
from lmstream.engine.tasks.task import Task
from lmstream.run.console import Console
from lmstream.run.request import automatic_settings
from lmstream.training.checkpoint.model_source import ModelSource, started_journal
from lmstream.training.evaluation.eval_set import EvaluationSet
from lmstream.training.evaluation.evaluator import Evaluator

_TOKENS_AT_ONCE = 1024


def spec_for(source: ModelSource, settings: dotted.Settings, tokenizer: str | None = None) -> ModelSpec:
    """The model's spec, stretched to the user's model.context unless it has that length already."""
    spec = load_model_spec(source.name, tokenizer)
    context = dotted.build(
        dotted.PLACEHOLDERS | {"model.context": settings.get("model.context")}
    ).model.context
    return spec if context == spec.positions else spec.with_context(context)


def config_for(source: ModelSource, spec: ModelSpec, settings: dotted.Settings) -> Config:
    """The settings of the model's run, or those stored with it, overridden by the user's `settings`."""
    if not source.run:
        own = settings_of_model(spec, settings.get("task"))
        given = {key: value for key, value in settings.items() if not (key in own and value == "auto")}
        return dotted.build(dotted.PLACEHOLDERS | own | given | {"run": ".", "model.name": source.name})
    journal = started_journal(source.run)
    # An `auto` in the user's settings file stands for the value that this run picked.
    automatic = {*journal.automatic, "data.labels", "data.unanswerable"}
    given = {
        key: value for key, value in settings.items() if not (key in automatic and value in ("auto", None))
    }
    config = dotted.with_changes(journal.config, given)
    left_open = automatic_settings(config, journal, given)
    outdated = outdated_settings(config, left_open, given, journal.hardware, DistContext())
    return dotted.with_changes(config, outdated)


def config_to_score(
    source: ModelSource, spec: ModelSpec, settings: dotted.Settings, console: Console
) -> Config:
    """Like `config_for`, with the kind of each source that the user names."""
    config = config_for(source, spec, settings)
    if settings.get("data.train") or settings.get("data.eval"):
        stored = started_journal(source.run).config if source.run else None
        config = with_kinds_to_score(config, stored, console.progress)
    return without_discarded_eval(source, config)


def without_discarded_eval(source: ModelSource, config: Config) -> Config:
    """Leaves out a data.eval that the run did not use, because it holds the text that is trained on."""
    if not (source.run and config.data.eval):
        return config
    if config.data.eval != started_journal(source.run).config.data.eval:
        return config
    is_discarded = EvaluationSet.read(source.run.evaluation_set).held_out
    return dotted.with_changes(config, {"data.eval": None}) if is_discarded else config


def load_engine(task: Task, device: Device, config: Config, warn: Callable[[str], None]) -> Engine:
    """Loads the model in the format that `config` asks for, or in a smaller one if that would not fit."""
    try:
        return _load_engine(task, device, config, warn)
    except TooCoarseError as error:
        device = error.device
    gc.collect()
    return _load_engine(task, device, dotted.with_changes(config, precision_settings(config, device)), warn)


def _load_engine(task: Task, device: Device, config: Config, warn: Callable[[str], None]) -> Engine:
    device.make_current()
    # A run with an offloaded optimizer computed with a rounded copy, and its GPU may have room for no more.
    trained_in = replace(WeightFormat.for_training(config, device), masters=None)
    with device.explaining_oom(task.spec.name):
        model = task.objective.load(merge=False)
        # A merged export is in the original weights, even if its run had them in 4 bits.
        weights = asked = replace(trained_in, quantized=trained_in.quantized and has_adapters(model))
        bytes_each = usable_memory(device) / model.num_parameters()
        if weights.name == "fp32" and bytes_each < 4:
            weights = replace(weights, dtype="fp16" if device.native_precision == "fp16" else "bf16")
        if trained_in.quantized and bytes_each < 2:
            weights = replace(weights, quantized=True)
            model.requires_grad_(False)
        if weights != asked:
            warn(f"the model is held in {weights.name}, as it does not fit on {device.name} in {asked.name}")
        if hasattr(model, "merge_adapters") and weights.name == "fp32":
            model.merge_adapters(torch.float32)
        # Otherwise adapters stay apart, as in training: merging would round much of them away.
        weights = replace(weights, lora=has_adapters(model))
        if weights.dtype != "fp32":  # a format that was picked to fit is final
            device = replace(
                device, precision=weights.dtype, is_auto=device.is_auto and weights.name == asked.name
            )
        engine = Engine.of(model, task, device, weights=weights, config=config)
        if device.precision == "fp16":
            model.fp32_modules = Fp32Modules(engine)
        return engine


def build_evaluator(task: Task, device: Device, config: Config, console: Console) -> Evaluator:

    def warn_of_retry(smaller: int) -> None:
        console.warn(f"out of memory: going on with eval.micro_batch={smaller}")

    micro_batch = config.eval.micro_batch or config.train.micro_batch
    if micro_batch == "auto":
        micro_batch = max(task.objective.eval_scale, _TOKENS_AT_ONCE // task.block_size)
    engine = load_engine(task, device, config, console.warn)
    return Evaluator(engine, micro_batch, console.progress, warn_of_retry)
