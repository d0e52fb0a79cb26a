"""The objective of causal and chat: each token that carries loss is predicted from those before it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.base.errors import InputError
from lmstream.data.shard import Arrays
from lmstream.engine.device.device import Tensors
from lmstream.engine.model.loss import NO_TARGET, LossFn, TokenLosses, choose_loss_fn
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.chat_sentinels import check_loss_mask
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.isolation import isolating, positions_from
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.packing import width_of

CONTINUES_TEXT = "lmstream_continues_text"  # a config.json entry that marks a model as not a chat model


@dataclass(frozen=True)
class NextTokenObjective(Objective):
    """Trains a decoder on running text, on blocks that mark their targets as "learned", or on both."""

    isolated: bool  # no text attends to another in its block
    template: ChatTemplate | None = None  # set if the model is to chat
    joins_running_text: bool = False  # only the texts of marked blocks are isolated

    auto_class = transformers.AutoModelForCausalLM
    may_train_new_head = False
    predicts_next = True

    def model_config(self, dropout: float | None = None) -> transformers.PreTrainedConfig:
        config = super().model_config(dropout)
        if self.template:
            vars(config).pop(CONTINUES_TEXT, None)
        elif self.spec.tokenizer.pretrained.chat_template:  # or the export would look like a chat model
            setattr(config, CONTINUES_TEXT, True)
        return config

    def check(self, model: PreTrainedModel) -> None:
        _check_causal(model, self.spec.name)
        if self.template:
            check_loss_mask(self.template, self.spec)

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        loss_fn = choose_loss_fn(model, fast, shifted=True)
        return isolating(loss_fn, self.block_size) if self.isolated else loss_fn

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.template.end_ids if self.template else (self.spec.tokenizer.end_id,)

    @property
    def template_ids(self) -> list[int]:
        return self.template.added_token_ids() if self.template else []

    def begins(self, blocks: Arrays) -> NDArray[np.bool_]:
        """Marks the tokens that have no context to attend to, if the objective is isolated."""
        if "begins" not in blocks:
            return self._begins_of_running_text(blocks["tokens"])
        if "running" not in blocks:
            return blocks["begins"]
        found = self._begins_of_running_text(blocks["tokens"])
        return np.where(blocks["running"][:, None], found, blocks["begins"])

    def _begins_of_running_text(self, tokens: NDArray[Any]) -> NDArray[np.bool_]:
        begins, tokenizer = np.zeros(tokens.shape, bool), self.spec.tokenizer
        begins[:, 0] = True
        if self.isolated and not self.joins_running_text:
            ends = tokens == tokenizer.end_id
            # Where one token both ends a text and opens the next, a text begins at the second of two.
            begins[:, 1:] = ends[:, :-1] & (ends[:, 1:] | (tokenizer.opening != [tokenizer.end_id]))
        return begins

    def learned(self, blocks: Arrays) -> NDArray[np.bool_]:
        """Marks the tokens that are predicted."""
        if "learned" not in blocks:
            return ~self.begins(blocks)
        return blocks["learned"] & ~self.begins(blocks) if "running" in blocks else blocks["learned"]

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        width = width_of(blocks, multiple) if "lengths" in blocks else None
        tokens, learned = blocks["tokens"][:, :width], self.learned(blocks)[:, :width]
        inputs = {"tokens": tokens, "indices": np.flatnonzero(learned) - 1, "targets": tokens[learned]}
        if self.isolated:
            inputs["positions"] = positions_from(self.begins(blocks)[:, :width])
        return inputs

    def forward(self, model: PreTrainedModel, token_losses: TokenLosses, inputs: Tensors) -> Tensors:
        positions = {"position_ids": inputs["positions"]} if self.isolated else {}
        arguments = {"input_ids": inputs["tokens"], **positions, "use_cache": False}
        return {"loss": token_losses(inputs["indices"], inputs["targets"], **arguments)}

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray(self.learned(blocks).sum(axis=1))

    def target_bytes(self, blocks: Arrays) -> int:
        return self.spec.tokenizer.count_bytes(blocks["tokens"][self.learned(blocks)].tolist())

    def worst_case_blocks(self, blocks: Arrays) -> Arrays:
        if "learned" not in blocks:
            return blocks
        lengths = np.full_like(blocks["lengths"], self.block_size)
        return {**blocks, "lengths": lengths, "learned": ~blocks["begins"]}

    def model_inputs(self, blocks: Arrays) -> Arrays:
        if not self.isolated and "learned" not in blocks:
            return {"input_ids": blocks["tokens"], "labels": blocks["tokens"]}
        inputs = self.collate(blocks)
        tokens = inputs["tokens"].astype(np.int64)
        labels = np.where(self.learned(blocks)[:, : tokens.shape[1]], tokens, NO_TARGET)
        positions = {"position_ids": inputs["positions"]} if self.isolated else {}
        return {"input_ids": tokens, **positions, "labels": labels}


def _check_causal(model: PreTrainedModel, name: str) -> None:
    # transformers loads BERT as a causal model without complaint, though it attends to later tokens.
    inputs = [torch.tensor([[1, 2, last]], device=model.device) for last in (3, 4)]
    with torch.no_grad():
        one, other = (model(input_ids=ids, use_cache=False).logits[0, 0] for ids in inputs)
    if (one - other).norm() > 1e-4 * one.norm():
        raise InputError(
            f"{name} is not a causal model: it sees the tokens that it should predict",
            "set model.name to a model that generates text, such as openai-community/gpt2",
        )
