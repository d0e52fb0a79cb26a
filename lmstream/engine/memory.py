"""Estimates the memory of weights, gradients and optimizer state, on the device and in main memory."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lmstream.base import phrases
from lmstream.base.config.registry import OPTIMIZERS
from lmstream.base.errors import DoesNotFitError, InputError, LmstreamError
from lmstream.engine.device.device import Device
from lmstream.engine.device.host_gradients import chunk_bytes, in_flight_limit
from lmstream.engine.device.host_memory import main_memory, spare_memory, trim_heap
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
OTHER_HOST_BYTES = 4 * 10**9  # the system, the libraries, CUDA's context and the data


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that a model needs for training, apart from its activations.

    The sizes of the weights, the gradients and the optimizer's state hold wherever those are. `minimum_bytes`
    and `state_bytes` are what each device holds of them, and `host_bytes` is what main memory does.
    """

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
        return OPTIMIZERS[self.optimizer].supports_fsdp and not (self.held.quantized or self.held.masters)

    @property
    def weight_bytes(self) -> int:
        """All the weights, unsharded and exact."""
        return self._bytes_in(self.held.exact)

    @property
    def unpacked_bytes(self) -> int:
        """The temporary memory of a product with a tensor in 4 bits, such as one of a layer's experts."""
        copies = 2 if self.largest_quantized > MOST_AT_ONCE else 1  # its parts, and then the whole
        return int(self.largest_quantized * (copies * self.held.itemsize + _UNPACKED_SCALE_BYTES))

    @property
    def gradient_bytes(self) -> int:
        return self.held.exact.trained_itemsize * self.trained.total

    @property
    def update_bytes(self) -> int:
        """The temporary memory of an optimizer step on the device."""
        return 0 if self.held.masters else self._temporary_bytes

    @property
    def in_flight_bytes(self) -> int:
        """The most that gradients on their way to main memory add to a pass, beside the one being made."""
        if not self.held.masters:
            return 0
        waiting = in_flight_limit(self.held.trained_itemsize * self.trained.total)
        return waiting + chunk_bytes(self.trained.largest, self.held.exact.trained_itemsize)

    @property
    def host_bytes(self) -> int:
        """The main memory that train.offload=[optimizer] takes, at the peak of an update."""
        if not self.held.masters:
            return 0
        masters = 4 * self.trained.total if self.held.lora else self.weight_bytes
        return masters + self.gradient_bytes + self.optimizer_bytes + self._temporary_bytes

    @property
    def optimizer_bytes(self) -> int:
        return sum(algorithm.state_bytes(sizes) for algorithm, sizes in self.algorithms.items())

    @property
    def minimum_bytes(self) -> int:
        """The weights, gradients and optimizer state on each device."""
        if self.held.masters:
            return self._bytes_in(self.held) + self.in_flight_bytes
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
        passes = 2 * in_fp32 * self.half_precision + self.unpacked_bytes
        if self.held.masters:  # the largest gradient, which the loss makes in fp32 if it is the head's
            passes += (4 + 2 * self.half_precision) * self.trained.largest
        return self.minimum_bytes + max(self.update_bytes, passes)

    @property
    def _temporary_bytes(self) -> int:
        """An optimizer step also copies a bf16 weight and its gradient to fp32."""
        copies = 8 * self.trained.largest * (self.held.exact.trained_itemsize < 4)
        temporary = (algorithm.temporary_bytes(sizes) for algorithm, sizes in self.algorithms.items())
        return max(temporary, default=0) + copies

    def _bytes_in(self, held: WeightFormat) -> int:
        frozen = self.weights - self.trained.total - self.quantized
        unquantized = held.trained_itemsize * self.trained.total + held.itemsize * frozen
        return int(unquantized + NF4_BYTES * self.quantized)


def usable_memory(device: Device) -> int:
    return int(device.memory() * _USABLE_SHARE)


def check_suits_offload(memory: MemoryEstimate, processes: int) -> None:
    """Refuses the settings with which train.offload=[optimizer] works on no machine."""
    if not memory.held.masters:
        return
    if processes > 1:
        raise InputError(
            f"train.offload=[optimizer] is for one GPU, and this run has {processes} processes",
            "set train.processes=1; or leave `optimizer` out, and FSDP will divide its state among the GPUs",
        )
    if not all(algorithm.can_offload for algorithm in memory.algorithms):
        raise InputError(
            f"train.optimizer={memory.optimizer} is for GPUs, and train.offload=[optimizer] uses the CPU",
            "set train.optimizer=adamw, or leave `optimizer` out of train.offload",
        )


def check_can_offload(memory: MemoryEstimate, processes: int) -> None:
    """Also checks main memory before the run takes it, as Linux would kill the process without a word."""
    if not memory.held.masters:
        return
    check_suits_offload(memory, processes)
    needed = f"train.offload=[optimizer] needs {phrases.size(memory.host_bytes)} of main memory"
    if memory.host_bytes > (total := main_memory()) - OTHER_HOST_BYTES:
        raise DoesNotFitError(
            f"{needed}, beside {phrases.size(OTHER_HOST_BYTES)} for the rest of the run,"
            f" and this machine has {phrases.size(total)}",
            _less_main_memory(memory),
        )
    trim_heap()  # of the state from before a rollback
    if memory.host_bytes > (spare := spare_memory()):  # not an InputError, as a restart can help
        raise LmstreamError(
            f"{needed}, and only {phrases.size(spare)} are free",
            f"end other programs and start again; or {_less_main_memory(memory)}",
        )


def _less_main_memory(memory: MemoryEstimate) -> str:
    if memory.held.lora:
        return "lower lora.rank, or leave `optimizer` out of train.offload"
    options = []
    if memory.held.masters == "fp32":
        options.append("train.weights=bf16 (saves 4 bytes a parameter)")
    if memory.optimizer == "adamw":
        options.append("train.optimizer=adafactor (saves 8 bytes a parameter)")
    return f"set {' or '.join([*options, 'lora.rank=16'])}"


def _sizes(weights: Collection[Tensor]) -> TrainedSizes:
    weights = [each for each in weights if each.numel()]  # MobileBERT may have an empty matrix
    largest = max(map(torch.numel, weights), default=0)
    return TrainedSizes(count_weights(weights), largest, sum(map(_rows_and_columns, weights)))


def _rows_and_columns(weight: Tensor) -> int:
    return sum(weight.numel() // size for size in weight.shape[-2:]) if weight.ndim > 1 else weight.numel()
