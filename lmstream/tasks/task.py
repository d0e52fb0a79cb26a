"""What the stream, the loop and the evaluation need from a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from lmstream.config.dotted import Settings
from lmstream.config.schema import DataSettings
from lmstream.corpus.records import ReadOptions, RecordParser, Text
from lmstream.data.copies import CopyFinder, RecordCopies, TextCopies
from lmstream.data.portable import ShardSettings
from lmstream.data.scan import TextScanner
from lmstream.data.shard import Arrays, Shard
from lmstream.device.device import Tensors
from lmstream.model.loss import LossFn
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import load_model, set_dropout

# Opens a scanner on each training corpus, given a parser and the name of the setting that is being resolved.
Scan = Callable[[RecordParser, str], list[TextScanner]]


class Metric:
    """Gathers a task's own figures over an evaluation. This one has none."""

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        """`outputs` are the task's, with one row for each block."""

    def compute(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Task(ABC):
    spec: ModelSpec
    block_size: int
    warnings: Sequence[str] = field(default=(), kw_only=True)  # about its settings, for the start of a run

    auto_class: ClassVar[Any]  # the `transformers` class that loads a model for this task
    may_train_new_head: ClassVar[bool] = True
    fills_blocks: ClassVar[bool] = True  # so that nearly all of its passes have one shape
    default_block_size: ClassVar[int | None] = None  # where it is less than a language model's
    eval_scale: ClassVar[int] = 1  # how many of its blocks tell as much as one block of running text

    # From settings to a task.

    @classmethod
    @abstractmethod
    def from_settings(cls, spec: ModelSpec, block_size: int, data: DataSettings) -> Self:
        """Builds the task from the `data` settings that it reads."""

    @classmethod
    def resolve_auto(
        cls, spec: ModelSpec, data: DataSettings, seed: int, scan: Scan
    ) -> tuple[Settings, list[str]]:
        """Reads the corpus to give values to the task's `auto` settings. Returns them, and any warnings."""
        return {}, []

    # From texts to blocks.

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """Covers the tokenizer, and every setting that changes the blocks."""

    @property
    @abstractmethod
    def shard_settings(self) -> ShardSettings:
        """What portable shards must have been made with."""

    def read_options(self, data: DataSettings) -> ReadOptions:
        return ReadOptions(data.text_field, data.split, data.encoding, version=data.version)

    @abstractmethod
    def encode(self, texts: Sequence[Text]) -> Shard: ...

    def eval_only_rows(self, blocks: Arrays) -> list[int]:
        """The rows that have nothing to learn from, but count in an evaluation."""
        return []

    def copy_finder(self, eval_blocks: Arrays) -> CopyFinder:
        """Builds the search for copies of the evaluation text in the training data."""
        if "lengths" in eval_blocks:
            return RecordCopies(eval_blocks)
        pretrained = self.spec.tokenizer.pretrained
        special = set(pretrained.all_special_ids) - {pretrained.unk_token_id}
        return TextCopies(eval_blocks, self.text_columns, {*special, self.spec.tokenizer.end_id})

    @property
    def text_columns(self) -> slice:
        """The positions of a block that hold running text."""
        return slice(None)

    # The model.

    def model_config(self, dropout: float | None = None) -> Any:
        config = copy.deepcopy(self.spec.config)
        if dropout is not None:
            set_dropout(config.get_text_config(), dropout)
        return config

    def load(self, dropout: float | None = None, new_head: bool = False) -> Any:
        config = self.model_config(dropout)
        return load_model(self.spec, self.auto_class, config, new_head and self.may_train_new_head)

    def check(self, model: PreTrainedModel) -> None:  # noqa: B027
        """Raises InputError if the model cannot learn this task."""

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        """The way from hidden states to the loss, for a task that predicts tokens."""
        return LossFn(model)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end its targets, so generation must stop on each. Empty if it does not generate."""
        return ()

    @property
    def template_ids(self) -> list[int]:
        """The added tokens that the task inserts into texts, which the model must be able to learn."""
        return []

    # From blocks to a loss.

    def loss_unit(self, blocks: Arrays) -> float:
        """The size of an ordinary loss on them, where that depends on the units of the labels."""
        return 0.0

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Adds what is left to chance: by each row's seed in training, and always the same without one."""
        return blocks

    def longest(self, blocks: Arrays) -> Arrays:
        """Blocks like these that cost as much as any can, for sizing a step."""
        return blocks

    def truncate(self, blocks: Arrays, length: int) -> Arrays:
        """Cuts blocks to `length` tokens, for measuring the memory of a shorter block."""
        return {name: array[:, :length] if array.ndim == 2 else array for name, array in blocks.items()}

    def token_targets(self, blocks: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        """The model's input ids for augmented blocks, and the token that each position should predict."""
        return blocks["tokens"][:, :-1], blocks["tokens"][:, 1:]

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        """What one pass needs of these drawn blocks. It runs on the host, so a GPU is never waited for.

        Padding is cut off, down to a width that is a `multiple`.
        """
        return blocks

    @abstractmethod
    def forward(self, model: PreTrainedModel, loss_fn: LossFn, inputs: Tensors) -> Tensors:
        """A few numbers for each block. "loss" is the sum over its targets; training uses only its total."""

    @abstractmethod
    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        """The number of targets in each drawn block."""

    # Looking at the model.

    def target_bytes(self, blocks: Arrays) -> int:
        """The bytes of text that the drawn blocks' targets stand for."""
        return 0

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        """What `peek` shows of one block, beside its text."""
        return {}

    def metric(self) -> Metric:
        return Metric()

    @abstractmethod
    def prompts(self, blocks: Arrays | None) -> list[str]:
        """What to show samples of, when the user names nothing. `blocks` is the evaluation set."""

    @abstractmethod
    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str: ...
