"""What lmstream needs to know about an optimizer. To add one, subclass `OptimizerSpec` and register it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lmstream.base.config.registry import OPTIMIZERS
from lmstream.base.config.schema import TrainSettings
from lmstream.engine.model.layers import task_head_weights
from lmstream.engine.model.types import PreTrainedModel


class TrainedSizes(NamedTuple):
    """Element counts of the trained weights, from which an optimizer computes its memory."""

    total: int
    largest: int  # in any one tensor
    rows_and_columns: int  # of all matrices, plus the elements of all vectors


class NamedParameter(NamedTuple):
    """A trained weight, with its place in the model. It may be a shard, or have no values."""

    name: str
    weight: nn.Parameter
    is_embedding: bool  # a table, most of whose rows get no gradient in a step
    is_head: bool  # of the layer that predicts tokens or labels; a tied weight is an embedding too
    is_bias_or_norm: bool


class ParamGroup(NamedTuple):
    """Weights that are updated alike."""

    algorithm: "OptimizerSpec"
    parameters: Sequence[NamedParameter]
    lr_scale: float = 1.0  # multiplies the schedule's rate
    decays: bool = True  # by train.weight_decay


class OptimizerSpec(ABC):
    """Builds a torch optimizer, and describes its state. The loop's `Optimizer` clips, scales and steps.

    `groups` may give some weights to other algorithms. Only `state_layout` and `check` then cover them all,
    and the other methods see only the weights of this one.
    """

    # Optimizers with the same layout can load each other's checkpoints. Any other state starts afresh.
    state_layout: ClassVar[str]
    can_offload: ClassVar[bool] = True  # it is fast enough on a CPU for train.offload=[optimizer]

    def check(self, device: torch.device) -> None:  # noqa: B027
        """Raises InputError if the optimizer cannot run here. It is called before the model loads."""

    def groups(self, named_parameters: Sequence[NamedParameter]) -> list[ParamGroup]:
        """Puts each trained weight in one group. Its algorithm must stay the same as others are unfrozen."""
        return self.split_by_decay(named_parameters)

    def split_by_decay(self, parameters: Sequence[NamedParameter], lr_scale: float = 1.0) -> list[ParamGroup]:
        """Gives `parameters` to this algorithm. Biases and norms do not decay."""
        decayed = [each for each in parameters if not each.is_bias_or_norm]
        spared = [each for each in parameters if each.is_bias_or_norm]
        return [ParamGroup(self, decayed, lr_scale), ParamGroup(self, spared, lr_scale, decays=False)]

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


def assign_groups(
    optimizer: str, model: PreTrainedModel, trained: Mapping[str, nn.Parameter]
) -> dict[str, ParamGroup]:
    """The group that `train.optimizer` gives each of the `trained` weights, by name and in their order."""
    embeddings = embedding_weights(model)
    head = model.get_output_embeddings()
    in_head = set(head.parameters() if head else task_head_weights(model).values())
    named = [
        NamedParameter(name, each, each in embeddings, each in in_head, _is_bias_or_norm(model, name))
        for name, each in trained.items()
    ]
    groups = optimizer_spec(optimizer).groups(named)
    assigned = [(each.name, group) for group in groups for each in group.parameters]
    counts = Counter(name for name, _ in assigned)
    if wrong := next((name for name in trained if counts[name] != 1), None):
        raise ValueError(f"the optimizer {optimizer} puts {wrong} in {counts[wrong]} groups, and not in one")
    by_name = dict(assigned)
    return {name: by_name[name] for name in trained}


def _is_bias_or_norm(model: nn.Module, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    if attribute.endswith("bias"):
        return True
    module = model.get_submodule(owner)
    return "norm" in type(module).__name__.lower() or module.get_parameter(attribute).ndim < 2
