"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from lmstream.cluster.device import Tensors
from lmstream.corpus.texts import Text
from lmstream.errors import InputError
from lmstream.model.head import Head, choose_head
from lmstream.stream.portable import MadeWith
from lmstream.stream.shard import Arrays, Shard
from lmstream.tasks.joining import join_and_cut
from lmstream.tasks.task import Task

_PROMPTS = 2
_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Causal(Task):
    short_texts: str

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

    def check(self, model: Any) -> None:
        # transformers loads BERT as a causal model without complaint, and it then reads its own answers.
        inputs = [torch.tensor([[1, 2, last]], device=model.device) for last in (3, 4)]
        with torch.no_grad():
            one, other = (model(input_ids=ids, use_cache=False).logits[0, 0] for ids in inputs)
        if (one - other).norm() > 1e-4 * one.norm():
            raise InputError(
                f"{self.blueprint.name} is not a causal model: it sees the tokens that it should predict",
                "set model.name to a model that generates text, such as openai-community/gpt2",
            )

    def head(self, model: Any, fast: bool) -> Head:
        return choose_head(model, fast, shifted=True)

    def inputs(self, blocks: Arrays) -> Arrays:
        tokens = blocks["tokens"]
        places = np.arange(tokens.size).reshape(tokens.shape)[:, :-1].ravel()
        return {"tokens": tokens, "places": places, "targets": tokens.ravel()[places + 1]}

    def outputs(self, model: Any, head: Head, inputs: Tensors) -> Tensors:
        return {
            "loss": head.losses(
                inputs["places"], inputs["targets"], input_ids=inputs["tokens"], use_cache=False
            )
        }

    def targets(self, blocks: Arrays) -> NDArray[np.int64]:
        number, length = blocks["tokens"].shape
        return np.full(number, length - 1)

    def target_bytes(self, blocks: Arrays) -> int:
        return self.blueprint.tokenizer.count_bytes(blocks["tokens"][:, 1:].ravel().tolist())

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
        tokenizer, positions = self.blueprint.tokenizer, self.blueprint.positions
        ids = context = tokenizer.encode_prompt(prompt)
        if positions:
            context = ids[-max(positions - tokens, positions // 2) :]
            tokens = min(tokens, positions - len(context))
        inputs = torch.tensor([context], device=model.device)
        generated = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=tokens,
            do_sample=True,
            temperature=0.8,
            top_k=50,
            eos_token_id=tokenizer.end_id,
            pad_token_id=tokenizer.end_id,
        )[0, len(context) :].tolist()
        before = tokenizer.decode(ids, special=False)
        return prompt + tokenizer.decode(ids + generated, special=False)[len(before) :]
