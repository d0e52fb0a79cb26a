"""What the tasks with a head of their own share: each block is one text or a pair, with its padding."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from lmstream.data.shard import Arrays, block_at, by_length
from lmstream.device.device import Device, Tensors
from lmstream.errors import InputError
from lmstream.model.loss import Head
from lmstream.model.spec import Blueprint
from lmstream.tasks.packing import lengths_of, padded, tokenizer_dtype, width_of
from lmstream.tasks.special_tokens import Frame
from lmstream.tasks.supervised import Prediction, Supervised, spaced, unless_bad, with_file_settings

REMEMBERED = "lmstream"  # the entry of a model's config.json with the settings that predicting needs


@dataclass(frozen=True)
class Headed(Supervised):
    """Texts are framed as their tokenizer does it. The array "firsts" has the length of each first text."""

    head_name: ClassVar[str]  # how the names of such models' classes end
    fills_blocks = False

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
    def frame(self) -> Frame:
        return Frame.of(self.blueprint.tokenizer.pretrained, self.is_pair)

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

    def check(self, model: Any) -> None:
        if getattr(model.config, "summary_type", None) == "last":
            raise InputError(
                f"a {type(model).__name__} needs its padding before the text, and lmstream puts it after",
                "set model.name to another kind of model, such as FacebookAI/roberta-base",
            )

    def rows(self, rows: Sequence[list[int]], firsts: Sequence[int]) -> Arrays:
        tokens = padded(rows, self.block_size, self.pad_id, tokenizer_dtype(self.blueprint.tokenizer))
        return {"tokens": tokens, "lengths": lengths_of(rows), "firsts": np.array(firsts, "<i4")}

    def draw(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Nothing is left to chance, but a step's micro-batches need less padding in order of length."""
        return by_length(blocks)[0] if seed_of else blocks

    def longest(self, blocks: Arrays) -> Arrays:
        return {**blocks, "lengths": np.full_like(blocks["lengths"], self.block_size)}

    def inputs(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        width, lengths = width_of(blocks, multiple), blocks["lengths"]
        inputs = {
            "input_ids": blocks["tokens"][:, :width],
            "attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        }
        if lengths.max() > width and self.frame.after:
            # Sizing cuts blocks short, but BART and T5 classify by the end token.
            inputs["input_ids"] = inputs["input_ids"].copy()
            inputs["input_ids"][:, -1] = self.frame.after[-1]
        if takes_segments(self.blueprint, self.frame):
            types = [
                self.frame.type_ids(*each)[:width] for each in zip(lengths, blocks["firsts"], strict=True)
            ]
            inputs["token_type_ids"] = padded(types, width, 0, np.int64)
        return inputs

    def run(self, model: Any, inputs: Tensors) -> Any:
        return model(**{name: each for name, each in inputs.items() if name.endswith(("_ids", "_mask"))})

    def targets(self, blocks: Arrays) -> Any:
        return np.ones(len(blocks["tokens"]), np.int64)

    def texts_of(self, block: Arrays) -> list[str]:
        places = self.frame.places(int(block["lengths"]), int(block["firsts"]))
        return [self.blueprint.tokenizer.decode(block["tokens"][each].tolist()).strip() for each in places]

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return []
        chosen = [block_at(blocks, row) for row in spaced(len(blocks["tokens"]))]
        return [json.dumps(self.record_of(block), ensure_ascii=False) for block in chosen]

    def predict_one(self, model: Any, example: Any) -> Prediction:
        def outputs(blocks: Arrays) -> Arrays:
            inputs = Device(model.device, "fp32").put(self.inputs(blocks))
            with torch.no_grad():
                found = self.outputs(model, Head(model), inputs)
            return {name: each.cpu().numpy() for name, each in found.items()}

        prediction: Prediction = unless_bad(next(self.predict(model, [example], outputs, 0)))
        return prediction

    @property
    def pad_id(self) -> int:
        tokenizer = self.blueprint.tokenizer
        configured = getattr(self.blueprint.config.get_text_config(), "pad_token_id", None)
        candidates = (configured, tokenizer.pretrained.pad_token_id, tokenizer.end_id)
        return next(each for each in candidates if isinstance(each, int) and 0 <= each < tokenizer.size)


def has_head(blueprint: Blueprint, task: type[Headed]) -> bool:
    return any(name.endswith(task.head_name) for name in blueprint.config.architectures or ())


def takes_segments(blueprint: Blueprint, frame: Frame) -> bool:
    """Only if the tokenizer makes them too, so that the trained model is later given what it learned on."""
    types = getattr(blueprint.config, "type_vocab_size", None) or 0
    return (
        0 < max(frame.types) < types and "token_type_ids" in blueprint.tokenizer.pretrained.model_input_names
    )


def without_spare_segments(blueprint: Blueprint) -> Blueprint:
    """A model with one token type is given no segment ids, and its exported tokenizer must make none."""
    pretrained = blueprint.tokenizer.pretrained
    if getattr(blueprint.config, "type_vocab_size", None) != 1 or not max(Frame.of(pretrained, True).types):
        return blueprint
    return with_file_settings(
        blueprint, "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"]
    )
