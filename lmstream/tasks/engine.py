"""A model on its device, with the task that it does."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from lmstream.cluster.device import Device
from lmstream.errors import InputError
from lmstream.model.blueprint import Blueprint
from lmstream.model.layers import LayerClock
from lmstream.model.weights import load_model
from lmstream.stream.shard import Arrays
from lmstream.tasks.task import Task


@dataclass
class Engine:
    model: Any
    task: Task
    device: Device
    layers: LayerClock
    _checkpointing: bool = False

    @classmethod
    def load(cls, blueprint: Blueprint, task: Task, device: Device, dropout: float | None = None) -> Self:
        model = load_model(blueprint, task.auto_class, dropout).to(device.where).eval()
        task.check(model)
        return cls(model, task, device, LayerClock(model))

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def losses(self, blocks: Arrays) -> torch.Tensor:
        """The summed loss of each block, in the run's precision."""
        with self.device.autocast():
            return self.task.losses(self.model, self.device.put(blocks))

    @property
    def can_checkpoint_activations(self) -> bool:
        return bool(self.model.supports_gradient_checkpointing)

    def checkpoint_activations(self, wanted: bool) -> None:
        if wanted == self._checkpointing:
            return
        if not self.can_checkpoint_activations:
            raise InputError(
                f"a {type(self.model).__name__} cannot checkpoint its activations",
                "set train.activation_checkpointing=false",
            )
        # transformers has renamed these; both names are in the versions that are allowed.
        word = "activation" if hasattr(self.model, "activation_checkpointing_enable") else "gradient"
        if wanted:
            getattr(self.model, f"{word}_checkpointing_enable")({"use_reentrant": False})
        else:
            getattr(self.model, f"{word}_checkpointing_disable")()
        self._checkpointing = wanted

    def set_training(self, training: bool) -> None:
        if self.model.training != training:
            self.model.train(training)
