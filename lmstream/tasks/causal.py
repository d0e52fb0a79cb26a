"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.corpus.records import Text
from lmstream.data.portable import MadeWith
from lmstream.data.shard import Arrays, Shard
from lmstream.device.device import Tensors
from lmstream.errors import InputError
from lmstream.model.loss import Head, choose_head
from lmstream.tasks.generation import generate
from lmstream.tasks.isolation import positions_from, separating
from lmstream.tasks.packing import join_and_cut
from lmstream.tasks.task import Task

CONTINUES_TEXT = "lmstream_continues_text"  # an entry of a model's config.json

_PROMPTS = 2
_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Causal(Task):
    short_texts: str
    isolated: bool = False  # no text attends to another in its block

    auto_class = transformers.AutoModelForCausalLM
    may_train_new_head = False

    @property
    def identity(self) -> str:
        return f"causal {self.blueprint.tokenizer.identity} {self.block_size} {self.short_texts}"

    @property
    def made_with(self) -> MadeWith:
        return {
            "task": "causal",
            "tokenizer": self.blueprint.tokenizer.fingerprint,
            "data.block_size": self.block_size,
        }

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer = self.blueprint.tokenizer
        return join_and_cut(
            texts, tokenizer, self.block_size, self.short_texts, tokenizer.opening, tokenizer.end_id
        )

    def model_config(self, dropout: float | None = None) -> Any:
        config = super().model_config(dropout)
        if self.blueprint.tokenizer.pretrained.chat_template:  # or its export would pass for a chat model
            setattr(config, CONTINUES_TEXT, True)
        return config

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return (self.blueprint.tokenizer.end_id,)

    def check(self, model: Any) -> None:
        check_causal(model, self.blueprint.name)

    def head(self, model: Any, fast: bool) -> Head:
        head = choose_head(model, fast, shifted=True)
        return separating(head) if self.isolated else head

    def inputs(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        tokens, begins = blocks["tokens"], self._begins(blocks["tokens"])
        inputs = {"tokens": tokens, "places": np.flatnonzero(~begins) - 1, "targets": tokens[~begins]}
        return inputs | ({"positions": positions_from(begins)} if self.isolated else {})

    def outputs(self, model: Any, head: Head, inputs: Tensors) -> Tensors:
        given = {"input_ids": inputs["tokens"]} | (
            {"position_ids": inputs["positions"]} if self.isolated else {}
        )
        return {"loss": head.losses(inputs["places"], inputs["targets"], **given, use_cache=False)}

    def targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray((~self._begins(blocks["tokens"])).sum(axis=1))

    def target_bytes(self, blocks: Arrays) -> int:
        tokens = blocks["tokens"]
        return self.blueprint.tokenizer.count_bytes(tokens[~self._begins(tokens)].tolist())

    def notes(self, block: Arrays) -> dict[str, Any]:
        return (
            {"starts": np.flatnonzero(self._begins(block["tokens"][None])).tolist()} if self.isolated else {}
        )

    def prompts(self, blocks: Arrays | None) -> list[str]:
        if blocks is None:
            return [""]
        tokens = blocks["tokens"][:, : min(_PROMPT_TOKENS, self.block_size // 2)]
        chosen = tokens[:: -(-len(tokens) // _PROMPTS)]
        # A block may begin or end inside a character.
        return [
            self.blueprint.tokenizer.decode(ids.tolist(), special=False).strip("\ufffd") for ids in chosen
        ]

    def sample(self, model: Any, prompt: str, tokens: int) -> str:
        tokenizer = self.blueprint.tokenizer
        ids = tokenizer.encode_prompt(prompt)
        generated = generate(model, ids, tokens, self.blueprint.positions, [tokenizer.end_id])
        before = tokenizer.decode(ids, special=False)
        return prompt + tokenizer.decode(ids + generated, special=False)[len(before) :]

    def _begins(self, tokens: NDArray[Any]) -> NDArray[np.bool_]:
        """The tokens that see nothing before them, and so are not predicted."""
        begins, tokenizer = np.zeros(tokens.shape, bool), self.blueprint.tokenizer
        begins[:, 0] = True
        if self.isolated:
            ends = tokens == tokenizer.end_id
            # Where one token both ends a text and opens the next, a text begins at the second of two.
            begins[:, 1:] = ends[:, :-1] & (ends[:, 1:] | (tokenizer.opening != [tokenizer.end_id]))
        return begins


def check_causal(model: Any, name: str) -> None:
    # transformers loads BERT as a causal model without complaint, and it then reads its own answers.
    inputs = [torch.tensor([[1, 2, last]], device=model.device) for last in (3, 4)]
    with torch.no_grad():
        one, other = (model(input_ids=ids, use_cache=False).logits[0, 0] for ids in inputs)
    if (one - other).norm() > 1e-4 * one.norm():
        raise InputError(
            f"{name} is not a causal model: it sees the tokens that it should predict",
            "set model.name to a model that generates text, such as openai-community/gpt2",
        )
