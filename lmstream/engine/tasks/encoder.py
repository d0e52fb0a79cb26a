"""The `Encoder` interface, which is all that the data pipeline knows of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from lmstream.base.config.schema import DataSettings
from lmstream.data.copies import CopyFinder, GroupKeys, RecordCopies, TextCopies
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.records import ReadOptions, RecordParser, Text
from lmstream.engine.model.spec import ModelSpec


@dataclass(frozen=True)
class Encoder(ABC):
    """Turns texts into blocks, which are rows of `block_size` tokens."""

    spec: ModelSpec
    block_size: int
    warnings: Sequence[str] = field(default=(), kw_only=True)  # about the corpus, shown at a run's start

    final_eval_scale: ClassVar[int] = 4  # a run's end scores all of a data.eval of up to so many samples

    @property
    def cache_key(self) -> str:
        """Identifies cached shards. It must cover the tokenizer and every setting that changes blocks."""
        return f"{self.spec.tokenizer.cache_key} {self.shard_settings}"

    @property
    @abstractmethod
    def shard_settings(self) -> ShardSettings:
        """The settings that portable shards must have been made with for this encoder to use them."""

    def read_options(self, data: DataSettings) -> ReadOptions:
        return ReadOptions(data.text_field, data.split, data.encoding)

    @abstractmethod
    def encode(self, texts: Sequence[Text]) -> Shard:
        """Runs on a background thread. The shard is cached."""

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


@dataclass(frozen=True)
class TextEncoder(Encoder):
    """An encoder of running text, which it joins and cuts into full blocks."""

    short_texts: str

    task_name: ClassVar[str]  # portable shards store it

    @property
    def cache_key(self) -> str:
        return f"{self.task_name} {self.spec.tokenizer.cache_key} {self.block_size} {self.short_texts}"

    @property
    def shard_settings(self) -> ShardSettings:
        tokenizer = self.spec.tokenizer.fingerprint
        return {"task": self.task_name, "tokenizer": tokenizer, "data.block_size": self.block_size}


class RecordEncoder(Encoder):
    """An encoder of records with known answers: labelled texts, questions or conversations."""

    @abstractmethod
    def record_parser(self, answered: bool) -> RecordParser:
        """Returns the parser of training records if `answered`, and otherwise of records to predict."""

    def read_options(self, data: DataSettings) -> ReadOptions:
        return ReadOptions(encoding=data.encoding, parser=self.record_parser(answered=True))
