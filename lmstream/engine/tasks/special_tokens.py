"""The special tokens and segment ids that a tokenizer puts around one text, or around a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tokenizers
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from lmstream.base.errors import InputError
from lmstream.engine.model.spec import ModelSpec

Ids = Sequence[int] | NDArray[Any]


@dataclass(frozen=True)
class SpecialTokens:
    """A tokenizer's template for one text or a pair, such as `[CLS] first [SEP] second [SEP]`."""

    before: list[int]
    between: list[int]
    after: list[int]
    types: list[int]  # the token type ids of the template, with one token for each text

    def __repr__(self) -> str:
        """Portable shards store this text."""
        return f"Frame(before={self.before}, between={self.between}, after={self.after}, types={self.types})"

    @classmethod
    def of(cls, pretrained: PreTrainedTokenizerBase, pair: bool) -> Self:
        """Finds the template by encoding a probe text, which works for any kind of tokenizer."""
        probe = pretrained(*["a"] * (1 + pair), return_special_tokens_mask=True, return_token_type_ids=True)
        ids, types = probe["input_ids"], probe["token_type_ids"]
        content = [index for index, special in enumerate(probe["special_tokens_mask"]) if not special]
        split = len(pretrained("a", add_special_tokens=False)["input_ids"])
        first, second = content[:split], content[split:]
        between = slice(first[-1] + 1, second[0] if second else 0)
        before, after = slice(first[0]), slice(content[-1] + 1, None)
        type_ids = [*types[before], types[first[0]], *types[between], types[content[-1]], *types[after]]
        return cls(ids[before], ids[between], ids[after], type_ids)

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def wrap(self, first: Ids, second: Ids) -> list[int]:
        return [*self.before, *first, *self.between, *second, *self.after]

    def unwrap(self, row: NDArray[Any], first: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Splits an unpadded row into its two texts, of which the first has `first` tokens."""
        end = len(self.before) + first
        return row[len(self.before) : end], row[end + len(self.between) : len(row) - len(self.after)]

    def type_ids(self, length: int, first: int) -> NDArray[np.int64]:
        once = [[1] * len(part) for part in (self.before, self.between, self.after)]
        return np.repeat(self.types, [*once[0], first, *once[1], length - first - self.size, *once[2]])


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths that two texts keep under the "longest_first" truncation of `tokenizers`."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def offsets_tokenizer(spec: ModelSpec, task: str) -> tokenizers.Tokenizer:
    """Copies the tokenizer for a background thread. The copy gives offsets, and neither adds nor cuts."""
    pretrained = spec.tokenizer.pretrained
    if not hasattr(pretrained, "backend_tokenizer"):
        raise InputError(
            f"task={task} needs each token's place, which a {type(pretrained).__name__} cannot give",
            "use a model whose tokenizer has a tokenizer.json",
        )
    backend = tokenizers.Tokenizer.from_str(pretrained.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None  # it would trim spaces off the offsets
    return backend
