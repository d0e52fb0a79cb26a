"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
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
from lmstream.stream.counts import EMPTY, SHORT, Counts
from lmstream.stream.portable import MadeWith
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

    @property
    def made_with(self) -> MadeWith:
        return {
            "task": "causal",
            "tokenizer": self.blueprint.tokenizer.fingerprint,
            "data.block_size": self.block_size,
        }

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, counts = self.blueprint.tokenizer, Counts()
        ids, lengths = tokenizer.encode(texts)
        begins, ends = (
            np.array([text.begins for text in texts], bool),
            np.array([text.ends for text in texts], bool),
        )
        sizes = np.array(
            [len(text.content if text.content.isascii() else text.content.encode()) for text in texts], int
        )
        empty = begins & ends & (lengths == 0)
        short = begins & ends & ~empty & (lengths < self.block_size) & (self.short_texts == "reject")
        kept = ~(empty | short)
        for reason, which in ((SHORT, short), (EMPTY, empty)):
            counts.reject(reason, int(which.sum()), int(sizes[which].sum()))
        counts.measure(lengths[~empty], begins[~empty], short[~empty])
        ids = ids.astype("<u2" if tokenizer.size <= 2**16 else "<u4")
        ids = ids if kept.all() else ids[np.repeat(kept, lengths)]
        joined, framed = self._framed(ids, lengths[kept], begins[kept], ends[kept])
        counts.texts, counts.later_parts = int((kept & begins).sum()), int((kept & ~begins).sum())
        counts.text_bytes, counts.tokens = int(sizes[kept].sum()), len(joined)
        counts.blocks, counts.leftover_tokens = divmod(counts.tokens, self.block_size)
        tokens = joined[: counts.blocks * self.block_size].reshape(-1, self.block_size)
        files = [text.file for text in compress(texts, kept)]
        return Shard({"tokens": tokens}, self._sources(files, framed, counts.blocks), counts)

    def _framed(
        self, ids: NDArray[Any], lengths: NDArray[Any], begins: NDArray[Any], ends: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """With each text's special tokens; and the texts' lengths then."""
        tokenizer, afters = self.blueprint.tokenizer, np.cumsum(lengths)
        opened = begins & bool(tokenizer.opening)
        # At one place, the end of a text goes in before the beginning of the next.
        places = np.concatenate([afters[ends], (afters - lengths)[opened]])
        marks = [tokenizer.end_id] * int(ends.sum()) + tokenizer.opening * int(opened.sum())
        return np.insert(ids, places, marks) if marks else ids, lengths + ends + opened

    def _sources(self, files: list[str], lengths: NDArray[Any], blocks: int) -> list[Source]:
        sources, first = [], 0
        for file, after in dict(zip(files, np.cumsum(lengths).tolist(), strict=True)).items():
            sources.append((file, first // self.block_size, min(blocks, -(-after // self.block_size))))
            first = after
        return sources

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
