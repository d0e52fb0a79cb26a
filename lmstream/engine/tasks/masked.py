"""Masked language modelling for BERT-style encoders."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.base.errors import InputError
from lmstream.base.formats import SeedTag
from lmstream.data.order import random_keys
from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.records import Text
from lmstream.engine.device.device import Tensors
from lmstream.engine.model.loss import NO_TARGET, LossFn, TokenLosses, choose_loss_fn
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.encoder import TextEncoder
from lmstream.engine.tasks.objective import Objective
from lmstream.engine.tasks.packing import join_and_cut
from lmstream.engine.tasks.presenter import Presenter
from lmstream.engine.tasks.task import Task, TaskKind

# Shares of the chosen tokens that become the mask or a random token (Devlin et al. 2019). The rest stay.
_MASK_SHARE, _RANDOM_SHARE = 0.8, 0.1
_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class MaskedEncoder(TextEncoder):
    """Joins texts, and puts the tokenizer's special tokens around each block."""

    task_name = "masked"

    def __post_init__(self) -> None:
        if self.spec.tokenizer.pretrained.mask_token_id is None:
            raise InputError(
                f"the tokenizer of {self.spec.name} has no mask token",
                "use task=causal, or set model.name to a masked model such as FacebookAI/roberta-base",
            )
        if self.text_width < 1:
            raise InputError(
                f"data.block_size={self.block_size} leaves no room beside the special tokens", "raise it"
            )

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, (before, after) = self.spec.tokenizer, self.prefix_and_suffix
        separator = after[-1] if after else tokenizer.end_id
        shard = join_and_cut(texts, tokenizer, self.text_width, self.short_texts, [], separator)
        rows = shard.arrays["tokens"]
        first, last = (np.tile(np.array(ids, rows.dtype), (len(rows), 1)) for ids in (before, after))
        arrays = {"tokens": np.hstack([first, rows, last])}
        return replace(shard, arrays=arrays, index=shard.index.moved_right(len(before)))

    @property
    def text_columns(self) -> slice:
        before, after = self.prefix_and_suffix
        return slice(len(before), self.block_size - len(after))

    @property
    def text_width(self) -> int:
        return self.block_size - sum(map(len, self.prefix_and_suffix))

    @cached_property
    def prefix_and_suffix(self) -> tuple[list[int], list[int]]:
        """The ids before and after a text. Unlike `SpecialTokens`, only those declared as special."""
        pretrained = self.spec.tokenizer.pretrained
        ids = pretrained(pretrained.mask_token)["input_ids"]
        index, special = ids.index(pretrained.mask_token_id), pretrained.all_special_ids
        before, after = ids[:index], ids[index + 1 :]
        return [each for each in before if each in special], [each for each in after if each in special]


