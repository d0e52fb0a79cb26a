"""From a blueprint to an engine: weights, a new vocabulary's start, adapters, freezing and sharding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from lmstream.engine.memory import MemoryEstimate, usable_memory
from lmstream.errors import InputError
from lmstream.formats import SeedTag
from lmstream.model import freezing, lora
from lmstream.model.freezing import train_only
from lmstream.model.loss import NO_TARGET
from lmstream.model.spec import ModelSpec, load_model_spec
from lmstream.model.transfer import PROBE_ROWS, ProbeBatch, match_frequencies, token_weights
from lmstream.model.types import PreTrainedModel
from lmstream.model.vocabulary import frozen_untrained_tokens
from lmstream.progress import ProgressCallback
from lmstream.tasks.task import Task
from lmstream.training.optimizer import optimizer_class

_TOKENS_COUNTED = 500_000
_STATE_SHARE = 0.75  # of a device's usable memory; with more, replicas leave the activations too little


def model_spec_for(config: Config, checkpoint: Path | None = None) -> ModelSpec:
    model = config.model
    if checkpoint:
        return load_model_spec(str(checkpoint))
    return load_model_spec(model.name, model.tokenizer, model.embeddings, model.from_scratch)


@dataclass(frozen=True)
class Assembly:
    config: Config
    task: Task
    device: Device
    dist: DistContext
    checkpoint: Path | None = None

    def load_model(self) -> Any:
        """It needs no data, so tokenizing can go on meanwhile."""
        optimizer_class(self.config.train.optimizer, self.device.torch_device.type)
        self.device.seed(seed_for(SeedTag.WEIGHTS, self.config.seed))
        # A run's own adapters are trained on; any others are merged into the weights.
        task = (
            replace(self.task, spec=replace(self.task.spec, adapter=None)) if self.checkpoint else self.task
        )
        with self.device.explaining_oom(self.config.model.name):
            return task.load(self.config.model.dropout, new_head=not self.checkpoint)

    def engine_for(
        self,
        model: PreTrainedModel,
        loader: DataLoader,
        on_progress: ProgressCallback,
        keep_base: Callable[[Any], None] = lambda _: None,
    ) -> Engine:
        """With the weights of the last stage of unfreezing marked as trained, as that is what must fit."""
        settings, source_vocab = self.config.train, self.task.spec.source_vocab
        with self.device.explaining_oom(self.config.model.name):
            if source_vocab and source_vocab.embeddings == "transfer" and model.get_output_embeddings():
                self._match_frequencies(model, loader, on_progress)
            if self.config.lora.rank:
                self._add_adapters(model, keep_base)
            else:
                train_only(model, freezing.trained_in(None, model, self.config.unfreeze))
            # Looked for now, as the rows may be spread over processes afterwards.
            model.untrained_tokens = frozen_untrained_tokens(
                model, self.task.spec.tokenizer, self.task.template_ids
            )
            sharded = self._needs_sharding(model)
            if self.device.held_by_others():
                self._check_could_fit(model, self.dist.world_size if sharded else 1)
            return Engine.of(
                model, self.task, self.device, self.dist, sharded=sharded, fast=settings.fast_path
            )

    def _check_could_fit(self, model: PreTrainedModel, shards: int) -> None:
        """Or the other programs would be blamed, and the run restarted for ever."""
        footprint = MemoryEstimate.of_model(model, self.config.train.optimizer, self.device.precision, shards)
        if footprint.kept_bytes > self.device.memory():
            state = phrases.size(footprint.state_bytes)
            raise InputError(
                f"out of memory on {self.device.torch_device}, even if no other program used it",
                f"the weights, gradients and optimizer state alone take {state}",
                "; ".join(footprint.remedies(self.device)),
            )

    def _match_frequencies(
        self, model: PreTrainedModel, loader: DataLoader, on_progress: ProgressCallback
    ) -> None:
        blocks = loader.batch_at(Position(), max(1, _TOKENS_COUNTED // self.task.block_size)).arrays
        shown, targets = self.task.token_targets(self.task.augment(rows(blocks, 0, PROBE_ROWS)))
        tokens = blocks["tokens"]
        if "lengths" in blocks:  # padding is no text
            real = np.arange(tokens.shape[1]) < blocks["lengths"][:, None]
            tokens, targets = tokens[real], np.where(real[:PROBE_ROWS, 1:], targets.astype(int), NO_TARGET)
        given = self.device.to_tensors({"tokens": tokens, "shown": shown, "targets": targets})
        if 8 * model.num_parameters() < usable_memory(self.device):
            model.to(self.device.torch_device)
        match_frequencies(
            model,
            given["tokens"],
            ProbeBatch(given["shown"], given["targets"]),
            lambda along: on_progress("fitting the vocabulary", along),
        )

    def _add_adapters(self, model: PreTrainedModel, keep_base: Callable[[Any], None]) -> None:
        also = {*model.new_weights, *(token_weights(model) if self.task.spec.source_vocab else [])}
        if not model.get_output_embeddings():  # a task's own head is small, and always trained
            body = set(map(id, model.base_model.parameters()))
            also |= {name for name, each in model.named_parameters() if id(each) not in body}
        if not self.checkpoint:
            keep_base(model)
        torch.manual_seed(seed_for(SeedTag.ADAPTERS, self.config.seed))
        lora.add_adapters(model, self.config.lora, also)
        if self.checkpoint:
            lora.load_adapters(model, self.checkpoint)

    def _needs_sharding(self, model: PreTrainedModel) -> bool:
        settings = self.config.train
        if self.dist.world_size == 1 or settings.optimizer != "adamw" or settings.parallel != "auto":
            return self.dist.world_size > 1 and settings.parallel == "fsdp"
        state = MemoryEstimate.of_model(model, settings.optimizer, self.device.precision).state_bytes
        return state > _STATE_SHARE * usable_memory(self.device)
