"""What the stream, the loop and the evaluation need from a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lmstream.config.schema import DataSettings
from lmstream.corpus.records import Reading, Text
from lmstream.data.portable import MadeWith
from lmstream.data.shard import Arrays, Shard
from lmstream.device.device import Tensors
from lmstream.model.loss import Head
from lmstream.model.spec import Blueprint
from lmstream.model.weights import load_model, set_dropout


class Judge:
    """Gathers a task's own figures over an evaluation. This one has none."""

    def add(self, blocks: Arrays, outputs: Arrays) -> None:
        """`outputs` are the task's, with one row for each block."""

    def figures(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Task(ABC):
    blueprint: Blueprint
    block_size: int

    auto_class: ClassVar[Any]  # the `transformers` class that loads a model for this task
    may_train_new_head: ClassVar[bool] = True
    fills_blocks: ClassVar[bool] = True  # so that nearly all of its passes have one shape

    # From texts to blocks.

    @property
    @abstractmethod
    def identity(self) -> str:
        """Covers the tokenizer, and every setting that changes the blocks."""

    @property
    @abstractmethod
    def made_with(self) -> MadeWith:
        """What portable shards must have been made with."""

    def reading(self, data: DataSettings) -> Reading:
        return Reading(data.text_field, data.split, data.encoding, version=data.version)

    @abstractmethod
    def encode(self, texts: Sequence[Text]) -> Shard: ...

    # The model.

    def model_config(self, dropout: float | None = None) -> Any:
        config = copy.deepcopy(self.blueprint.config)
        if dropout is not None:
            set_dropout(config.get_text_config(), dropout)
        return config

    def load(self, dropout: float | None = None, new_head: bool = False) -> Any:
        config = self.model_config(dropout)
        return load_model(self.blueprint, self.auto_class, config, new_head and self.may_train_new_head)

    def check(self, model: Any) -> None:  # noqa: B027
        """Raises InputError if the model cannot learn this task."""

    def head(self, model: Any, fast: bool) -> Head:
        """The way from hidden states to the loss, for a task that predicts tokens."""
        return Head(model)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end its targets, so generation must stop on each. Empty if it does not generate."""
        return ()

    # From blocks to a loss.

    def loss_unit(self, blocks: Arrays) -> float:
        """The size of an ordinary loss on them, where that depends on the units of the labels."""
        return 0.0

    def draw(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Adds what is left to chance: by each row's seed in training, and always the same without one."""
        return blocks

    def longest(self, blocks: Arrays) -> Arrays:
        """Blocks like these that cost as much as any can, for sizing a step."""
        return blocks

    def inputs(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        """What one pass needs of these drawn blocks. It runs on the host, so a GPU is never waited for.

        Padding is cut off, down to a width that is a `multiple`.
        """
        return blocks

    @abstractmethod
    def outputs(self, model: Any, head: Head, inputs: Tensors) -> Tensors:
        """A few numbers for each block. "loss" is the sum over its targets; training uses only its total."""

    @abstractmethod
    def targets(self, blocks: Arrays) -> NDArray[np.int64]:
        """The number of targets in each drawn block."""

    # Looking at the model.

    def target_bytes(self, blocks: Arrays) -> int:
        """The bytes of text that the drawn blocks' targets stand for."""
        return 0

    def notes(self, block: Arrays) -> dict[str, Any]:
        """What `peek` shows of one block, beside its text."""
        return {}

    def judge(self) -> Judge:
        return Judge()

    @abstractmethod
    def prompts(self, blocks: Arrays | None) -> list[str]:
        """What to show samples of, when the user names nothing. `blocks` is the evaluation set."""

    @abstractmethod
    def sample(self, model: Any, prompt: str, tokens: int) -> str: ...