@dataclass(frozen=True)
class MaskedObjective(Objective):
    """Trains a model to predict a share `rate` of each block's tokens, chosen anew each time."""

    rate: float

    auto_class = transformers.AutoModelForMaskedLM

    def build_loss_fn(self, model: PreTrainedModel, fast: bool) -> LossFn:
        return choose_loss_fn(model, fast, shifted=False)

    def augment(self, blocks: Arrays, seed_of: Callable[[int], int] | None = None) -> Arrays:
        tokens = blocks["tokens"]
        seeds = [seed_of(row) if seed_of else zlib.crc32(ids.tobytes()) for row, ids in enumerate(tokens)]
        keys = np.array([random_keys(3 * tokens.shape[1], SeedTag.MASKS, seed) for seed in seeds], np.uint64)
        rank, action, swap = keys.reshape(len(tokens), 3, tokens.shape[1]).transpose(1, 0, 2) / 2.0**64
        ordinary = ~np.isin(tokens, self.spec.tokenizer.pretrained.all_special_ids)
        # Choose an exact count, at least 1: independent draws could leave a short block with no target.
        count = np.maximum(1, np.round(self.rate * ordinary.sum(axis=1, keepdims=True)))
        chosen = ordinary & (np.where(ordinary, rank, 2).argsort(axis=1).argsort(axis=1) < count)
        random_ids = self._ordinary_ids[(swap * (len(self._ordinary_ids) - 1)).astype(int)]
        input_ids = np.where(chosen & (action < _MASK_SHARE + _RANDOM_SHARE), random_ids, tokens)
        input_ids[chosen & (action < _MASK_SHARE)] = self.spec.tokenizer.pretrained.mask_token_id
        return {"tokens": tokens, "shown": input_ids, "chosen": chosen}

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        indices = np.flatnonzero(blocks["chosen"])
        return {"shown": blocks["shown"], "indices": indices, "targets": blocks["tokens"].ravel()[indices]}

    def forward(self, model: PreTrainedModel, token_losses: TokenLosses, inputs: Tensors) -> Tensors:
        return {"loss": token_losses(inputs["indices"], inputs["targets"], input_ids=inputs["shown"])}

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray(blocks["chosen"].sum(axis=1))

    def target_bytes(self, blocks: Arrays) -> int:
        return self.spec.tokenizer.count_bytes(blocks["tokens"][blocks["chosen"]].tolist())

    def token_targets(self, blocks: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        return blocks["shown"], np.where(blocks["chosen"], blocks["tokens"].astype(int), NO_TARGET)

    def model_inputs(self, blocks: Arrays) -> Arrays:
        input_ids, labels = self.token_targets(blocks)
        return {"input_ids": input_ids, "labels": labels}

    @cached_property
    def _ordinary_ids(self) -> NDArray[np.int64]:
        tokenizer = self.spec.tokenizer
        return np.setdiff1d(np.arange(tokenizer.size), tokenizer.pretrained.all_special_ids)


class MaskedPresenter(Presenter):
    """Shows the model's guess for each masked token."""

    encoder: MaskedEncoder

    def prompts(self, blocks: Arrays | None) -> list[str]:
        return [""] if blocks is None else self.text_prompts(blocks, _PROMPT_TOKENS)

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        """Fills in the prompt's masks, or masks some tokens itself and shows the truth of wrong guesses."""
        tokenizer, mask = self.spec.tokenizer, self.spec.tokenizer.pretrained.mask_token_id
        before, after = self.encoder.prefix_and_suffix
        ids = tokenizer.pretrained(prompt, add_special_tokens=False)["input_ids"][: self.encoder.text_width]
        truth = np.array([*before, *(ids or [mask]), *after])
        masked = truth == mask
        if not masked.any():
            masked = self.objective.augment({"tokens": truth[None]})["chosen"][0]
        input_ids = torch.tensor(np.where(masked, mask, truth)[None], device=model.device)
        guesses = model(input_ids=input_ids).logits[0, :, : tokenizer.size].argmax(-1).tolist()
        text, start = "", len(before)
        for index in [*np.flatnonzero(masked).tolist(), len(truth) - len(after)]:
            text += tokenizer.decode(truth[:index].tolist())[len(tokenizer.decode(truth[:start].tolist())) :]
            if index < len(truth) - len(after):
                words = dict.fromkeys(each for each in (guesses[index], int(truth[index])) if each != mask)
                text += f" [{' ≠ '.join(tokenizer.decode([each]).strip() for each in words)}]"
            start = index + 1
        return text.strip()


def masked_task(spec: ModelSpec, block_size: int, short_texts: str, rate: float) -> Task:
    encoder = MaskedEncoder(spec, block_size, short_texts)
    objective = MaskedObjective(spec, block_size, rate)
    return Task(encoder, objective, MaskedPresenter(encoder, objective))


MASKED = TaskKind(
    lambda spec, block_size, data: masked_task(spec, block_size, data.short_texts, data.mask_rate),
    MaskedObjective,
)
