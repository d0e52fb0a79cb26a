"""What the tasks with a head of their own share: each block is one text or a pair, with its padding."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from lmstream.config import dotted
from lmstream.config.dotted import Settings
from lmstream.data.shard import Arrays, block_at, by_length
from lmstream.device.device import Device, Tensors
from lmstream.errors import InputError
from lmstream.model.loss import LossFn
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.packing import lengths_of, padded, tokenizer_dtype, width_of
from lmstream.tasks.special_tokens import SpecialTokens
from lmstream.tasks.supervised import Prediction, SupervisedTask, spaced, unless_bad, with_file_settings

REMEMBERED = "lmstream"  # the entry of a model's config.json with the settings that predicting needs


@dataclass(frozen=True)
class HeadTask(SupervisedTask):
    """Texts are framed as their tokenizer does it. The array "firsts" has the length of each first text."""

    head_name: ClassVar[str]  # how the names of such models' classes end
    fills_blocks = False

    @classmethod
    def settings_of_head(cls, spec: ModelSpec) -> Settings:
        """The `data` settings that a model with this task's head was trained with, from its config.json."""
        stored = getattr(spec.config, REMEMBERED, None) or {}
        return {key: value for key, value in stored.items() if key in dotted.KEYS and key.startswith("data.")}

    @property
    @abstractmethod
    def is_pair(self) -> bool: ...

    @property
    @abstractmethod
    def remembered(self) -> dict[str, Any]:
        """The settings that go with the trained model."""

    @abstractmethod
    def record_of(self, block: Arrays) -> dict[str, Any]:
        """A held-out block as a prompt, with its truth."""

    @cached_property
    def frame(self) -> SpecialTokens:
        return SpecialTokens.of(self.spec.tokenizer.pretrained, self.is_pair)

    @property
    def room(self) -> int:
        return self.block_size - self.frame.size

    def __post_init__(self) -> None:
        if self.room < 2 + self.is_pair:
            raise InputError(
                f"data.block_size={self.block_size} leaves no room beside the special tokens", "raise it"
            )

    def model_config(self, dropout: float | None = None) -> Any:
        config = super().model_config(dropout)
        # By this a decoder finds a text's last token.
        config.get_text_config().pad_token_id = self.pad_id
        setattr(config, REMEMBERED, {"data.block_size": self.block_size, **self.remembered})
        return config

    def check(self, model: PreTrainedModel) -> None:
        if getattr(model.config, "summary_type", None) == "last":
            raise InputError(
                f"a {type(model).__name__} needs its padding before the text, and lmstream puts it after",
                "set model.name to another kind of model, such as FacebookAI/roberta-base",
            )

    def rows(self, rows: Sequence[list[int]], firsts: Sequence[int]) -> Arrays:
        tokens = padded(rows, self.block_size, self.pad_id, tokenizer_dtype(self.spec.tokenizer))
        return {"tokens": tokens, "lengths": lengths_of(rows), "firsts": np.array(firsts, "<i4")}

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Nothing is left to chance, but a step's micro-batches need less padding in order of length."""
        return by_length(blocks)[0] if seed_of else blocks

    def longest(self, blocks: Arrays) -> Arrays:
        return {**blocks, "lengths": np.full_like(blocks["lengths"], self.block_size)}

    def truncate(self, blocks: Arrays, length: int) -> Arrays:
        tokens = blocks["tokens"][:, :length].copy()
        if blocks["lengths"].max() > length and self.frame.after:  # BART and T5 classify by the end token
            tokens[:, -1] = self.frame.after[-1]
        return {**super().truncate(blocks, length), "tokens": tokens}

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        width, lengths = width_of(blocks, multiple), blocks["lengths"]
        inputs = {
            "input_ids": blocks["tokens"][:, :width],
            "attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        }
        if takes_segments(self.spec, self.frame):
            types = [
                self.frame.type_ids(*each)[:width] for each in zip(lengths, blocks["firsts"], strict=True)
            ]
            inputs["token_type_ids"] = padded(types, width, 0, np.int64)
        return inputs

    def run(self, model: PreTrainedModel, inputs: Tensors) -> Any:
        return model(**{name: each for name, each in inputs.items() if name.endswith(("_ids", "_mask"))})

    def count_targets(self, blocks: Arrays) -> Any:
        return np.ones(len(blocks["tokens"]), np.int64)

    def texts_of(self, block: Arrays) -> list[str]:
        places = self.frame.places(int(block["lengths"]), int(block["firsts"]))
        return [self.spec.tokenizer.decode(block["tokens"][each].tolist()).strip() for each in places]

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return []
        chosen = [block_at(blocks, row) for row in spaced(len(blocks["tokens"]))]
        return [json.dumps(self.record_of(block), ensure_ascii=False) for block in chosen]

    def predict_one(self, model: PreTrainedModel, example: Any) -> Prediction:
        def outputs(blocks: Arrays) -> Arrays:
            inputs = Device(model.device, "fp32").to_tensors(self.collate(blocks))
            with torch.no_grad():
                found = self.forward(model, LossFn(model), inputs)
            return {name: each.cpu().numpy() for name, each in found.items()}

        prediction: Prediction = unless_bad(next(self.predict(model, [example], outputs, 0)))
        return prediction

    @property
    def pad_id(self) -> int:
        tokenizer = self.spec.tokenizer
        configured = getattr(self.spec.config.get_text_config(), "pad_token_id", None)
        candidates = (configured, tokenizer.pretrained.pad_token_id, tokenizer.end_id)
        return next(each for each in candidates if isinstance(each, int) and 0 <= each < tokenizer.size)


def has_head(spec: ModelSpec, task: type[HeadTask]) -> bool:
    return any(name.endswith(task.head_name) for name in spec.config.architectures or ())


def takes_segments(spec: ModelSpec, frame: SpecialTokens) -> bool:
    """Only if the tokenizer makes them too, so that the trained model is later given what it learned on."""
    types = getattr(spec.config, "type_vocab_size", None) or 0
    return 0 < max(frame.types) < types and "token_type_ids" in spec.tokenizer.pretrained.model_input_names


def without_spare_segments(spec: ModelSpec) -> ModelSpec:
    """A model with one token type is given no segment ids, and its exported tokenizer must make none."""
    pretrained = spec.tokenizer.pretrained
    if getattr(spec.config, "type_vocab_size", None) != 1 or not max(
        SpecialTokens.of(pretrained, True).types
    ):
        return spec
    return with_file_settings(
        spec, "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"]
    )
