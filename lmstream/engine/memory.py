"""The memory that weights, gradients and optimizer state take on a device, and what would take less."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lmstream import phrases
from lmstream.device.device import Device
from lmstream.engine.engine import Engine
from lmstream.model.layers import weights_by_layer
from lmstream.model.types import PreTrainedModel

_LORA_SHARE = 0.02  # of the weights: more than adapters of rank 16 come to in a model too large to fit
_MOST_PROCESSES = 1024


@dataclass(frozen=True)
class MemoryEstimate:
    weights: int
    trained: int
    factored: int  # the numbers that Adafactor keeps: one for each row and each column
    largest: int  # of the trained tensors
    gathered: int  # the weights that FSDP holds whole: those outside the layers, and two layers
    optimizer: str
    half_precision: bool
    shards: int

    @classmethod
    def of(cls, engine: Engine, optimizer: str) -> Self:
        return cls.of_model(engine.model, optimizer, engine.device.precision, engine.parallel.shards)

    @classmethod
    def of_model(cls, model: PreTrainedModel, optimizer: str, precision: str, shards: int = 1) -> Self:
        trained = [each for each in model.parameters() if each.requires_grad]
        weights, layers = _count(model.parameters()), sorted(map(_count, weights_by_layer(model)))
        return cls(
            weights,
            _count(trained),
            sum(
                sum(each.numel() // size for size in each.shape[-2:]) if each.ndim > 1 else each.numel()
                for each in trained
                if each.numel()  # MobileBERT may have an empty matrix
            ),
            max((each.numel() for each in trained), default=0),
            weights - sum(layers[:-2]),
            optimizer,
            precision != "fp32",
            shards,
        )

    @property
    def optimizer_bytes(self) -> int:
        return 4 * (self.factored if self.optimizer == "adafactor" else 2 * self.trained)

    @property
    def kept_bytes(self) -> int:
        """What each device must hold for an update, whatever else a step needs."""
        return (4 * (self.weights + self.trained) + self.optimizer_bytes) // self.shards

    @property
    def state_bytes(self) -> int:
        """On each device."""
        if self.shards > 1:  # the gathered weights and their gradients
            return self.kept_bytes + (4 if self.half_precision else 8) * self.gathered
        passing = 8 * self.largest * (self.optimizer == "adafactor")  # an update, and the square behind it
        # Autocast's copies of the weights are gone before the update.
        return self.kept_bytes + max(passing, 2 * self.weights * self.half_precision)

    def remedies(self, device: Device) -> list[str]:
        """What would fit, the smallest sacrifice first."""
        room, adapters = usable_memory(device), int(self.weights * _LORA_SHARE)
        sharded = (
            replace(self, optimizer="adamw", shards=count)
            for count in range(max(2, self.shards), _MOST_PROCESSES)
        )
        choices = {
            "train.optimizer=adafactor": replace(self, optimizer="adafactor", shards=1),
            "a new run with lora.rank=16": replace(self, trained=adapters, largest=0),
        }
        if not device.is_cpu and (
            fewest := next((each for each in sharded if each.state_bytes <= room), None)
        ):
            choices[f"train.parallel=fsdp on {fewest.shards} such devices"] = fewest
        return [
            f"{name} would need {phrases.size(each.state_bytes)}"
            for name, each in choices.items()
            if each.state_bytes <= room and each.state_bytes < self.state_bytes
        ] or ["choose a smaller model.name"]


def usable_memory(device: Device) -> int:
    """What is left covers the allocator's waste and the libraries."""
    return int(device.memory() * 0.85)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in tensors)
