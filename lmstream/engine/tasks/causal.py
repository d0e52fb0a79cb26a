"""Causal language modelling: texts joined or packed into blocks, each token predicting the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lmstream.base.config.checks import packs_whole
from lmstream.base.config.schema import DataSettings
from lmstream.data.shard import Arrays, Shard
from lmstream.data.texts.records import Text
from lmstream.engine.model.side_files import with_stop_ids
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.model.types import PreTrainedModel
from lmstream.engine.tasks.encoder import TextEncoder
from lmstream.engine.tasks.fim import FimFormat, Rearranger
from lmstream.engine.tasks.generation import generate
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.packing import join_and_cut
from lmstream.engine.tasks.presenter import Presenter
from lmstream.engine.tasks.task import Task
from lmstream.engine.tasks.whole_texts import WholeTextEncoder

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
        starts = np.flatnonzero(self.objective.begins({name: each[None] for name, each in block.items()}))
        return {"starts": starts.tolist()} if self.objective.isolated else {}


def causal_task(spec: ModelSpec, block_size: int, short_texts: str, isolated: bool = False) -> Task:
    encoder = CausalEncoder(spec, block_size, short_texts)
    objective = NextTokenObjective(spec, block_size, isolated)
    return Task(encoder, objective, CausalPresenter(encoder, objective))


def whole_texts_task(spec: ModelSpec, block_size: int, fim: float = 0.0, template: str | None = None) -> Task:
    rearranger = None
    if fim:
        rearranger = Rearranger(FimFormat(spec.tokenizer, template or ""), fim, block_size)
        rearranger.check()
        stop_ids = [spec.tokenizer.end_id, rearranger.format.end_id]
        spec = replace(spec, side_files=with_stop_ids(spec.side_files, spec.config, stop_ids))
    encoder = WholeTextEncoder(spec, block_size, rearranger=rearranger)
    objective = NextTokenObjective(spec, block_size, isolated=True)
    return Task(encoder, objective, CausalPresenter(encoder, objective))


def documents_task(spec: ModelSpec, block_size: int, data: DataSettings) -> Task:
    if packs_whole(data):
        return whole_texts_task(spec, block_size, data.fim, data.template)
    return causal_task(spec, block_size, data.short_texts, data.isolate_texts)
