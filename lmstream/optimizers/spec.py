"""What lmstream needs to know about an optimizer. To add one, subclass `OptimizerSpec` and register it."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lmstream.config.registry import OPTIMIZERS
from lmstream.config.schema import TrainSettings


class TrainedSizes(NamedTuple):
    """Element counts of the trained weights, from which an optimizer computes its memory."""

    total: int
    largest: int  # in any one tensor
    rows_and_columns: int  # of all matrices, plus the elements of all vectors
    embeddings: int  # in tables of embeddings


class OptimizerSpec(ABC):
    """Builds a torch optimizer, and describes its state. `training/optimizer.py` clips, scales and steps."""

    # Optimizers with the same layout can load each other's checkpoints. Any other state starts afresh.
    state_layout: ClassVar[str]

    def check(self, device: torch.device) -> None:  # noqa: B027
        """Raises InputError if the optimizer cannot run here. It is called before the model loads."""

    @abstractmethod
    def build(self, groups: list[dict[str, Any]], settings: TrainSettings) -> torch.optim.Optimizer:
        """Makes the torch optimizer. Each group's "lr" and "weight_decay" are set before every step."""

    @abstractmethod
    def state_bytes(self, sizes: TrainedSizes) -> int:
        """The memory that its state takes between steps."""

    def temporary_bytes(self, sizes: TrainedSizes) -> int:
        """The further memory that it takes during a step."""
        return 0

    def initial_state(self, weight: Tensor) -> dict[str, Any]:
        """Allocates one weight's state in advance, since a step that runs out of memory cannot be redone.

        Updates are always computed in fp32, even for a bf16 weight.
        Small state may be left out, for the optimizer to make in its first step.
        """
        return {}

    def initial_embedding_state(self, weight: Tensor) -> dict[str, Any]:
        """`initial_state` for a table of embeddings, most of whose rows get no gradient in a step."""
        return self.initial_state(weight)

    def group_options(self, state: dict[str, Any]) -> dict[str, Any]:
        """Options for the group of a weight with this state. Weights with other options get another group."""
        return {}

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()


def embedding_weights(model: nn.Module) -> set[nn.Parameter]:
    """The weights of the model's embedding layers, and the rows of them that LoRA trains."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding))
    rows = (each for name, each in model.named_parameters() if ".trainable_tokens_delta." in name)
    return {*(weight for each in tables for weight in each.parameters()), *rows}


def optimizer_spec(name: str) -> OptimizerSpec:
    spec: OptimizerSpec = resolve_name(OPTIMIZERS[name].path)()
    return spec
