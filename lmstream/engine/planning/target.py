"""The devices that a plan is for, and how much of their memory a run can count on."""

from dataclasses import dataclass
from typing import Self

import torch

from lmstream.base.config.schema import Config
from lmstream.engine.device.device import Device
from lmstream.engine.device.gpus import Card, datasheet_peak
from lmstream.engine.device.host_memory import main_memory
from lmstream.engine.memory import OTHER_HOST_BYTES
from lmstream.engine.sizing import precision_for

_CONTEXT_BYTES = 750e6  # CUDA's context and its libraries' workspaces
_NCCL_BYTES = 1e9
_FRAGMENTATION = 0.04
_LARGEST_MARGIN = 0.15  # what training itself leaves free when it picks a micro-batch


@dataclass(frozen=True)
class Target:
    """One or more devices of the same kind."""

    card: Card
    count: int = 1
    kind: str = "cuda"  # the type of torch's device
    native_precision: str | None = None  # of a device in this machine
    main_memory: int | None = None  # if the machine is known
    price: float | None = None  # of one device for an hour

    @classmethod
    def in_use(cls, device_name: str, count: int) -> Self:
        """Describes this machine's device, without asking the other processes."""
        device = Device.choose(device_name, "auto")
        peak = datasheet_peak(device.product, "bf16")
        memory = device.memory() // (count if device.is_cpu else 1)
        has_bf16 = device.is_cpu or device.is_ampere_or_later
        card = Card("CPU" if device.is_cpu else device.product, memory, peak and peak / 1e12, has_bf16)
        return cls(card, count, device.torch_device.type, device.precision, main_memory())

    @property
    def margin_bytes(self) -> int:
        """The memory that a plan leaves free on each device."""
        margin = _CONTEXT_BYTES + _NCCL_BYTES * (self.count > 1) + _FRAGMENTATION * self.card.memory
        return int(min(margin, _LARGEST_MARGIN * self.card.memory))

    @property
    def usable_bytes(self) -> int:
        return self.card.memory - self.margin_bytes

    def has_main_memory_for(self, offloaded: int) -> bool:
        return not (offloaded and self.main_memory) or offloaded <= self.main_memory - OTHER_HOST_BYTES

    def device_for(self, config: Config) -> Device:
        """The device as a run with these settings would see it."""
        precision = precision_for(config, (), lambda _: None)
        if precision == "auto":
            precision = self.native_precision or ("bf16" if self.card.has_bf16 else "fp16")
        return Device(torch.device(self.kind), precision, self.count, self.card.memory, self.card.name)
