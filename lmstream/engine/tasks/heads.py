"""What classify and qa share: each block is one padded text or pair, and the model gets a new head."""

import json
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.base.config import dotted
from lmstream.base.config.dotted import Settings
from lmstream.base.errors import InputError
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, block_at, sort_by_length
from lmstream.engine.device.device import Device, Tensors
from lmstream.engine.model.loss import LossFn
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.packing import lengths_of, padded, tokenizer_dtype, width_of
from lmstream.engine.tasks.presenter import Prediction, Predictor, evenly_spaced, unless_bad
from lmstream.engine.tasks.special_tokens import SpecialTokens

_CONFIG_ENTRY = "lmstream"  # the entry of config.json that stores the settings needed to predict
_PROMPTS = 4


@dataclass(frozen=True)
class RowLayout:
    """How a block holds one text or a pair, with special tokens and padding.

    The array "firsts" holds the number of tokens in each block's first text.
    """

    spec: ModelSpec
    block_size: int
    is_pair: bool

    def __post_init__(self) -> None:
        if self.room < 2 + self.is_pair:
            raise InputError(
                f"data.block_size={self.block_size} leaves no room beside the special tokens", "raise it"
            )

    @cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens.of(self.spec.tokenizer.pretrained, self.is_pair)

    @property
    def room(self) -> int:
        return self.block_size - self.special.size

    @property
    def second_offset(self) -> int:
        """The number of special tokens before the second text."""
        return len(self.special.before) + len(self.special.between)

    @property
    def pad_id(self) -> int:
        tokenizer = self.spec.tokenizer
        configured = getattr(self.spec.config.get_text_config(), "pad_token_id", None)
        candidates = (configured, tokenizer.pretrained.pad_token_id, tokenizer.end_id)
        return next(each for each in candidates if isinstance(each, int) and 0 <= each < tokenizer.size)

    @property
    def shard_settings(self) -> ShardSettings:
        tokenizer, special = self.spec.tokenizer.fingerprint, str([self.special, self.pad_id])
        return {"tokenizer": tokenizer, "special tokens": special, "data.block_size": self.block_size}

    def pad_rows(self, rows: Sequence[list[int]], firsts: Sequence[int]) -> Arrays:
        tokens = padded(rows, self.block_size, self.pad_id, tokenizer_dtype(self.spec.tokenizer))
        return {"tokens": tokens, "lengths": lengths_of(rows), "firsts": np.array(firsts, "<i4")}

    def texts_of(self, block: Arrays) -> list[str]:
        texts = self.special.unwrap(block["tokens"][: int(block["lengths"])], int(block["firsts"]))
        return [self.spec.tokenizer.decode(ids.tolist()).strip() for ids in texts]

    @property
    def takes_token_types(self) -> bool:
        """The tokenizer must make `token_type_ids` too, or inference would give the model other inputs."""
        types = getattr(self.spec.config, "type_vocab_size", None) or 0
        input_names = self.spec.tokenizer.pretrained.model_input_names
        return 0 < max(self.special.types) < types and "token_type_ids" in input_names


@dataclass(frozen=True)
class HeadObjective(Objective):
    """An objective with its own output head, and one target in each block."""

    layout: RowLayout
    saved_settings: Settings  # stored in the trained model's config.json

    head_name: ClassVar[str]  # the suffix of such models' class names
    fills_blocks = False

    @classmethod
    def has_head(cls, spec: ModelSpec) -> bool:
        return any(name.endswith(cls.head_name) for name in spec.config.architectures or ())

    @classmethod
    def settings_from_head(cls, spec: ModelSpec) -> Settings:
        """Reads from config.json the `data` settings that a model with this head was trained with."""
        stored = getattr(spec.config, _CONFIG_ENTRY, None) or {}
        return {key: value for key, value in stored.items() if key in dotted.KEYS and key.startswith("data.")}

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = super().model_config(dropout)
        # A decoder uses the pad id to find the last token of a text.
        config.get_text_config().pad_token_id = self.layout.pad_id
        setattr(config, _CONFIG_ENTRY, {"data.block_size": self.block_size, **self.saved_settings})
        return config

    def check(self, model: PreTrainedModel) -> None:
        if getattr(model.config, "summary_type", None) == "last":
            raise InputError(
                f"a {type(model).__name__} needs its padding before the text, and lmstream puts it after",
                "set model.name to another kind of model, such as FacebookAI/roberta-base",
            )

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        """Sorts a training batch by length, so that its micro-batches need less padding."""
        return sort_by_length(blocks)[0] if seed_of else blocks

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        width, lengths = width_of(blocks, multiple), blocks["lengths"]
        inputs = {
            "input_ids": blocks["tokens"][:, :width],
            "attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64),
        }
        if self.layout.takes_token_types:
            lengths_and_firsts = zip(lengths, blocks["firsts"], strict=True)
            types = [self.layout.special.type_ids(*each)[:width] for each in lengths_and_firsts]
            inputs["token_type_ids"] = padded(types, width, 0, np.int64)
        return inputs

    def call_model(self, model: PreTrainedModel, inputs: Tensors) -> Any:
        return model(**{name: each for name, each in inputs.items() if name.endswith(("_ids", "_mask"))})

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.ones(len(blocks["tokens"]), np.int64)

    def worst_case_blocks(self, blocks: Arrays) -> Arrays:
        return {**blocks, "lengths": np.full_like(blocks["lengths"], self.block_size)}

    def truncate(self, blocks: Arrays, length: int) -> Arrays:
        tokens, after = blocks["tokens"][:, :length].copy(), self.layout.special.after
        if blocks["lengths"].max() > length and after:  # BART and T5 classify by the end token
            tokens[:, -1] = after[-1]
        return {**super().truncate(blocks, length), "tokens": tokens}


class HeadPresenter(Predictor):
    """A presenter whose prompts are whole records."""

    @abstractmethod
    def record_of(self, block: Arrays) -> dict[str, Any]:
        """Turns an evaluation block back into a record with its answer, for use as a prompt."""

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return []
        chosen = [block_at(blocks, row) for row in evenly_spaced(len(blocks["tokens"]), _PROMPTS)]
        return [json.dumps(self.record_of(block), ensure_ascii=False) for block in chosen]

    def predict_one(self, model: PreTrainedModel, example: Any) -> Prediction:
        def outputs(blocks: Arrays) -> Arrays:
            inputs = Device(model.device, "fp32").to_tensors(self.objective.collate(blocks))
            with torch.no_grad():
                results = self.objective.forward(model, LossFn(model).losses, inputs)
            return {name: each.cpu().numpy() for name, each in results.items()}

        prediction: Prediction = unless_bad(next(self.predict(model, [example], outputs, 0)))
        return prediction


def without_unused_token_types(spec: ModelSpec) -> ModelSpec:
    """Stops the exported tokenizer from making `token_type_ids` for a model that has only one token type."""
    has_one_type = getattr(spec.config, "type_vocab_size", None) == 1
    if not has_one_type or not max(SpecialTokens.of(spec.tokenizer.pretrained, pair=True).types):
        return spec
    stored = json.loads(spec.side_files.get("tokenizer_config.json", b"{}"))
    updated = stored | {"model_input_names": ["input_ids", "attention_mask"]}
    if updated == stored:
        return spec
    content = json.dumps(updated, indent=2, ensure_ascii=False).encode()
    return replace(spec, side_files=spec.side_files | {"tokenizer_config.json": content})
