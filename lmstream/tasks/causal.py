"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.config.schema import DataSettings
from lmstream.corpus.records import Text
from lmstream.data.portable import ShardSettings
from lmstream.data.shard import Arrays, Shard
from lmstream.device.device import Tensors
from lmstream.errors import InputError
from lmstream.model.loss import NO_TARGET, LossFn, choose_loss_fn
from lmstream.model.spec import ModelSpec
from lmstream.model.types import PreTrainedModel
from lmstream.tasks.generation import generate
from lmstream.tasks.isolation import isolating, positions_from
from lmstream.tasks.packing import join_and_cut
from lmstream.tasks.task import Task, text_prompts

CONTINUES_TEXT = "lmstream_continues_text"  # a config.json entry that marks a model as not a chat model

_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class CausalTask(Task):
    """Trains a decoder to predict the next token of running text."""

    short_texts: str
    isolated: bool = False  # no text attends to another in its block

    auto_class = transformers.AutoModelForCausalLM
    may_train_new_head = False

    @classmethod
    def from_settings(cls, spec: ModelSpec, block_size: int, data: DataSettings) -> Self:
        return cls(spec, block_size, data.short_texts, data.isolate_texts)

    @property
    def cache_key(self) -> str:
        return f"causal {self.spec.tokenizer.cache_key} {self.block_size} {self.short_texts}"

    @property
    def shard_settings(self) -> ShardSettings:
        tokenizer = self.spec.tokenizer.fingerprint
        return {"task": "causal", "tokenizer": tokenizer, "data.block_size": self.block_size}

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, width = self.spec.tokenizer, self.block_size
        return join_and_cut(texts, tokenizer, width, self.short_texts, tokenizer.opening, tokenizer.end_id)

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = super().model_config(dropout)
        if self.spec.tokenizer.pretrained.chat_template:  # or the export would look like a chat model
            setattr(config, CONTINUES_TEXT, True)
        return config

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (self.spec.tokenizer.end_id,)

    def check(self, model: PreTrainedModel) -> None:
        check_causal(model, self.spec.name)

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        loss_fn = choose_loss_fn(model, fast, shifted=True)
        return isolating(loss_fn, self.block_size) if self.isolated else loss_fn

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        tokens, begins = blocks["tokens"], self._start_mask(blocks["tokens"])
        inputs = {"tokens": tokens, "indices": np.flatnonzero(~begins) - 1, "targets": tokens[~begins]}
        return inputs | ({"positions": positions_from(begins)} if self.isolated else {})

    def model_inputs(self, blocks: Arrays) -> Arrays:
        if not self.isolated:
            return super().model_inputs(blocks)
        tokens, begins = blocks["tokens"], self._start_mask(blocks["tokens"])
        labels = np.where(begins, NO_TARGET, tokens.astype(np.int64))
        return {"input_ids": tokens, "position_ids": positions_from(begins), "labels": labels}

    def forward(self, model: PreTrainedModel, loss_fn: LossFn, inputs: Tensors) -> Tensors:
        return {"loss": loss_fn.losses(inputs["indices"], inputs["targets"], **causal_model_inputs(inputs))}

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray((~self._start_mask(blocks["tokens"])).sum(axis=1))

    def target_bytes(self, blocks: Arrays) -> int:
        tokens = blocks["tokens"]
        return self.spec.tokenizer.count_bytes(tokens[~self._start_mask(tokens)].tolist())

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        starts = np.flatnonzero(self._start_mask(block["tokens"][None]))
        return {"starts": starts.tolist()} if self.isolated else {}

    def prompts(self, blocks: Arrays | None) -> list[str]:
        length = min(_PROMPT_TOKENS, self.block_size // 2)
        return [""] if blocks is None else text_prompts(self.spec, blocks, length)

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        tokenizer = self.spec.tokenizer
        ids = tokenizer.encode_prompt(prompt)
        generated = generate(model, ids, tokens, self.spec.positions, [tokenizer.end_id], self.sampling)
        before = tokenizer.decode(ids, special=False)
        return prompt + tokenizer.decode(ids + generated, special=False)[len(before) :]

    def _start_mask(self, tokens: NDArray[Any]) -> NDArray[np.bool_]:
        """Marks the tokens that have no context to attend to, and so are not predicted."""
        begins, tokenizer = np.zeros(tokens.shape, bool), self.spec.tokenizer
        begins[:, 0] = True
        if self.isolated:
            ends = tokens == tokenizer.end_id
            # Where one token both ends a text and opens the next, a text begins at the second of two.
            begins[:, 1:] = ends[:, :-1] & (ends[:, 1:] | (tokenizer.opening != [tokenizer.end_id]))
        return begins


def causal_model_inputs(inputs: Tensors) -> dict[str, Any]:
    positions = {"position_ids": inputs["positions"]} if "positions" in inputs else {}
    return {"input_ids": inputs["tokens"], **positions, "use_cache": False}


def check_causal(model: PreTrainedModel, name: str) -> None:
    # transformers loads BERT as a causal model without complaint, though it attends to later tokens.
    inputs = [torch.tensor([[1, 2, last]], device=model.device) for last in (3, 4)]
    with torch.no_grad():
        one, other = (model(input_ids=ids, use_cache=False).logits[0, 0] for ids in inputs)
    if (one - other).norm() > 1e-4 * one.norm():
        raise InputError(
            f"{name} is not a causal model: it sees the tokens that it should predict",
            "set model.name to a model that generates text, such as openai-community/gpt2",
        )
