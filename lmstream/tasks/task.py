"""The `Task` interface: everything that the data loader, the trainer and the evaluator ask of a task."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import transformers
from numpy.typing import NDArray

from lmstream.config.dotted import Settings
from lmstream.config.schema import DataSettings
from lmstream.corpus.records import ReadOptions, RecordParser, Text
from lmstream.data.copies import CopyFinder, GroupKeys, RecordCopies, TextCopies
from lmstream.data.portable import ShardSettings
from lmstream.data.scan import TextScanner
from lmstream.data.shard import Arrays, Shard
from lmstream.device.device import Tensors
from lmstream.model.loss import LossFn
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.model.weights import open_model, set_dropout
from lmstream.tasks.generation import Sampling

# Opens a scanner on each training corpus, given a parser and the name of the setting that is being resolved.
Scan = Callable[[RecordParser, str], list[TextScanner]]
Resolved = tuple[Settings, list[str]]  # the values chosen for `auto` settings, and any warnings


class Metric:
    """Accumulates a task's metrics, such as accuracy, over one evaluation. The base class reports none."""

    def update(self, blocks: Arrays, outputs: Arrays) -> None:
        """Adds a batch. `outputs` is what `Task.forward` returned for it, with one row for each block."""

    def compute(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Task(ABC):
    """A training objective: how texts become blocks (rows of `block_size` tokens), and their loss.

    Data passes through five methods, in this order:
    1. `encode` tokenizes texts into a shard of blocks, on a background thread. Shards are cached.
    2. `augment` applies random changes, such as masking, to a batch of blocks.
    3. `collate` turns a micro-batch into the arrays that are copied to the device.
    4. `forward` runs the model on them, and returns the loss and any predictions.
    5. `metric` returns the `Metric` that scores those predictions during an evaluation.

    A new task is a subclass, plus a line in `TASKS` in config/registry.py. CONTRIBUTING.md has a checklist.
    """

    spec: ModelSpec
    block_size: int
    warnings: Sequence[str] = field(default=(), kw_only=True)  # shown at the start of a run
    sampling: Sampling = field(default=Sampling(), kw_only=True)  # for the tasks that generate text

    auto_class: ClassVar[Any]  # the `transformers` class that loads a model for this task
    may_train_new_head: ClassVar[bool] = True
    fills_blocks: ClassVar[bool] = True  # blocks have no padding, so nearly all batches have one shape
    default_block_size: ClassVar[int | None] = None  # set if it is smaller than a language model's
    eval_scale: ClassVar[int] = 1  # multiplies the default eval.blocks, for blocks with few targets
    final_eval_scale: ClassVar[int] = 4  # a run's end scores all of a data.eval of up to so many samples

    # From settings to a task.

    @classmethod
    @abstractmethod
    def from_settings(cls, spec: ModelSpec, block_size: int, data: DataSettings) -> Self:
        """Builds the task from the `data` settings that it reads."""

    @classmethod
    def resolve_auto(cls, spec: ModelSpec, data: DataSettings, seed: int, scan: Scan) -> Resolved:
        """Chooses values for the task's `auto` settings by reading the corpus."""
        return {}, []

    # From texts to blocks.

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """Identifies cached shards. It must cover the tokenizer and every setting that changes blocks."""

    @property
    @abstractmethod
    def shard_settings(self) -> ShardSettings:
        """The settings that portable shards must have been made with for this task to use them."""

    def read_options(self, data: DataSettings) -> ReadOptions:
        return ReadOptions(data.text_field, data.split, data.encoding)

    @abstractmethod
    def encode(self, texts: Sequence[Text]) -> Shard: ...

    def text_blocks(self, tokens: NDArray[Any]) -> Arrays:
        """Returns full rows of running text as this task's blocks, for data.replay."""
        return {"tokens": tokens}

    def eval_only_rows(self, blocks: Arrays) -> list[int]:
        """Returns the rows that have no training target, but are still scored in an evaluation."""
        return []

    @property
    def group_keys(self) -> GroupKeys | None:
        """Set if some records give each other away, so that they must be held out together."""
        return None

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
        """Builds the `loss_fn` that `forward` is given. Only tasks that predict tokens need one."""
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

    def typical_loss(self, blocks: Arrays) -> float:
        """Returns the size of a typical loss on `blocks` if it depends on the labels' units, else 0."""
        return 0.0

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Applies random changes, seeded by `seed_of(row)`. Without `seed_of` they are always the same."""
        return blocks

    def worst_case_blocks(self, blocks: Arrays) -> Arrays:
        """Returns the most expensive blocks of this shape, for estimating a step's time and memory."""
        return blocks

    def truncate(self, blocks: Arrays, length: int) -> Arrays:
        """Cuts blocks to `length` tokens, for measuring the memory of a shorter block."""
        return {name: array[:, :length] if array.ndim == 2 else array for name, array in blocks.items()}

    def token_targets(self, blocks: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the input ids of augmented blocks, and the token that each position should predict."""
        return blocks["tokens"][:, :-1], blocks["tokens"][:, 1:]

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        """Builds the inputs of `forward` from augmented blocks, on the host to avoid a GPU sync.

        Padding is trimmed, to a width that is a multiple of `multiple`.
        """
        return blocks

    def model_inputs(self, blocks: Arrays) -> Arrays:
        """Returns augmented blocks as keyword arguments for which a `transformers` model gives its loss."""
        return {"input_ids": blocks["tokens"], "labels": blocks["tokens"]}

    @abstractmethod
    def forward(self, model: PreTrainedModel, loss_fn: LossFn, inputs: Tensors) -> Tensors:
        """Returns outputs by block. "loss" is summed over a block's targets; training uses its total."""

    @abstractmethod
    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        """Returns the number of targets in each augmented block."""

    # Evaluation and samples.

    def target_bytes(self, blocks: Arrays) -> int:
        """Returns the bytes of text that the targets of augmented blocks stand for."""
        return 0

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        """Returns what `lmstream peek` shows of one block, beside its text."""
        return {}

    def metric(self) -> Metric:
        return Metric()

    @abstractmethod
    def prompts(self, blocks: Arrays | None) -> list[str]:
        """Returns the prompts to sample from if the user gives none. `blocks` is the evaluation set."""

    @abstractmethod
    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str: ...


def evenly_spaced(size: int, limit: int) -> range:
    return range(0, size, max(1, -(-size // limit)))


def text_prompts(spec: ModelSpec, blocks: Arrays, length: int) -> list[str]:
    """Decodes the first `length` tokens of two blocks, dropping any partial character at either end."""
    rows = (blocks["tokens"][row, :length] for row in evenly_spaced(len(blocks["tokens"]), 2))
    return [spec.tokenizer.decode(ids.tolist(), special=False).strip("\ufffd") for ids in rows]
