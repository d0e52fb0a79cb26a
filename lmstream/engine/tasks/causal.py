"""Causal language modelling: texts joined and cut into blocks, each token predicting the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.encoder import TextEncoder
from lmstream.engine.tasks.generation import generate
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.packing import join_and_cut
from lmstream.engine.tasks.presenter import Presenter
from lmstream.engine.tasks.task import Task, TaskKind

_PROMPT_TOKENS = 12


class CausalEncoder(TextEncoder):
    """Joins texts with the tokenizer's opening and end tokens."""

    task_name = "causal"

    def encode(self, texts: Sequence[Text]) -> Shard:
        tokenizer, width = self.spec.tokenizer, self.block_size
        return join_and_cut(texts, tokenizer, width, self.short_texts, tokenizer.opening, tokenizer.end_id)


class CausalPresenter(Presenter):
    """Continues a prompt as running text."""

    objective: NextTokenObjective

    def prompts(self, blocks: Arrays | None) -> list[str]:
        length = min(_PROMPT_TOKENS, self.encoder.block_size // 2)
        return [""] if blocks is None else self.text_prompts(blocks, length)

    def sample(self, model: PreTrainedModel, prompt: str, tokens: int) -> str:
        tokenizer = self.spec.tokenizer
        ids = tokenizer.encode_prompt(prompt)
        generated = generate(model, ids, tokens, self.spec.positions, [tokenizer.end_id], self.sampling)
        before = tokenizer.decode(ids, special=False)
        return prompt + tokenizer.decode(ids + generated, special=False)[len(before) :]

    def describe_block(self, block: Arrays) -> dict[str, Any]:
        starts = np.flatnonzero(self.objective.begins({"tokens": block["tokens"][None]}))
        return {"starts": starts.tolist()} if self.objective.isolated else {}


def causal_task(spec: ModelSpec, block_size: int, short_texts: str, isolated: bool = False) -> Task:
    encoder = CausalEncoder(spec, block_size, short_texts)
    objective = NextTokenObjective(spec, block_size, isolated)
    return Task(encoder, objective, CausalPresenter(encoder, objective))


CAUSAL = TaskKind(
    lambda spec, block_size, data: causal_task(spec, block_size, data.short_texts, data.isolate_texts),
    NextTokenObjective,
)
