"""Builds an engine from the settings: loads the weights, then applies LoRA, freezing, and DDP or FSDP."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lmstream import phrases
from lmstream.config.schema import Config
from lmstream.data.loader import DataLoader, Position
from lmstream.data.order import seed_for
from lmstream.data.shard import rows
from lmstream.device.device import Device
from lmstream.distributed.context import DistContext
from lmstream.engine.engine import Engine
from lmstream.engine.fp16_overflow import Fp32Modules
from lmstream.engine.memory import USE_LESS_MEMORY, MemoryEstimate, usable_memory
from lmstream.errors import DoesNotFitError, InputError
from lmstream.formats import SeedTag
from lmstream.imports import gc_paused
from lmstream.model import freezing, lora
from lmstream.model.fp32_math import fp32_math
from lmstream.model.layers import layers_of
from lmstream.model.loss import NO_TARGET
from lmstream.model.placement import WeightFormat
from lmstream.model.quantized import check_bitsandbytes
from lmstream.model.saving import check_layout
from lmstream.model.spec import ModelSpec, load_model_spec
from lmstream.model.transfer import PROBE_ROWS, ProbeBatch, match_frequencies, token_weights
from lmstream.model.types import PreTrainedModel
from lmstream.model.vocabulary import untrained_tokens
from lmstream.optimizers.spec import optimizer_spec
from lmstream.progress import ProgressCallback
from lmstream.tasks.task import Task

_TOKENS_COUNTED = 500_000
_BLOCKS_MEASURED = 4
_STATE_SHARE = 0.75  # of a device's usable memory; above it, DDP leaves too little for the activations


def model_spec_for(config: Config, checkpoint: Path | None = None) -> ModelSpec:
    model = config.model
    if checkpoint:
        return load_model_spec(str(checkpoint))
    vocabulary = (model.add_tokens, config.data.chat_template)
    return load_model_spec(model.name, model.tokenizer, model.embeddings, model.from_scratch, *vocabulary)


def load_weights(
    config: Config, task: Task, device: Device, checkpoint: Path | None = None
) -> PreTrainedModel:
    """Opens the model's files. It needs no data, so tokenizing can run at the same time."""
    optimizer_spec(config.train.optimizer).check(device.torch_device)
    if config.lora.base == "nf4":
        check_bitsandbytes("lora.base=nf4", device.torch_device)
    device.seed(seed_for(SeedTag.WEIGHTS, config.seed))
    if checkpoint:  # the run's own adapters are trained further; only a base model's are merged on loading
        task = replace(task, spec=replace(task.spec, adapter=None))
    with device.explaining_oom(config.model.name, USE_LESS_MEMORY), gc_paused():  # it imports much
        model = task.load(config.model.dropout, new_head=not checkpoint)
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

    The weights of the last stage of unfreezing are left trainable, because that stage must fit in memory.
    """
    settings, source_vocab = config.train, task.spec.source_vocab
    weights = WeightFormat.of(config, device.precision)
    with device.explaining_oom(config.model.name, USE_LESS_MEMORY):
        if source_vocab and source_vocab.embeddings == "transfer" and model.get_output_embeddings():
            _match_token_frequencies(model, task, device, loader, on_progress)
        model.untrained_tokens = []
        if config.lora.rank:
            fully_trained = _fully_trained_under_lora(model, task)
            if not checkpoint:
                save_base(model, fully_trained)
            untrained = [] if source_vocab else untrained_tokens(model, task.template_ids)
            tokens = (
                lora.trained_tokens(checkpoint)
                if checkpoint
                else sorted({*task.spec.added_tokens, *untrained})
            )
            torch.manual_seed(seed_for(SeedTag.ADAPTERS, config.seed))
            lora.add_adapters(model, config.lora, fully_trained, tokens)
            if checkpoint:
                lora.load_adapters(model, checkpoint)
            if not model.get_input_embeddings().weight.requires_grad:  # a run from before these rows trained
                model.untrained_tokens = task.spec.tokenizer.pretrained.convert_ids_to_tokens(untrained)
        else:
            freezing.train_only(model, freezing.trainable_names(None, model, config.unfreeze))
        memory = MemoryEstimate.of_model(model, settings.optimizer, device.precision, weights=weights)
        sharded = dist.world_size > 1 and needs_sharding(memory, settings.parallel, device)
        _check_suits_format(model, weights, sharded, config.model.name)
        if device.held_by_others():
            _check_could_fit(replace(memory, shards=dist.world_size if sharded else 1), device)
        # Before the weights are quantized or sharded.
        weight_rms = lora.adapted_weight_rms(model) if settings.lr == "auto" else None
        engine = Engine.of(
            model, task, device, dist, sharded=sharded, fast=settings.fast_path, weights=weights
        )
        engine.weight_rms = weight_rms
        if device.precision == "fp16":
            # A resume takes up its checkpoint's choice, and so need not tokenize the run's first blocks.
            model.fp32_modules = Fp32Modules(engine, [] if checkpoint else _first_rows(task, loader))
    engine.checkpoint_activations(settings.activation_checkpointing)
    return engine


def _first_rows(task: Task, loader: DataLoader) -> list[list[int]]:
    """The ids of the run's first blocks, without their padding."""
    blocks = task.augment(loader.batch_at(Position(), _BLOCKS_MEASURED).arrays)
    lengths = blocks.get("lengths", [task.block_size] * len(blocks["tokens"]))
    return [ids[:length].tolist() for ids, length in zip(blocks["tokens"], lengths, strict=True)]


def _match_token_frequencies(
    model: PreTrainedModel, task: Task, device: Device, loader: DataLoader, on_progress: ProgressCallback
) -> None:
    blocks = loader.batch_at(Position(), max(1, _TOKENS_COUNTED // task.block_size)).arrays
    tokens, (shown, targets) = blocks["tokens"], task.token_targets(task.augment(rows(blocks, 0, PROBE_ROWS)))
    if "lengths" in blocks:  # leave the padding out
        real = np.arange(tokens.shape[1]) < blocks["lengths"][:, None]
        tokens, targets = tokens[real], np.where(real[:PROBE_ROWS, 1:], targets.astype(int), NO_TARGET)
    given = device.to_tensors({"tokens": tokens, "shown": shown, "targets": targets})
    if 8 * model.num_parameters() < usable_memory(device):
        model.to(device.torch_device)
    probe = ProbeBatch(given["shown"], given["targets"])
    with fp32_math(model):
        match_frequencies(model, given["tokens"], probe, partial(on_progress, "fitting the vocabulary"))


def _fully_trained_under_lora(model: PreTrainedModel, task: Task) -> set[str]:
    """The names of new weights, of a new vocabulary's embeddings, and of a task's own small head."""
    names = {*model.new_weights, *(token_weights(model) if task.spec.source_vocab else [])}
    if not model.get_output_embeddings():
        body = set(map(id, model.base_model.parameters()))
        names |= {name for name, each in model.named_parameters() if id(each) not in body}
    return names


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
        raise InputError(f"{name} can only be held in fp32", "leave out lora.rank and train.weights")


def _check_could_fit(memory: MemoryEstimate, device: Device) -> None:
    """Refuses a model that is too large even for an empty GPU, so the run is not restarted for ever."""
    if memory.minimum_bytes > device.memory():
        raise DoesNotFitError(
            f"out of memory on {device.torch_device}, even if no other program used it",
            f"the weights, gradients and optimizer state alone take {phrases.size(memory.state_bytes)}",
            USE_LESS_MEMORY,
        )
