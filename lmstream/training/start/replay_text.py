"""The two kinds of text that data.replay can be: running text, and conversations."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from lmstream.data.shard import Arrays
from lmstream.data.texts.records import Text
from lmstream.engine.engine import Engine, OnFraction
from lmstream.engine.model.layers import hidden_size
from lmstream.engine.tasks.chat_template import ChatTemplate
from lmstream.engine.tasks.packing import pack_records, tokenizer_dtype
from lmstream.engine.tasks.self_chat import Turns, opening_length, worth_learning, write_conversations
from lmstream.training.start.chat_probe import template_of

_STAGE_TOKENS = {"cpu": 1 << 16, "gpu": 1 << 19}
_GROWTH = 1 / 4
_TEXT_LENGTH, _TEXT_ROWS, _TEXT_TOKENS_AT_ONCE = 512, 64, 1 << 14
_FIRST_LENGTH, _LATER_LENGTH = 256, 1024  # a start waits for the first stage
_LEAST_SHARE_OF_TURNS = 3 / 4  # of those lengths, however long a system prompt the template adds
_EARLY_GROWTH = 3
_CPU_TOKENS_AT_ONCE = 1 << 12
_LEAST_ROWS, _MOST_ROWS = 16, 512
_CACHE_SHARE = 1 / 4  # of a GPU's memory, for the keys and values of the rows that are written at once


@dataclass
class ReplayText(ABC):
    """How `base` writes one stage of a pool, and how that becomes blocks for `run`."""

    base: Engine
    run: Engine
    is_first: bool

    # How often a stage is gone through. Writing a token costs several times as much as training on it.
    turns: ClassVar[int]

    @property
    @abstractmethod
    def length(self) -> int:
        """The tokens that are written for each row."""

    @property
    @abstractmethod
    def rows(self) -> int:
        """How many rows are written at once."""

    @abstractmethod
    def stage_tokens(self, pooled: int, needed: float | None) -> int:
        """The size of the stage after `pooled` tokens. The run will replay `needed`, if that is known."""

    @abstractmethod
    def write(self, rows: int, seed: int, show: OnFraction) -> list[Turns]:
        """Returns the rows that are worth keeping. A row of running text is one turn."""

    @abstractmethod
    def translated(self, rows: list[Turns]) -> list[Turns]:
        """Returns the rows in the run's vocabulary, where that is not the base model's."""

    @abstractmethod
    def blocks(self, rows: Sequence[Turns], tokens: int) -> Arrays:
        """Makes the blocks of a stage that is to have about so many tokens."""

    def rounded(self, tokens: int) -> int:
        """The tokens that the rows must have for `blocks`."""
        return tokens

    @property
    def _usual_tokens(self) -> int:
        return _STAGE_TOKENS["cpu" if self.run.device.is_cpu else "gpu"]


class RunningText(ReplayText):
    """What the model writes without a prompt, joined and cut into full blocks."""

    turns = 8

    @property
    def length(self) -> int:
        return min(_TEXT_LENGTH, self.base.task.block_size)

    @property
    def rows(self) -> int:
        return min(_TEXT_ROWS, _TEXT_TOKENS_AT_ONCE // self.length)

    def stage_tokens(self, pooled: int, needed: float | None) -> int:
        usual = self._usual_tokens
        return int(max(usual, pooled * _GROWTH) if pooled else min(usual, max(usual // 8, needed or usual)))

    def write(self, rows: int, seed: int, show: OnFraction) -> list[Turns]:
        return [[ids] for ids in self.base.write_freely(rows, self.length, seed, show)]

    def translated(self, rows: list[Turns]) -> list[Turns]:
        own, base = self.run.task.spec.tokenizer, self.base.task.spec.tokenizer
        ids, lengths = own.encode([Text("", base.decode(row[1:])) for [row] in rows])
        return [[own.encode_prompt("") + part.tolist()] for part in np.split(ids, np.cumsum(lengths)[:-1])]

    def blocks(self, rows: Sequence[Turns], tokens: int) -> Arrays:
        width = self.run.task.block_size
        ids = np.concatenate([row for [row] in rows]).astype(tokenizer_dtype(self.run.task.spec.tokenizer))
        return {"tokens": ids[:tokens].reshape(-1, width)}

    def rounded(self, tokens: int) -> int:
        return tokens + -tokens % self.run.task.block_size


class Conversations(ReplayText):
    """What a chat model says to itself, packed whole, with a loss on its replies."""

    turns = 16

    @staticmethod
    def are_in(pool: Arrays) -> bool:
        """A block of running text has a loss on every token but its first."""
        return "learned" in pool and not pool["learned"][0, 1:].all()

    @property
    def length(self) -> int:
        usual = _FIRST_LENGTH if self.is_first else _LATER_LENGTH
        needed = opening_length(self._template) + int(usual * _LEAST_SHARE_OF_TURNS)
        return min(max(usual, needed), self.base.task.block_size)

    @property
    def rows(self) -> int:
        """A GPU writes many rows in nearly the time of one."""
        device, config = self.base.device, self.base.model.config.get_text_config()
        if device.is_cpu:
            return min(2 * _LEAST_ROWS, max(_LEAST_ROWS, _CPU_TOKENS_AT_ONCE // self.length))
        heads = getattr(config, "num_attention_heads", None) or 1
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        token_bytes = 2 * config.num_hidden_layers * hidden_size(self.base.model) * shared
        fitting = (
            _CACHE_SHARE * device.memory() / (token_bytes * self.base.model.dtype.itemsize * _LATER_LENGTH)
        )
        return int(np.clip(fitting // _LEAST_ROWS * _LEAST_ROWS, _LEAST_ROWS, _MOST_ROWS))

    def stage_tokens(self, pooled: int, needed: float | None) -> int:
        """The first stage is what one batch of rows gives."""
        return int(max(1, min(self._usual_tokens, pooled * _EARLY_GROWTH), pooled * _GROWTH))

    def write(self, rows: int, seed: int, show: OnFraction) -> list[Turns]:
        template, tokenizer = self._template, self.base.task.spec.tokenizer
        stop_ids = [*template.end_ids, tokenizer.end_id]
        draw = partial(
            write_conversations,
            template=template,
            stop_ids=stop_ids,
            rows=rows,
            length=self.length,
            seed=seed,
        )
        return worth_learning(self.base.write(draw, self.length, seed, show), template, tokenizer.size)

    def translated(self, rows: list[Turns]) -> list[Turns]:
        decode, ids = self.base.task.spec.tokenizer.decode, template_of(self.run).ids
        return [[ids(decode(turn)) for turn in turns] for turns in rows]

    def blocks(self, rows: Sequence[Turns], tokens: int) -> Arrays:
        width, masked = self.run.task.block_size, []
        for turns in rows:
            is_reply = np.repeat(np.arange(len(turns)) % 2 == 1, list(map(len, turns)))
            masked.append((np.concatenate(turns)[:width].tolist(), is_reply[:width]))
        return pack_records(masked, self.run.task.spec.tokenizer, width)[0]

    @cached_property
    def _template(self) -> ChatTemplate:
        return template_of(self.base)
