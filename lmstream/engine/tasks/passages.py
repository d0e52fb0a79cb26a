"""Scores whole passages of text, so that models with different tokenizers are judged on the same bytes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lmstream.data.shard import Arrays
from lmstream.data.texts.records import Text
from lmstream.engine.model.spec import ModelSpec
from lmstream.engine.tasks.causal import causal_task
from lmstream.engine.tasks.next_token import NextTokenObjective
from lmstream.engine.tasks.packing import lengths_of, padded, tokenizer_dtype
from lmstream.engine.tasks.task import Task


class _PassageObjective(NextTokenObjective):
    """Scores padded rows that hold one passage each."""

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        return super().collate(blocks)  # a micro-batch of passages fits only without further padding


def passage_task(spec: ModelSpec, block_size: int, isolated: bool = False) -> Task:
    """Returns the task that scores `passage_blocks`. It is never trained."""
    objective = _PassageObjective(spec, block_size, isolated)
    return replace(causal_task(spec, block_size, "pack"), objective=objective)


def passage_blocks(task: Task, passages: Sequence[str]) -> tuple[Arrays, NDArray[np.int64]]:
    """Returns the blocks, and the passage of each. One that is too long takes several."""
    tokenizer, step = task.spec.tokenizer, task.block_size - 1
    ids, lengths = tokenizer.encode([Text("", each) for each in passages])
    rows, owners = [], []
    for number, own in enumerate(np.split(ids, np.cumsum(lengths)[:-1])):
        whole = np.concatenate([tokenizer.encode_prompt(""), own])
        for start in range(0, len(whole) - 1, step):
            rows.append(whole[start : start + step + 1])
            owners.append(number)
    width = max(map(len, rows), default=0)
    tokens = padded(rows, width, tokenizer.end_id, tokenizer_dtype(tokenizer))
    begins = np.tile(np.arange(width) == 0, (len(rows), 1))
    learned = ~begins & (np.arange(width) < lengths_of(rows)[:, None])
    blocks = {"tokens": tokens, "lengths": lengths_of(rows), "learned": learned, "begins": begins}
    return blocks, np.array(owners, np.int64)
