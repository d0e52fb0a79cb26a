"""Estimates the device memory of weights, gradients and optimizer state, and suggests how to need less."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from lmstream import phrases
from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.model.layers import weights_by_layer
from lmstream.optimizers.spec import TrainedSizes, optimizer_spec

_LORA_SHARE = 0.02  # of the weights; adapters of rank 16 are less than that in any model too large to fit
_MOST_PROCESSES = 1024
_USABLE_SHARE = 0.85  # the rest is lost to the allocator's fragmentation and to libraries


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a model needs on each device for training, apart from its activations."""

    weights: int
    trained: TrainedSizes
    gathered: int  # the weights that FSDP holds unsharded: those outside the layers, and two layers
    optimizer: str
    half_precision: bool
    shards: int

    @classmethod
    def of(cls, engine: Engine, optimizer: str) -> Self:
        return cls.of_model(engine.model, optimizer, engine.device.precision, engine.parallel.shards)

    @classmethod
    def of_model(cls, model: nn.Module, optimizer: str, precision: str, shards: int = 1) -> Self:
        # MobileBERT may have an empty matrix.
        trained = [each for each in model.parameters() if each.requires_grad and each.numel()]
        sizes = TrainedSizes(
            _count(trained), max(map(torch.numel, trained), default=0), sum(map(_rows_and_columns, trained))
        )
        weights, layers = _count(model.parameters()), sorted(map(_count, weights_by_layer(model)))
        return cls(weights, sizes, weights - sum(layers[:-2]), optimizer, precision != "fp32", shards)

    @property
    def optimizer_bytes(self) -> int:
        return optimizer_spec(self.optimizer).state_bytes(self.trained)

    @property
    def minimum_bytes(self) -> int:
        """The fp32 weights, gradients and optimizer state on each device."""
        return (4 * (self.weights + self.trained.total) + self.optimizer_bytes) // self.shards

    @property
    def state_bytes(self) -> int:
        """`minimum_bytes`, plus the temporary copies that a step makes."""
        if self.shards > 1:  # the gathered weights and their gradients
            return self.minimum_bytes + (4 if self.half_precision else 8) * self.gathered
        # Autocast's copies of the weights are freed before the optimizer steps.
        temporary = optimizer_spec(self.optimizer).temporary_bytes(self.trained)
        return self.minimum_bytes + max(temporary, 2 * self.weights * self.half_precision)

    def remedies(self, device: Device) -> list[str]:
        """Describes the settings under which the model would fit, starting with the mildest change."""
        room = usable_memory(device)
        adapters = self.trained._replace(total=int(self.weights * _LORA_SHARE), largest=0)
        counts = () if device.is_cpu else range(max(2, self.shards), _MOST_PROCESSES)
        sharded = (replace(self, optimizer="adamw", shards=count) for count in counts)
        choices = {
            "train.optimizer=adafactor": replace(self, optimizer="adafactor", shards=1),
            "a new run with lora.rank=16": replace(self, trained=adapters),
        }
        if fewest := next((each for each in sharded if each.state_bytes <= room), None):
            choices[f"train.parallel=fsdp on {fewest.shards} such devices"] = fewest
        return [
            f"{name} would need {phrases.size(each.state_bytes)}"
            for name, each in choices.items()
            if each.state_bytes <= room and each.state_bytes < self.state_bytes
        ] or ["choose a smaller model.name"]


def usable_memory(device: Device) -> int:
    return int(device.memory() * _USABLE_SHARE)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in tensors)


def _rows_and_columns(weight: Tensor) -> int:
    return sum(weight.numel() // size for size in weight.shape[-2:]) if weight.ndim > 1 else weight.numel()
