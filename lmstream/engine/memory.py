"""Estimates the device memory of weights, gradients and optimizer state."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lmstream.base.config.registry import OPTIMIZERS
from lmstream.engine.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.engine.model.layers import weights_by_layer
from lmstream.engine.model.placement import WeightFormat
from lmstream.engine.model.quantized import MOST_AT_ONCE, NF4_BYTES, count_weights
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.optimizers.spec import OptimizerSpec, TrainedSizes, assign_groups

# The remedy of a DoesNotFitError in training. The planner adds which recipe that is.
USE_LESS_MEMORY = "choose a recipe that needs less memory, or a device that has more"

_UNPACKED_SCALE_BYTES = 4 / 64  # for each element
_USABLE_SHARE = 0.85  # the rest is lost to the allocator's fragmentation and to libraries


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a model needs on each device for training, apart from its activations."""

    weights: int
    trained: TrainedSizes
    gathered: int  # the weights that FSDP holds unsharded: those outside the layers, and two layers
    optimizer: str
    algorithms: Mapping[OptimizerSpec, TrainedSizes]  # the optimizer's, and what each updates
    half_precision: bool
    shards: int
    held: WeightFormat
    quantized: int  # the weights that are held in 4 bits
    largest_quantized: int  # the elements of the largest such tensor
    carried: int  # the elements that stay off the device, as a tower's do, but are in the model's files

    @classmethod
    def of(cls, engine: Engine, optimizer: str) -> Self:
        precision, shards = engine.device.precision, engine.parallel.shards
        return cls.of_model(engine.model, optimizer, precision, shards, engine.weights)

    @classmethod
    def of_model(
        cls,
        model: PreTrainedModel,
        optimizer: str,
        precision: str,
        shards: int = 1,
        weights: WeightFormat | None = None,
    ) -> Self:
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        updated: dict[OptimizerSpec, list[Tensor]] = defaultdict(list)
        for name, group in assign_groups(optimizer, model, trained).items():
            updated[group.algorithm].append(trained[name])
        total, layers = count_weights(model.parameters()), sorted(map(count_weights, weights_by_layer(model)))
        held = weights or WeightFormat()
        packed = (each for each in model.parameters() if each.dtype == torch.uint8)
        quantized = [count_weights([each]) for each in [*held.quantized_weights(model).values(), *packed]]
        return cls(
            weights=total,
            trained=_sizes(trained.values()),
            gathered=total - sum(layers[:-2]),
            optimizer=optimizer,
            algorithms={algorithm: _sizes(each) for algorithm, each in updated.items()},
            half_precision=precision != "fp32",
            shards=shards,
            held=held,
            quantized=sum(quantized),
            largest_quantized=max(quantized, default=0),
            carried=sum(each.numel() for each in getattr(model, "carried", {}).values()),
        )

    @property
    def can_shard(self) -> bool:
        return OPTIMIZERS[self.optimizer].supports_fsdp and not self.held.quantized

    @property
    def weight_bytes(self) -> int:
        """All the weights, unsharded."""
        trained, frozen = self.trained.total, self.weights - self.trained.total - self.quantized
        return int(
            self.held.trained_itemsize * trained + self.held.itemsize * frozen + NF4_BYTES * self.quantized
        )

    @property
    def unpacked_bytes(self) -> int:
        """The temporary memory of a product with a tensor in 4 bits, such as one of a layer's experts."""
        copies = 2 if self.largest_quantized > MOST_AT_ONCE else 1  # its parts, and then the whole
        return int(self.largest_quantized * (copies * self.held.itemsize + _UNPACKED_SCALE_BYTES))

    @property
    def gradient_bytes(self) -> int:
        return self.held.trained_itemsize * self.trained.total

    @property
    def update_bytes(self) -> int:
        """The temporary memory of an optimizer step, which copies a bf16 weight and its gradient to fp32."""
        copies = 8 * self.trained.largest * (self.held.trained_itemsize < 4)
        temporary = (algorithm.temporary_bytes(sizes) for algorithm, sizes in self.algorithms.items())
        return max(temporary, default=0) + copies

    @property
    def optimizer_bytes(self) -> int:
        return sum(algorithm.state_bytes(sizes) for algorithm, sizes in self.algorithms.items())

    @property
    def minimum_bytes(self) -> int:
        """The weights, gradients and optimizer state on each device."""
        return (self.weight_bytes + self.gradient_bytes + self.optimizer_bytes) // self.shards

    @property
    def state_bytes(self) -> int:
        """`minimum_bytes`, plus the temporary copies that a step makes."""
        if self.shards > 1:  # the gathered weights and their gradients
            return self.minimum_bytes + (4 if self.half_precision else 8) * self.gathered
        # Autocast's copies of the weights are freed before the optimizer steps.
        in_fp32 = (
            self.weights - self.quantized if self.held.itemsize == 4 else self.trained.total * self.held.lora
        )
        return self.minimum_bytes + max(
            self.update_bytes, 2 * in_fp32 * self.half_precision + self.unpacked_bytes
        )


def usable_memory(device: Device) -> int:
    return int(device.memory() * _USABLE_SHARE)


def _sizes(weights: Collection[Tensor]) -> TrainedSizes:
    weights = [each for each in weights if each.numel()]  # MobileBERT may have an empty matrix
    largest = max(map(torch.numel, weights), default=0)
    return TrainedSizes(count_weights(weights), largest, sum(map(_rows_and_columns, weights)))


def _rows_and_columns(weight: Tensor) -> int:
    return sum(weight.numel() // size for size in weight.shape[-2:]) if weight.ndim > 1 else weight.numel()
