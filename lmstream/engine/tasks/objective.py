"""The `Objective` interface, which is what the engine and the evaluator ask of a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import transformers
from numpy.typing import NDArray

from lmstream.data.shard import Arrays
from lmstream.engine.device.device import Tensors
from lmstream.engine.model.loss import LossFn, TokenLosses
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.model.weights import open_model, set_dropout


class Metric:
    """Accumulates a task's metrics, such as accuracy, over one evaluation. The base class reports none."""

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        """Adds a batch. `outputs` is what `Objective.forward` returned, with one row for each block."""

    def compute(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Objective(ABC):
    """Computes the loss of blocks, and loads the model that it needs for that.

    A batch passes through `augment`, `collate` and `forward`, and in an evaluation on to the `metric`.
    """

    spec: ModelSpec
    block_size: int

    auto_class: ClassVar[Any]  # the `transformers` class that loads the model
    may_train_new_head: ClassVar[bool] = True
    fills_blocks: ClassVar[bool] = True  # blocks have no padding, so nearly all batches have one shape
    eval_scale: ClassVar[int] = 1  # multiplies the default eval.blocks, for blocks with few targets
    predicts_next: ClassVar[bool] = False  # a position's target is the token after it, and not its own

    # The model.

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = copy.deepcopy(self.spec.config)
        if dropout is not None:
            set_dropout(config.get_text_config(), dropout)
        return config

    def load(
        self, dropout: float | None = None, new_head: bool = False, merge: bool = True
    ) -> PreTrainedModel:
        """Builds the model, with its weights still memory-mapped. `Engine.of` moves them to the device."""
        config = self.model_config(dropout)
        return open_model(self.spec, self.auto_class, config, new_head and self.may_train_new_head, merge)

    def check(self, model: PreTrainedModel) -> None:  # noqa: B027
        """Raises InputError if the model cannot learn this task."""

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        """Builds the loss behind the `token_losses` of `forward`. Only tasks that predict tokens need it."""
        return LossFn(model)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end a target, at which generation must stop. Empty if nothing is generated."""
        return ()

    @property
    def template_ids(self) -> list[int]:
        """The added tokens that the task inserts into texts, which the model must be able to learn."""
        return []

    # From blocks to a loss.

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Applies random changes, seeded by `seed_of(row)`. Without `seed_of` they are always the same."""
        return blocks

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        """Builds the inputs of `forward` from augmented blocks, on the host to avoid a GPU sync.

        Padding is trimmed, to a width that is a multiple of `multiple`.
        """
        return blocks

    @abstractmethod
    def forward(self, model: PreTrainedModel, token_losses: TokenLosses, inputs: Tensors) -> Tensors:
        """Returns outputs by block. "loss" is summed over a block's targets; training uses its total."""

    @abstractmethod
    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        """Returns the number of targets in each augmented block."""

    def target_bytes(self, blocks: Arrays) -> int:
        """Returns the bytes of text that the targets of augmented blocks stand for."""
        return 0

    def metric(self) -> Metric:
        return Metric()

    # For estimates, checks and other trainers.

    def typical_loss(self, blocks: Arrays) -> float:
        """Returns the size of a typical loss on `blocks` if it depends on the labels' units, else 0."""
        return 0.0

    def worst_case_blocks(self, blocks: Arrays) -> Arrays:
        """Returns the most expensive blocks of this shape, for estimating a step's time and memory."""
        return blocks

    def truncate(self, blocks: Arrays, length: int) -> Arrays:
        """Cuts blocks to `length` tokens, for measuring the memory of a shorter block."""
        return {name: array[:, :length] if array.ndim == 2 else array for name, array in blocks.items()}

    def token_targets(self, blocks: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the input ids of augmented blocks, and the token that each position should predict."""
        return blocks["tokens"][:, :-1], blocks["tokens"][:, 1:]

    def model_inputs(self, blocks: Arrays) -> Arrays:
        """Returns augmented blocks as keyword arguments for which a `transformers` model gives its loss."""
        return self.collate(blocks)
