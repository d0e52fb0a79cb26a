"""Builds an engine from the settings: loads the weights, transforms the model, and chooses DDP or FSDP."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lmstream.base import phrases
from lmstream.base.config import dotted
from lmstream.base.config.schema import Config
from lmstream.base.errors import DoesNotFitError, InputError
from lmstream.base.formats import SeedTag
from lmstream.base.imports import gc_paused
from lmstream.base.progress import ProgressCallback
from lmstream.data.loader import DataLoader, Position
from lmstream.data.order import seed_for
from lmstream.engine.device.device import Device
from lmstream.engine.distributed.context import DistContext
from lmstream.engine.engine import Engine, TooCoarseError
from lmstream.engine.fp16_overflow import Fp32Modules
from lmstream.engine.memory import USE_LESS_MEMORY, MemoryEstimate, check_can_offload, usable_memory
from lmstream.engine.model import lora
from lmstream.engine.model.layers import layers_of
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.quantized import check_bitsandbytes
from lmstream.engine.model.saving import check_layout
from lmstream.engine.model.spec import ModelSpec, load_model_spec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model_transform import TrainingStart, choose_weights
from lmstream.engine.optimizers.spec import optimizer_spec
from lmstream.engine.sizing import precision_settings
from lmstream.engine.tasks.task import Task

_BLOCKS_MEASURED = 4
_STATE_SHARE = 0.75  # of a device's usable memory; above it, DDP leaves too little for the activations


def model_spec_for(config: Config, checkpoint: Path | None = None) -> ModelSpec:
    model = config.model
    if checkpoint:
        return load_model_spec(str(checkpoint))
    vocabulary = (model.add_tokens, config.data.chat_template, config.data.fim > 0)
    spec = load_model_spec(model.name, model.tokenizer, model.embeddings, model.from_scratch, *vocabulary)
    return spec.with_context(model.context)


def load_weights(
    config: Config, task: Task, device: Device, checkpoint: Path | None = None
) -> PreTrainedModel:
    """Opens the model's files. It needs no data, so tokenizing can run at the same time."""
    optimizer_spec(config.train.optimizer).check(device.torch_device)
    if config.lora.base == "nf4":
        check_bitsandbytes("lora.base=nf4", device.torch_device)
    device.seed(seed_for(SeedTag.WEIGHTS, config.seed))
    if checkpoint:  # the run's own adapters are trained further; only a base model's are merged on loading
        task = task.with_weights(replace(task.spec, adapter=None))
    with device.explaining_oom(config.model.name, USE_LESS_MEMORY), gc_paused():  # it imports much
        model = task.objective.load(config.model.dropout, new_head=not checkpoint)
    if not checkpoint:
        check_layout(model, config.model.name)
    return model


def build_engine(
    config: Config,
    task: Task,
    model: PreTrainedModel,
    device: Device,
    dist: DistContext,
    loader: DataLoader,
    on_progress: ProgressCallback,
    checkpoint: Path | None = None,
    save_base: Callable[[PreTrainedModel, set[str]], None] = lambda *_: None,
) -> Engine:
    """Prepares a loaded model for training. `save_base` is called just before new LoRA adapters are added.

    The engine's device may have another precision than `device`: see `precision_settings`.
    """
    start = TrainingStart(task, device, loader, on_progress, checkpoint, save_base)
    try:
        return _prepare(config, model, dist, start)
    except TooCoarseError as error:
        start = replace(start, device=error.device, save_base=lambda *_: None)
    model.to_empty(device="meta")  # the caller still holds it
    config = dotted.with_changes(config, precision_settings(config, start.device))
    return _prepare(config, load_weights(config, task, device, checkpoint), dist, start)


def _prepare(config: Config, model: PreTrainedModel, dist: DistContext, start: TrainingStart) -> Engine:
    settings, task, device = config.train, start.task, start.device
    weights = WeightFormat.for_training(config, device)
    with device.explaining_oom(config.model.name, USE_LESS_MEMORY):
        choose_weights(model, config, start)
        memory = MemoryEstimate.of_model(model, settings.optimizer, device.precision, weights=weights)
        check_can_offload(memory, dist.world_size)
        sharded = dist.world_size > 1 and needs_sharding(memory, settings.parallel, device)
        _check_suits_format(model, weights, sharded, config.model.name)
        if device.held_by_others():
            _check_could_fit(replace(memory, shards=dist.world_size if sharded else 1), device)
        # Before the weights are quantized or sharded.
        weight_rms = lora.adapted_weight_rms(model) if settings.lr == "auto" else None
        engine = Engine.of(
            model,
            task,
            device,
            dist,
            sharded=sharded,
            fast=settings.fast_path,
            weights=weights,
            config=config,
        )
        engine.weight_rms = weight_rms
        if device.precision == "fp16":
            # A resume takes up its checkpoint's choice, and so need not tokenize the run's first blocks.
            model.fp32_modules = Fp32Modules(
                engine, [] if start.checkpoint else _first_rows(task, start.loader)
            )
    engine.checkpoint_activations(settings.activation_checkpointing, settings.offload)
    return engine


def _first_rows(task: Task, loader: DataLoader) -> list[list[int]]:
    """The ids of the run's first blocks, without their padding."""
    blocks = task.objective.augment(loader.batch_at(Position(), _BLOCKS_MEASURED).arrays)
    lengths = blocks.get("lengths", [task.block_size] * len(blocks["tokens"]))
    return [ids[:length].tolist() for ids, length in zip(blocks["tokens"], lengths, strict=True)]


def needs_sharding(memory: MemoryEstimate, parallel: str, device: Device) -> bool:
    if parallel != "auto" or not memory.can_shard:
        return parallel == "fsdp"
    return memory.state_bytes > _STATE_SHARE * usable_memory(device)


def _check_suits_format(model: PreTrainedModel, weights: WeightFormat, sharded: bool, name: str) -> None:
    trained = {
        dtype for key, dtype in weights.dtypes(model).items() if model.get_parameter(key).requires_grad
    }
    if sharded and len(trained) > 1:
        raise InputError(
            f"{name} keeps some weights in fp32, and FSDP cannot train those beside weights in bf16",
            "set train.weights=fp32, or train.parallel=ddp",
        )
    # RWKV divides its weights in place for each evaluation, which only works on the plain fp32 ones.
    if weights.name != "fp32" and 0 < getattr(model.config, "rescale_every", 0) < len(layers_of(model)):
        raise InputError(
            f"{name} can only be held in fp32", "leave out lora.rank, train.weights and train.offload"
        )


def _check_could_fit(memory: MemoryEstimate, device: Device) -> None:
    """Refuses a model that is too large even for an empty GPU, so the run is not restarted for ever."""
    if memory.minimum_bytes > device.memory():
        raise DoesNotFitError(
            f"out of memory on {device.torch_device}, even if no other program used it",
            f"the weights, gradients and optimizer state alone take {phrases.size(memory.state_bytes)}",
            USE_LESS_MEMORY,
        )
