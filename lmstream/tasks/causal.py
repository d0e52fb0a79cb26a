"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch.nn import functional

from lmstream.cluster.device import Tensors
from lmstream.corpus.texts import Text
from lmstream.errors import InputError
from lmstream.model.blueprint import Blueprint
from lmstream.stream.counts import EMPTY, Counts
from lmstream.stream.shard import Arrays, Shard, Source

_NO_TARGET = -100
_PROMPTS = 2
_PROMPT_TOKENS = 12


@dataclass(frozen=True)
class Causal:
    blueprint: Blueprint
    block_size: int
    short_texts: str

    @property
    def auto_class(self) -> Any:
        return transformers.AutoModelForCausalLM

    @property
    def identity(self) -> str:
        return f"causal {self.blueprint.tokenizer.identity} {self.block_size} {self.short_texts}"

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, counts = self.blueprint.tokenizer, Counts()
        parts: list[Any] = [[]]
        extents: dict[str, tuple[int, int]] = {}
        for text, ids in zip(texts, tokenizer.encode(texts), strict=True):
            size, whole = len(text.content.encode()), text.begins and text.ends
            if whole and not len(ids):
                counts.reject(EMPTY, size)
            elif whole and len(ids) < self.block_size and self.short_texts == "reject":
                counts.reject_short(size, len(ids))
            else:
                framed: list[Any] = [
                    tokenizer.opening if text.begins else [],
                    ids,
                    [tokenizer.end_id] if text.ends else [],
                ]
                first = extents.get(text.file, (counts.tokens,))[0]
                parts += framed
                counts.texts += text.begins
                counts.text_bytes += size
                counts.tokens += sum(map(len, framed))
                extents[text.file] = (first, counts.tokens)
        counts.blocks, counts.leftover_tokens = divmod(counts.tokens, self.block_size)
        joined = np.concatenate(parts, dtype="<u2" if tokenizer.size <= 2**16 else "<u4", casting="unsafe")
        tokens = joined[: counts.blocks * self.block_size].reshape(-1, self.block_size)
        sources: list[Source] = [
            (file, first // self.block_size, min(counts.blocks, -(-after // self.block_size)))
            for file, (first, after) in extents.items()
        ]
        return Shard({"tokens": tokens}, sources, counts)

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

    def losses(self, model: Any, blocks: Tensors) -> torch.Tensor:
        tokens = blocks["tokens"]
        logits = model(input_ids=tokens, use_cache=False).logits
        # Shifting the targets spares a copy of the logits, the largest tensor of the step.
        targets = functional.pad(tokens[:, 1:], (0, 1), value=_NO_TARGET)
        losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(tokens).sum(dim=1)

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
