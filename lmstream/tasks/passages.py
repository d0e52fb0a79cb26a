"""Scores whole passages of text, so that models with different tokenizers are judged on the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lmstream.corpus.records import Text
from lmstream.data.shard import Arrays
from lmstream.tasks.causal import CausalTask
from lmstream.tasks.packing import lengths_of, padded, tokenizer_dtype, width_of


@dataclass(frozen=True)
class PassageTask(CausalTask):
    """Gives each passage a padded row of its own, and predicts every token of it. It is never trained."""

    short_texts: str = "pack"

    def blocks_of(self, passages: Sequence[str]) -> tuple[Arrays, NDArray[np.int64]]:
        """Returns the blocks, and the passage of each. One that is too long takes several."""
        tokenizer, step = self.spec.tokenizer, self.block_size - 1
        ids, lengths = tokenizer.encode([Text("", each) for each in passages])
        rows, owners = [], []
        for number, own in enumerate(np.split(ids, np.cumsum(lengths)[:-1])):
            whole = np.concatenate([tokenizer.encode_prompt(""), own])
            for start in range(0, len(whole) - 1, step):
                rows.append(whole[start : start + step + 1])
                owners.append(number)
        width = max(map(len, rows), default=0)
        tokens = padded(rows, width, tokenizer.end_id, tokenizer_dtype(tokenizer))
        return {"tokens": tokens, "lengths": lengths_of(rows)}, np.array(owners, np.int64)

    def collate(self, blocks: Arrays, multiple: int = 1) -> Arrays:
        tokens = blocks["tokens"][:, : width_of(blocks, 1)]
        positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
        is_target = (positions > 0) & (positions < blocks["lengths"][:, None])
        inputs = {"tokens": tokens, "indices": np.flatnonzero(is_target) - 1, "targets": tokens[is_target]}
        return inputs | ({"positions": positions} if self.isolated else {})

    def count_targets(self, blocks: Arrays) -> NDArray[np.int64]:
        return np.asarray(blocks["lengths"], np.int64) - 1
